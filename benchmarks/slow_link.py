"""TTFT of a prompt that is computed on another host, beside the time that its KV takes to cross."""

import argparse
import contextlib
import math
import os
import secrets
import subprocess
import sys
import time

import two_hosts
from expert_overlap import workers
from local_server import Server, random_prompts, spread

from warmturn.engine.models.families import read_spec
from warmturn.wire.checkpoint import Checkpoint
from warmturn.wire.pages import pages_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--megabits", type=int, nargs="+", default=[10_000, 1000, 300])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    checkpoint = Checkpoint.find(os.environ.get("_MODEL_FOLDER", options.model))
    checkpoint.weight_files()  # nothing can be downloaded from inside the namespace
    os.environ["_MODEL_FOLDER"] = folder = str(checkpoint.folder.absolute())
    bits = 16 * math.prod(read_spec(checkpoint).page_shape) * pages_for(options.tokens)
    two_hosts.enter_own_network()
    # Both hosts are this machine, so shared memory would go around the link.
    os.environ |= {"WARMTURN_CLUSTER_TOKEN": secrets.token_hex(), "UCX_TLS": "tcp,self"}

    with two_hosts.far_host() as link, contextlib.ExitStack() as stack:

        def start(prefix: list[str], role: str, flags: str) -> int:
            command = [*prefix, sys.executable, "-m", "warmturn", role, folder]
            process = subprocess.Popen([*command, *flags.split(), "--log-level=error"])
            stack.callback(stack.enter_context(process).kill)
            return process.pid

        start(link.on_far_host, "prefill", f"--host={two_hosts.FAR} --port=8001 --threads=1")
        start([], "decode", f"--host={two_hosts.NEAR} --port=8002 --threads=1")
        pools = f"--prefill-at={two_hosts.FAR}:8001 --decode-at={two_hosts.NEAR}:8002"
        server = Server("http://127.0.0.1:8000", start([], "router", f"{pools} --routing=pd"))
        deadline = time.monotonic() + 300
        while [worker["state"] for worker in workers(server)] != ["ready"] * 2:
            if time.monotonic() > deadline:
                sys.exit("the workers did not start")
            time.sleep(0.2)

        def ttft(megabits: int) -> float:
            link.shape(megabits)
            prompts, started = random_prompts(1, options.tokens), time.perf_counter()
            with server.complete(prompts, 1) as response:
                if response.headers["x-warmturn-route"] != "remote":
                    sys.exit("the prompt was not pulled")
            return 1000 * (time.perf_counter() - started)

        ttft(max(options.megabits))
        rounds = [[ttft(rate) for rate in options.megabits] for _ in range(options.rounds)]
    print("| Link, Mbit/s | The KV's time on it, ms | TTFT, ms |\n|---|---|---|")
    for rate, times in zip(options.megabits, zip(*rounds, strict=True), strict=True):
        print(f"| {rate:,} | {bits / rate / 1000:.0f} | {spread([*times], 0)} |")


if __name__ == "__main__":
    main()
