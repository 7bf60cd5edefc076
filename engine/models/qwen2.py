"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from ..hf_config import HFConfig
from ..spec import ModelSpec
from . import llama

ARCHITECTURE = "Qwen2ForCausalLM"


def read_spec(config: HFConfig) -> ModelSpec:
    return with_windows(config, llama.read_spec(config))


def with_windows(config: HFConfig, spec: ModelSpec) -> ModelSpec:
    if not config.flag("use_sliding_window"):
        return spec
    full_layers = config.count("max_window_layers", 28, least=0)
    return llama.with_windows(config, spec, 4096, lambda index: index >= full_layers)
