"""Qwen3-Next: Gated DeltaNet in three layers of four, gated attention, a gated shared expert."""

from collections.abc import Sequence
from dataclasses import replace

from ..hf_config import HFConfig
from ..spec import GatedDeltaSpec, MLPSpec, ModelSpec, MoESpec
from . import llama, qwen3_moe

ARCHITECTURE = "Qwen3NextForCausalLM"


def read_spec(config: HFConfig) -> ModelSpec:
    config = config.with_defaults(norm_topk_prob=True, num_experts_per_tok=10)
    return build(config, qwen3_moe.sparse_layers(config, read_moe(config)), fused=True)


def read_moe(config: HFConfig) -> MoESpec:
    size = config.count("shared_expert_intermediate_size")
    shared = MLPSpec(size, "mlp.shared_expert", output_gate=True)
    return replace(qwen3_moe.read_moe(config), shared=shared)


def build(
    config: HFConfig, mlp: MLPSpec | MoESpec | Sequence[MLPSpec | MoESpec], fused: bool = False
) -> ModelSpec:
    config.one_of("output_gate_type", "silu", "swish")
    if not config.flag("attn_output_gate", True):
        config.unsupported("attention without its gate in this family (attn_output_gate)")
    attention = replace(llama.read_attention(config, 256), qk_norm=True, output_gate=True)
    spec = llama.build(config, llama.partly_rotary(config, attention, 0.25), mlp)
    delta = GatedDeltaSpec(
        num_key_heads=config.count("linear_num_key_heads"),
        num_heads=config.count("linear_num_value_heads"),
        key_dim=config.count("linear_key_head_dim"),
        value_dim=config.count("linear_value_head_dim"),
        conv_size=config.count("linear_conv_kernel_dim", 4),
        fused=fused,
    )
    period = config.count("full_attention_interval", 4)
    kinds = config.sequence("layer_types") or [
        "linear_attention" if (index + 1) % period else "full_attention"
        for index in range(len(spec.layers))
    ]
    return llama.with_recurrent(config, replace(spec, norm_offset=1.0), delta, kinds)
