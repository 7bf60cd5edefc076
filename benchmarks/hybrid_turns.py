"""Compares a short turn's TTFT after a long history with a first turn's, on a hybrid model.

Random weights of the published shape are written to FOLDER,
where `make benchmark MODEL=FOLDER` can use them too.
"""

import argparse
import shutil
from pathlib import Path

import torch
import transformers

from warmturn.common.checkpoint import Checkpoint

from .local_server import random_prompts, serve, spread
from .speed.streams import complete

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # prompts are token ids, so any will do
TURN = 32
SHAPES = {
    "gemma-3-1b": transformers.Gemma3TextConfig(
        vocab_size=262144,
        hidden_size=1152,
        intermediate_size=6912,
        num_attention_heads=4,
        num_key_value_heads=1,
        sliding_window=512,
        max_position_embeddings=32768,
    ),
    "qwen3.5-0.8b": transformers.Qwen3_5TextConfig(
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
}


def write_weights(config: transformers.PreTrainedConfig, folder: Path) -> None:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    shutil.copy(Checkpoint.find(TOKENIZER).folder / "tokenizer.json", folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--history", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if not (options.folder / "tokenizer.json").exists():
        write_weights(SHAPES[options.shape], options.folder)
    (history,) = random_prompts(1, options.history)
    first, later = [], []
    with serve(str(options.folder), "--prefill=0") as server:
        complete(server.url, [history], 1)
        for turn in random_prompts(options.rounds, TURN):
            (cold,), (warm,) = (complete(server.url, [p], 1) for p in (turn, history + turn))
            if warm.cached < len(history):
                raise SystemExit(f"only {warm.cached} tokens of the history were reused")
            first.append(1000 * cold.ttft)
            later.append(1000 * warm.ttft)
    print(f"First turn: {spread(first, 0)} ms. Later turn: {spread(later, 0)} ms.")
    print(f"Ratio: {spread([b / a for a, b in zip(first, later, strict=True)], 2)}")


if __name__ == "__main__":
    main()
