"""Writes a random AWQ checkpoint of Qwen3-30B-A3B's shape, 17 GB, for `large_model.py`.

Each layer adds little to a token's embedding, so that tokens choose their experts independently.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from warmturn.common.checkpoint import Checkpoint

from .hybrid_turns import TOKENIZER

HIDDEN, HEAD_DIM, HEADS, KV_HEADS, LAYERS, VOCABULARY = 2048, 128, 32, 4, 48, 151936
EXPERTS, EXPERT_SIZE, GROUP = 128, 768, 128
CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "float16",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 6144,
    "num_hidden_layers": LAYERS,
    "head_dim": HEAD_DIM,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": EXPERT_SIZE,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "awq",
        "version": "gemm",
        "bits": 4,
        "group_size": GROUP,
        "zero_point": True,
        "modules_to_not_convert": ["mlp.gate"],
    },
}
_random = np.random.default_rng(0)


def projection(name: str, outputs: int, inputs: int) -> dict[str, torch.Tensor]:
    def words(rows: int) -> torch.Tensor:
        return torch.from_numpy(_random.integers(-(2**31), 2**31, (rows, outputs // 8), np.int32))

    scales = torch.full((inputs // GROUP, outputs), 0.02 * inputs**-0.5, dtype=torch.float16)
    stored = {"qweight": words(inputs), "qzeros": words(inputs // GROUP), "scales": scales}
    return {f"{name}.{suffix}": tensor for suffix, tensor in stored.items()}


def plain(outputs: int, scale: float = HIDDEN**-0.5) -> torch.Tensor:
    return torch.randn(outputs, HIDDEN).mul_(scale).half()


def layer(index: int) -> dict[str, torch.Tensor]:
    norms = {"input_layernorm": HIDDEN, "post_attention_layernorm": HIDDEN}
    norms |= {"self_attn.q_norm": HEAD_DIM, "self_attn.k_norm": HEAD_DIM}
    tensors = {f"{name}.weight": torch.ones(size).half() for name, size in norms.items()}
    tensors["mlp.gate.weight"] = plain(EXPERTS)
    for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
        tensors |= projection(f"self_attn.{name}_proj", heads * HEAD_DIM, HIDDEN)
    tensors |= projection("self_attn.o_proj", HIDDEN, HEADS * HEAD_DIM)
    for expert in range(EXPERTS):
        for name in ("gate", "up"):
            tensors |= projection(f"mlp.experts.{expert}.{name}_proj", EXPERT_SIZE, HIDDEN)
        tensors |= projection(f"mlp.experts.{expert}.down_proj", HIDDEN, EXPERT_SIZE)
    return {f"model.layers.{index}.{name}": tensor for name, tensor in tensors.items()}


def ends() -> dict[str, torch.Tensor]:
    tables = {
        "model.embed_tokens.weight": plain(VOCABULARY, 1),
        "lm_head.weight": plain(VOCABULARY),
    }
    return tables | {"model.norm.weight": torch.ones(HIDDEN).half()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, files = parser.parse_args().folder, {}
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    for index in range(LAYERS + 1):
        tensors = layer(index) if index < LAYERS else ends()
        save_file(tensors, folder / (name := f"model-{index:05}.safetensors"))
        files |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    shutil.copy(Checkpoint.find(TOKENIZER).folder / "tokenizer.json", folder)


if __name__ == "__main__":
    main()
