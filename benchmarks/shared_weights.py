"""How many copies of its weights the default deployment takes, and how soon a worker restarts.

Memory is the proportional set size (PSS) of all processes, which counts a shared page once. The
fixed overhead is what the same deployment of a smaller model takes beyond its weights and pools.
"""

import argparse
import json
import os
import signal
import time
import urllib.request
from typing import Any

import psutil
from local_server import Server, random_prompts, serve, spread

from warmturn.common.checkpoint import Checkpoint
from warmturn.engine.models.registry import read_spec

KV_TOKENS, PROMPT_TOKENS = 2048, 500
STEADY_SECONDS = 31  # after which the supervisor's back-off starts afresh


def workers(server: Server) -> list[dict[str, Any]]:
    with urllib.request.urlopen(f"{server.url}/status") as response:
        return [each for each in json.load(response)["workers"] if each["state"] == "ready"]


def measure(model: str, server: Server) -> tuple[float, float]:
    """Returns the MB of one copy of the weights, and of the deployment without its KV pools."""
    for _ in range(4):  # this fills the pools
        server.complete(random_prompts(3, PROMPT_TOKENS), 4).read()
    time.sleep(2)  # for the heaps to be trimmed
    supervisor, ready = psutil.Process(server.pid), workers(server)
    maps = [m for each in (supervisor, *supervisor.children(True)) for m in each.memory_maps()]
    total = sum(each.pss for each in maps) / 1e6
    cached = sum(each.pss for each in maps if each.path.endswith(".weights")) / 1e6
    used = sum(1 - each["kv"]["free"] / each["kv"]["total"] for each in ready)
    pools = used * KV_TOKENS * 2 * read_spec(Checkpoint.find(model)).kv_values_per_token / 1e6
    weights = ready[0]["weight_bytes"] / 1e6
    print(
        f"{model}: {weights:.0f} MB of weights; PSS {total:.0f} MB, "
        f"of which {cached:.0f} in the weight cache and {pools:.0f} in KV pools"
    )
    return weights, total - pools


def restart_seconds(server: Server, role: str) -> float:
    """Returns the time from killing a worker until the router has its successor as ready."""
    (pid,) = (each["pid"] for each in workers(server) if each["role"] == role)
    began = time.monotonic()
    os.kill(pid, signal.SIGKILL)
    while not any(each["role"] == role and each["pid"] != pid for each in workers(server)):
        time.sleep(0.05)
    return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--smaller", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--restarts", type=int, default=3, help="of each worker")
    options, flags = parser.parse_known_args()
    flags.append(f"--kv-tokens={KV_TOKENS}")

    with serve(options.smaller, *flags) as server:
        small_weights, small_memory = measure(options.smaller, server)
    with serve(options.model, *flags) as server:
        weights, memory = measure(options.model, server)
        copies = (memory - small_memory) / (weights - small_weights)
        print(f"{copies:.2f} copies, and {memory - copies * weights:.0f} MB of fixed overhead")
        seconds: dict[str, list[float]] = {"prefill": [], "decode": []}
        for _ in range(options.restarts):
            time.sleep(STEADY_SECONDS)
            for role, found in seconds.items():
                found.append(restart_seconds(server, role))
        for role, found in seconds.items():
            if found:
                print(f"a killed {role} worker is ready again in {spread(found, 2)} s")


if __name__ == "__main__":
    main()
