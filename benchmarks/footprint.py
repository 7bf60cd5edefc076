"""Peak memory of each process once the KV pools are full, and the CPU use of an idle deployment."""

import argparse
import json
import re
import time
import urllib.request
from pathlib import Path

import psutil
from local_server import random_prompts, serve

from warmturn.common.checkpoint import Checkpoint
from warmturn.engine.models.registry import read_spec
from warmturn.wire.pages import PAGE_TOKENS, pages_for

IDLE_SECONDS = 30
PROMPT_TOKENS = 600


def peak_megabytes(process: psutil.Process) -> float:
    """The process's peak resident memory, including while it loaded the model."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 / 1e6


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--kv-tokens", type=int, default=16384)
    options = parser.parse_args()

    with serve(options.model, f"--kv-tokens={options.kv_tokens}") as server:
        server.complete(random_prompts(1, PROMPT_TOKENS), 1, echo=True, logprobs=5).read()
        prompts = random_prompts(options.kv_tokens // PROMPT_TOKENS + 4, PROMPT_TOKENS)
        server.complete(prompts, 16, n=4).read()
        status = json.load(urllib.request.urlopen(f"{server.url}/status"))
        supervisor = psutil.Process(server.pid)
        processes = [supervisor, *supervisor.children()]
        before = cpu_seconds(processes)
        time.sleep(IDLE_SECONDS)
        idle = (cpu_seconds(processes) - before) / IDLE_SECONDS

        checkpoint = Checkpoint.find(options.model)
        weights = sum(path.stat().st_size for path in checkpoint.weight_files()) / 1e6
        page_bytes = 2 * PAGE_TOKENS * read_spec(checkpoint).kv_values_per_token
        pool = pages_for(options.kv_tokens) * page_bytes / 1e6
        print(f"checkpoint {weights:.0f} MB, KV pool {pool:.0f} MB")
        workers = {worker["pid"]: worker for worker in status["workers"]}
        for process in processes:
            peak = peak_megabytes(process)
            if worker := workers.get(process.pid):
                beyond, full = peak - weights - pool, worker["kv"]["cached"] / worker["kv"]["total"]
                print(f"{worker['role']}: {peak:.0f} MB, {beyond:.0f} more, pool {full:.0%} full")
            else:
                print(f"{'serve' if process is supervisor else 'router'}: {peak:.0f} MB")
        print(f"idle: {idle:.1%} of a core")


if __name__ == "__main__":
    main()
