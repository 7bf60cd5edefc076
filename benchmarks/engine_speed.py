"""Prefill and decode speed beside llama.cpp's, in alternating rounds on the same cores.

Warmturn is timed from outside, through HTTP and with sampling at temperature 1. The peer is its own
llama-batched-bench, which does neither, and each of its figures is the better of flash attention
on and off.
"""

import argparse
import json
import statistics
import subprocess
import time

from local_server import Server, random_prompts, serve, spread

PROMPT_TOKENS = 512
DECODE_STEPS = 64
STREAMS = (1, 8, 32)
PREFILL = f"prefill, {PROMPT_TOKENS} tokens"

Rates = dict[str, float]


def measure_ours(server: Server) -> Rates:
    prompts, seconds = random_prompts(max(STREAMS), PROMPT_TOKENS), []
    for prompt in prompts:
        start = time.perf_counter()
        server.complete([prompt], 1).read()
        seconds.append(time.perf_counter() - start)
    rates = {PREFILL: PROMPT_TOKENS / statistics.mean(seconds)}
    for streams in STREAMS:
        # The prompts are cached by now, so the whole request is decode steps at full batch.
        start = time.perf_counter()
        events = server.complete(
            prompts[:streams],
            DECODE_STEPS,
            temperature=1,
            stream=True,
            stream_options={"include_usage": True},
        ).read()
        elapsed = time.perf_counter() - start
        usage = json.loads(events.split(b"data: ")[-2])["usage"]
        rates[f"decode, {streams} at once"] = usage["completion_tokens"] / elapsed
    return rates


def measure_peer(program: str, gguf: str, threads: int) -> Rates:
    context = max(STREAMS) * (PROMPT_TOKENS + DECODE_STEPS)
    command = [program, "-m", gguf, "-t", threads, "-c", context, "--output-format", "jsonl"]
    command += ["-npp", PROMPT_TOKENS, "-ntg", DECODE_STEPS, "-npl", ",".join(map(str, STREAMS))]
    best: Rates = {}
    for flash_attention in ("on", "off"):
        arguments = [*map(str, command), "-fa", flash_attention]
        output = subprocess.run(arguments, check=True, capture_output=True, text=True).stdout
        for row in (json.loads(line) for line in output.splitlines() if line.startswith("{")):
            rates = {PREFILL: row["speed_pp"], f"decode, {row['pl']} at once": row["speed_tg"]}
            best |= {name: max(rate, best.get(name, 0)) for name, rate in rates.items()}
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--peer", required=True, help="llama-batched-bench, built for this CPU")
    parser.add_argument("--gguf", required=True, help="the same model in f16")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    with serve(options.model, "--prefill=0", f"--threads={options.threads}") as server:
        server.complete(random_prompts(1, PROMPT_TOKENS), 8).read()
        rounds = [
            (measure_ours(server), measure_peer(options.peer, options.gguf, options.threads))
            for _ in range(options.rounds)
        ]
    print("| Work | Warmturn, tokens/s | llama.cpp, tokens/s | Ratio |\n|---|---|---|---|")
    for name in rounds[0][0]:
        ours, peers = ([rates[name] for rates in side] for side in zip(*rounds, strict=True))
        ratios = [own / peer for own, peer in zip(ours, peers, strict=True)]
        print(f"| {name} | {spread(ours, 0)} | {spread(peers, 0)} | {spread(ratios, 2)} |")


if __name__ == "__main__":
    main()
