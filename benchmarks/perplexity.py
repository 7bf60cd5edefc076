"""What each arithmetic, rounding of weights and type of KV does to a model's perplexity.

The text is Python's language reference, and only the second half of each window is scored.
llama-perplexity does the same, so its figure for the file of `--text` can be set beside these.
"""

import argparse
import json
import math
import statistics
import urllib.request
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from local_server import Server, serve

TEXT = " ".join(" ".join(sorted(set(topics.values()), key=lambda t: (-len(t), t))).split())
EXACT = "--compute-dtype=float32"
CASES = {
    "exact": [EXACT, "--kv-cache-dtype=float32"],
    "float32": [EXACT],
    "default": [],
    "fp8-kv": [EXACT, "--kv-cache-dtype=fp8"],
    **{kind: [f"--quantization={kind}"] for kind in ("int8", "int4", "fp8")},
    **{f"{kind}-float32": [f"--quantization={kind}", EXACT] for kind in ("int8", "int4")},
}
ORACLE = "transformers-bf16"


def tokenize(server: Server, count: int, length: int) -> list[list[int]]:
    body = json.dumps({"prompt": TEXT[: 8 * count * length]}).encode()
    tokens = json.load(urllib.request.urlopen(f"{server.url}/tokenize", body))["tokens"]
    return [tokens[index * length : (index + 1) * length] for index in range(count)]


def served(server: Server, window: list[int]) -> list[float]:
    (choice,) = json.load(server.complete([window], 0, echo=True, logprobs=0))["choices"]
    return list(choice["logprobs"]["token_logprobs"][len(window) // 2 + 1 :])


@torch.no_grad()
def in_transformers(name: str, windows: list[list[int]]) -> list[float]:
    model, values = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16"), []
    for tokens in torch.tensor(windows):
        half = len(tokens) // 2
        rows = model(tokens[None]).logits[0, half:-1].float().log_softmax(-1)
        values += rows.gather(1, tokens[half + 1 :, None]).flatten().tolist()
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    names = [*CASES, ORACLE][1:]
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--text", type=Path, help="a file to write the text to")
    options = parser.parse_args()
    if options.text:
        options.text.write_text(TEXT, encoding="utf-8")
    windows: list[list[int]] = []
    exact: list[float] = []
    for name in ["exact", *options.cases]:
        if name == ORACLE:
            values = in_transformers(options.model, windows)
        else:
            with serve(options.model, "--prefill=0", *CASES[name]) as server:
                windows = windows or tokenize(server, options.windows, options.length)
                values = [value for window in windows for value in served(server, window)]
        exact = exact or values
        change = statistics.mean(abs(a - b) for a, b in zip(exact, values, strict=True))
        perplexity = math.exp(-statistics.mean(values))
        print(f"{name}: {perplexity:.3f} over {len(values)} tokens; logprobs move {change:.4f}")


if __name__ == "__main__":
    main()
