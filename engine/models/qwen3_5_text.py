"""Qwen3.5, dense: Qwen3-Next's attention and Gated DeltaNet, with plain MLPs."""

from ..hf_config import HFConfig
from ..spec import ModelSpec
from . import llama, qwen3_next

ARCHITECTURE = "Qwen3_5ForCausalLM"


def read_spec(config: HFConfig) -> ModelSpec:
    return qwen3_next.build(config, llama.read_mlp(config))
