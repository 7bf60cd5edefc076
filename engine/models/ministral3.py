"""Ministral 3 and Devstral 2: Mistral with YaRN, and with queries that grow with their position."""

from dataclasses import replace

from ..hf_config import HFConfig
from ..spec import ModelSpec, QueryScaling
from . import llama
from .rope import rope_settings

ARCHITECTURE = "Ministral3ForCausalLM"


def read_spec(config: HFConfig) -> ModelSpec:
    if not (config.get("rope_parameters") or config.get("rope_scaling")):
        config.invalid("rope_parameters must be given")
    attention, rope = llama.read_attention(config, default_head_dim=128), rope_settings(config)
    if rope.get("llama_4_scaling_beta"):
        beta, period = (
            rope.number("llama_4_scaling_beta"),
            rope.count("original_max_position_embeddings"),
        )
        attention = replace(attention, query_scaling=QueryScaling(beta, period))
    spec = llama.build(config, attention, llama.read_mlp(config), eps=1e-5)
    return llama.with_windows(config, spec, None)
