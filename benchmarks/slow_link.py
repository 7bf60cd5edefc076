"""TTFT of a remote prefill over slowed TCP, beside the time that its KV takes to cross.

It slows the loopback device of a network namespace of its own. It needs iproute2, but not root.
"""

import argparse
import os
import subprocess
import sys
import time

import two_hosts
from local_server import Server, random_prompts, serve, spread

from warmturn.common.checkpoint import Checkpoint
from warmturn.engine.models.registry import read_spec
from warmturn.wire.pages import PAGE_TOKENS, pages_for


def ttft(server: Server, tokens: int, megabits: int) -> float:
    rule = f"tc qdisc replace dev lo root tbf rate {megabits}mbit burst 128kb latency 200ms"
    subprocess.run(rule.split(), check=True)
    prompts, started = random_prompts(1, tokens), time.perf_counter()
    with server.complete(prompts, 1) as response:
        if response.headers["x-warmturn-route"] != "remote":
            sys.exit("the prompt was not pulled")
    return 1000 * (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--megabits", type=int, nargs="+", default=[10_000, 1000, 200])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    checkpoint = Checkpoint.find(os.environ.get("_MODEL_FOLDER", options.model))
    checkpoint.weight_files()  # nothing can be downloaded from inside the namespace
    os.environ["_MODEL_FOLDER"] = folder = str(checkpoint.folder.absolute())
    os.environ["UCX_TLS"] = "tcp,self"  # shared memory would go around the link
    two_hosts.enter_own_network()

    with serve(folder, "--routing=pd") as server:
        ttft(server, options.tokens, max(options.megabits))
        rounds = [
            [ttft(server, options.tokens, rate) for rate in options.megabits]
            for _ in range(options.rounds)
        ]
    bits = 16 * PAGE_TOKENS * read_spec(checkpoint).kv_values_per_token * pages_for(options.tokens)
    print("| Link, Mbit/s | The KV's time on it, ms | TTFT, ms |\n|---|---|---|")
    for rate, times in zip(options.megabits, zip(*rounds, strict=True), strict=True):
        print(f"| {rate:,} | {bits / rate / 1000:.0f} | {spread([*times], 0)} |")


if __name__ == "__main__":
    main()
