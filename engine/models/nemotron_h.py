"""Nemotron-H: blocks of one mixer each: Mamba-2, attention, or an MLP or MoE with ReLU²."""

import re
from dataclasses import replace

from ..hf_config import HFConfig
from ..spec import ExpertNames, LayerSpec, Mamba2Spec, MLPSpec, ModelSpec, MoESpec
from . import deepseek_v3, granitemoehybrid, llama
from .rope import without_rope

ARCHITECTURE = "NemotronHForCausalLM"
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
_LETTERS |= {"mlp": "-", "moe": "E"}


def read_spec(config: HFConfig) -> ModelSpec:
    """A layer here is a Mamba or attention block, with the MLP or MoE block after it, if any."""
    config.one_of("mlp_hidden_act", "relu2")
    config.one_of("mamba_hidden_act", "silu", "swish")
    granitemoehybrid.refuse_time_step_limit(config)
    blocks = "".join(_LETTERS.get(str(kind), "?") for kind in config.sequence("layers_block_type"))
    pattern = blocks or str(config.get("hybrid_override_pattern"))
    if not re.fullmatch(r"([M*][-E]?)+", pattern):
        config.unsupported(f"the order of blocks {pattern} (hybrid_override_pattern)")

    attention, layers = llama.read_attention(config, 128), []
    aliases = [("model.norm.", "model.norm_f.")]
    pairs = list(re.finditer(r"([M*])([-E]?)", pattern))
    for index, pair in enumerate(pairs):
        mlp = _read_moe(config) if pair[2] == "E" else _read_mlp(config) if pair[2] else None
        layers.append(LayerSpec(attention, mlp))
        usual, first, second = (f"model.layers.{n}." for n in (index, *map(pair.start, (1, 2))))
        aliases += [
            (usual + "input_layernorm.", first + "norm."),
            (usual + ("mamba." if pair[1] == "M" else "self_attn."), first + "mixer."),
            (usual + "post_attention_layernorm.", second + "norm."),
            (usual + "mlp.", second + "mixer."),
        ]
    spec = replace(
        without_rope(llama.build(config, attention, [MLPSpec(1)])),
        layers=tuple(layers),
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        aliases=tuple(aliases),
    )
    mamba = Mamba2Spec(
        num_key_heads=config.count("mamba_n_groups", config.get("n_groups")),
        num_heads=config.count("mamba_num_heads"),
        key_dim=config.count("ssm_state_size"),
        value_dim=config.count("mamba_head_dim"),
        conv_size=config.count("mamba_d_conv", config.get("conv_kernel", 4)),
    )
    kinds = ["mamba" if pair[1] == "M" else "attention" for pair in pairs]
    return llama.with_recurrent(config, spec, mamba, kinds)


def _read_mlp(config: HFConfig) -> MLPSpec:
    return replace(llama.read_mlp(config), activation="relu2")


def _read_moe(config: HFConfig) -> MoESpec:
    if config.get("moe_latent_size"):
        config.unsupported("experts in a latent space (moe_latent_size)")
    shared_size = config.count("moe_shared_expert_intermediate_size")
    return MoESpec(
        num_experts=config.count("n_routed_experts"),
        top_k=config.count("num_experts_per_tok", 2),
        intermediate_size=config.count("moe_intermediate_size"),
        routing=deepseek_v3.read_routing(config),
        names=ExpertNames(gate="mlp.experts.{}.up_proj", up=None),
        shared=MLPSpec(shared_size, "mlp.shared_experts", "relu2"),
        activation="relu2",
    )
