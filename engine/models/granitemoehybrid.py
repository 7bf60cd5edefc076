"""Granite 4: Granite with Mamba-2 in most layers or in none, and a shared MLP beside experts."""

import math
from dataclasses import replace

from ..hf_config import HFConfig
from ..spec import Mamba2Spec, MLPSpec, ModelSpec, MoESpec
from . import granite, granitemoe, llama, mixtral
from .rope import without_rope

ARCHITECTURE = "GraniteMoeHybridForCausalLM"
_INFINITY = (math.inf, {"__float__": "Infinity"})  # as transformers 4 and 5 write it


def read_spec(config: HFConfig) -> ModelSpec:
    shared = MLPSpec(config.count("shared_intermediate_size"), "shared_mlp", stacked=True)
    mlp: MLPSpec | MoESpec = shared
    if config.count("num_local_experts", 8, least=0):
        mlp = replace(mixtral.read_moe(config, granitemoe.NAMES), shared=shared)
    spec = granite.build(config, mlp)
    if config.one_of("position_embedding_type", "nope", "rope") == "nope":
        spec = without_rope(spec)
    refuse_time_step_limit(config)
    heads = config.count("mamba_n_heads")
    mamba = Mamba2Spec(
        num_key_heads=config.count("mamba_n_groups", 1),
        num_heads=heads,
        key_dim=config.count("mamba_d_state", 256),
        value_dim=max(config.count("mamba_expand", 2) * spec.hidden_size // heads, 1),
        conv_size=config.count("mamba_d_conv", 4),
    )
    kinds = config.sequence("layer_types") or config.sequence("layers_block_type")
    return llama.with_recurrent(config, spec, mamba, kinds)


def refuse_time_step_limit(config: HFConfig) -> None:
    for key in ("time_step_limit", "mamba_dt_limit"):
        if config.sequence(key) not in ([], *([0, most] for most in _INFINITY)):
            config.unsupported(f"a limit on Mamba's step size ({key})")
