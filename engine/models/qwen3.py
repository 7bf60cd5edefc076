"""Qwen3: Llama with a norm on each head's query and key."""

from dataclasses import replace

from ..hf_config import HFConfig
from ..spec import ModelSpec
from . import llama, qwen2

ARCHITECTURE = "Qwen3ForCausalLM"


def read_spec(config: HFConfig) -> ModelSpec:
    attention = replace(llama.read_attention(config, default_head_dim=128), qk_norm=True)
    return qwen2.with_windows(config, llama.build(config, attention, llama.read_mlp(config)))
