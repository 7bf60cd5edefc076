"""Qwen3-MoE: Qwen3 with experts in some or all layers."""

from dataclasses import replace

from ..hf_config import HFConfig
from ..spec import ExpertRouting, MLPSpec, ModelSpec, MoESpec
from . import llama

ARCHITECTURE = "Qwen3MoeForCausalLM"


def read_spec(config: HFConfig) -> ModelSpec:
    attention = replace(llama.read_attention(config), qk_norm=True)
    spec = llama.build(config, attention, sparse_layers(config, read_moe(config)))
    return llama.with_windows(config, spec, 4096) if config.flag("use_sliding_window") else spec


def read_moe(config: HFConfig) -> MoESpec:
    return MoESpec(
        num_experts=config.count("num_experts", config.get("num_local_experts")),
        top_k=config.count("num_experts_per_tok", 8),
        intermediate_size=config.count("moe_intermediate_size"),
        routing=ExpertRouting(renormalize=config.flag("norm_topk_prob")),
    )


def sparse_layers(config: HFConfig, moe: MoESpec) -> list[MLPSpec | MoESpec]:
    step, dense = config.count("decoder_sparse_step", 1), config.sequence("mlp_only_layers")
    return [
        llama.read_mlp(config) if index in dense or (index + 1) % step else moe
        for index in range(config.count("num_hidden_layers"))
    ]
