"""Compares routing and pin policies with `warmturn bench`, taking turns on the same cores.

Each worker has one thread, so that on two cores the prefill and the decode worker each have their
own, as they would have their own devices.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from local_server import Server, serve

Result = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POLICIES = {
    "paper's baseline": "--routing=pd --no-enable-prefix-caching",
    "pd": "--routing=pd",
    "local": "--routing=local",
    "ppd": "--routing=ppd",
}
LONG_HISTORY = "--preset=ppd-1024-16 --output-len=128"
# Conversations at low load (one at a time) and at high load (six at a time).
SHAPES = {
    "ppd-128-16": (6, 24),
    "ppd-128-1024": (3, 6),
    "ppd-1024-16": (3, 9),
    "ppd-1024-1024": (2, 6),
}
AGENTS = (
    "--workload=agent --max-concurrency=6 --turns=26 --prefix-len=0 --input-len=500 "
    "--later-input-len=4 --later-output-len=48 --tool=fast=0.05:0.2 --tool=slow=2.5:4 "
    "--background-rate=1.5 --background-input-len=256 --background-output-len=2"
)


def bench(server: Server, flags: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "result.json")
        command = [sys.executable, "-m", "warmturn", "bench", f"--url={server.url}"]
        subprocess.run(
            [*command, f"--json={output}", *flags.split()], check=True, capture_output=True
        )
        result: Result = json.loads(output.read_text())
    if result["failed"]:
        sys.exit(f"requests failed: {result['failures']}")
    return result


@contextlib.contextmanager
def deployments(*names: str) -> Iterator[dict[str, Server]]:
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(serve(MODEL, "--threads=1", *POLICIES[name].split()))
            for name in names
        }


def take_turns(servers: dict[str, Server], flags: str, rounds: int) -> dict[str, Result]:
    """Each policy's means. In a round, all get the same lengths, pauses and arrivals."""
    results: dict[str, list[Result]] = {name: [] for name in servers}
    for seed in range(rounds):
        for name, server in list(servers.items())[:: -1 if seed % 2 else 1]:
            results[name].append(bench(server, f"{flags} --seed={seed}"))
    return {
        name: {
            "ttft": statistics.mean(run["later_turn_ttft_ms"]["mean"] for run in runs),
            "tpot": statistics.mean(run["tpot_ms"]["mean"] for run in runs),
            "local": sum(run["later_turn_routes"].get("local", 0) for run in runs)
            / sum(sum(run["later_turn_routes"].values()) for run in runs),
        }
        for name, runs in results.items()
    }


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def history(options: argparse.Namespace) -> None:
    row("Load", "Policy", "Later-turn TTFT, ms", "TPOT, ms", "ppd's TTFT", "ppd's TPOT")
    loads = {
        "idle": "--max-concurrency=1 --conversations=3 --think-time=0.1",
        "busy": "--request-rate=0.4 --conversations=12",
    }
    with deployments("paper's baseline", "pd", "ppd") as servers:
        for load, flags in loads.items():
            means = take_turns(servers, f"{LONG_HISTORY} {flags}", options.rounds)
            for name, own in means.items():
                changes = (f"{means['ppd'][key] / own[key] - 1:+.0%}" for key in ("ttft", "tpot"))
                row(load, name, f"{own['ttft']:.0f}", f"{own['tpot']:.1f}", *changes)


def shapes(options: argparse.Namespace) -> None:
    """The PPD score of each policy as measured, with `pd` as the remote side."""
    row("Shape", "Load", "pd TTFT/TPOT, ms", "local's score", "ppd's score", "Gap", "Kept local")
    with deployments("pd", "local", "ppd") as servers:
        for shape in options.shape or SHAPES:
            for load, users, count in zip(("low", "high"), (1, 6), SHAPES[shape], strict=True):
                flags = f"--preset={shape} --output-len=32 --max-concurrency={users}"
                flags += f" --conversations={count} --think-time={0.05 * users}"
                means = take_turns(servers, flags, options.rounds)
                pd = means["pd"]
                local, ppd = (
                    (1 - own["ttft"] / pd["ttft"]) - (own["tpot"] / pd["tpot"] - 1)
                    for own in (means["local"], means["ppd"])
                )
                scores = (f"{value:+.2f}" for value in (local, ppd, ppd - max(local, 0)))
                base = f"{pd['ttft']:.0f}/{pd['tpot']:.1f}"
                row(shape, load, base, *scores, f"{means['ppd']['local']:.0%}")


def pins(options: argparse.Namespace) -> None:
    row("--pin", "Job, s", "Calls", "Later turns cached", "Background mean/p99, ms", "Pins")
    for pin in options.pin or ("off", "2", "30", "learned"):
        with serve(
            MODEL, "--threads=1", f"--kv-tokens={options.kv_tokens}", f"--pin={pin}"
        ) as server:
            result = bench(server, f"{AGENTS} --conversations=12 {options.bench_flags}")
            status = json.load(urllib.request.urlopen(f"{server.url}/status"))
        background = result["background"]["e2el_ms"]
        row(
            pin,
            f"{result['conversation_s']['mean']:.1f}",
            sum(result["tool_calls"].values()) - result["missed_tool_calls"],
            f"{result['later_turn_cache_hit_rate']:.0%}",
            f"{background['mean']:.0f}/{background['p99']:.0f}",
            json.dumps(status["workers"][-1]["pins"]),
        )


def main() -> None:
    comparisons = {"history": history, "shapes": shapes, "pins": pins}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=comparisons)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--shape", action="append", choices=SHAPES)
    parser.add_argument("--pin", action="append")
    parser.add_argument("--kv-tokens", type=int, default=8192)
    parser.add_argument("--bench-flags", default="", help="added to the pins workload")
    options = parser.parse_args()
    comparisons[options.comparison](options)


if __name__ == "__main__":
    main()
