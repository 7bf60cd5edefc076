"""Mistral: Llama with a sliding window by default."""

from ..hf_config import HFConfig
from ..spec import ModelSpec
from . import llama

ARCHITECTURE = "MistralForCausalLM"


def read_spec(config: HFConfig) -> ModelSpec:
    return llama.with_windows(config, llama.read_spec(config), 4096)
