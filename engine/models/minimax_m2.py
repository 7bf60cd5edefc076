"""MiniMax-M2: Mixtral with sigmoid routing, and with queries and keys normed across their heads."""

from dataclasses import replace

from ..hf_config import HFConfig
from ..spec import ExpertRouting, ModelSpec
from . import llama, mixtral

ARCHITECTURE = "MiniMaxM2ForCausalLM"


def read_spec(config: HFConfig) -> ModelSpec:
    config.one_of("scoring_func", "sigmoid")
    config.one_of("qk_norm_type", "per_layer")
    if config.get("shared_intermediate_size"):
        config.unsupported("shared experts in this family (shared_intermediate_size)")
    if any(kind != 1 for kind in config.sequence("attn_type_list")):
        config.unsupported("lightning attention (attn_type_list)")
    attention = replace(llama.read_attention(config, default_head_dim=128), wide_qk_norm=True)
    rotated = config.count("rotary_dim", attention.head_dim) / attention.head_dim
    names = mixtral.NAMES._replace(router_bias="block_sparse_moe.e_score_correction_bias")
    moe = mixtral.read_moe(
        config.with_defaults(num_local_experts=256, num_experts_per_tok=8), names
    )
    moe = replace(moe, routing=ExpertRouting(renormalize=True, sigmoid=True))
    return llama.build(config, llama.partly_rotary(config, attention, rotated), moe, theta=5e6)
