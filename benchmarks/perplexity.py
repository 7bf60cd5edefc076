"""Perplexity with int8 weights and each type of KV, on Python's own language reference."""

import argparse
import json
import math
import statistics
import urllib.request
from pydoc_data.topics import topics

from local_server import Server, serve


def logprobs(server: Server, windows: int, length: int) -> list[float]:
    values: list[float] = []
    for text in sorted(set(topics.values()), key=lambda text: (-len(text), text))[:windows]:
        body = json.dumps({"prompt": " ".join(text.split())[: 8 * length]}).encode()
        tokens = json.load(urllib.request.urlopen(f"{server.url}/tokenize", body))["tokens"]
        (choice,) = json.load(server.complete([tokens[:length]], 0, echo=True, logprobs=0))[
            "choices"
        ]
        values += choice["logprobs"]["token_logprobs"][1:]
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    kinds = ["float32", "float16", "fp8", "int8"]
    parser.add_argument("--types", nargs="+", default=kinds, help="of KV, or int8 for the weights")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024)
    options = parser.parse_args()
    first: list[float] = []
    for kind in options.types:
        flag = "--quantization" if kind == "int8" else "--kv-cache-dtype"
        with serve(options.model, "--prefill=0", f"{flag}={kind}") as server:
            values = logprobs(server, options.windows, options.length)
        first = first or values
        change = statistics.mean(abs(a - b) for a, b in zip(first, values, strict=True))
        perplexity = math.exp(-statistics.mean(values))
        print(f"{kind}: {perplexity:.3f} over {len(values)} tokens; logprobs move {change:.4f}")


if __name__ == "__main__":
    main()
