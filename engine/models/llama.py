"""Llama, and the parts of it that other families build on."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..hf_config import HFConfig
from ..spec import (
    AttentionSpec,
    LayerSpec,
    MLASpec,
    MLPSpec,
    ModelSpec,
    MoESpec,
    RecurrentSpec,
)
from .rope import read_rope, read_rotary_factor, rope_settings

ARCHITECTURE = "LlamaForCausalLM"


def read_spec(config: HFConfig) -> ModelSpec:
    return build(config, read_attention(config), read_mlp(config))


def read_attention(config: HFConfig, default_head_dim: int | None = None) -> AttentionSpec:
    heads = config.count("num_attention_heads")
    head_dim = config.count("head_dim", default_head_dim or config.count("hidden_size") // heads)
    if heads % (kv_heads := config.count("num_key_value_heads", heads)):
        config.invalid("num_key_value_heads must divide num_attention_heads")
    return AttentionSpec(heads, kv_heads, head_dim, scale=head_dim**-0.5)


def partly_rotary(config: HFConfig, attention: AttentionSpec, default: float) -> AttentionSpec:
    rotary_dim = int(attention.head_dim * read_rotary_factor(config, default))
    if not 0 < rotary_dim <= attention.head_dim:
        config.invalid("partial_rotary_factor must leave some of a head to rotate, and at most all")
    return replace(attention, unrotated_dim=attention.head_dim - rotary_dim)


def read_mlp(config: HFConfig) -> MLPSpec:
    return MLPSpec(config.count("intermediate_size"))


def build(
    config: HFConfig,
    attention: AttentionSpec | MLASpec,
    mlp: MLPSpec | MoESpec | Sequence[MLPSpec | MoESpec],
    *,
    eps: float = 1e-6,
    theta: float = 1e4,
) -> ModelSpec:
    """A pre-norm decoder. `mlp` is every layer's, or a list with each layer's own.

    `eps` and `theta` are the family's defaults for rms_norm_eps and rope_theta.
    """
    is_partial = isinstance(attention, AttentionSpec) and attention.unrotated_dim
    is_partial = is_partial or rope_settings(config).get("rope_type") == "proportional"
    if not is_partial and read_rotary_factor(config, 1) != 1:
        config.unsupported("partial rotary embeddings in this family (partial_rotary_factor)")
    scales = isinstance(attention, AttentionSpec) and attention.query_scaling
    if not scales and rope_settings(config).get("llama_4_scaling_beta"):
        config.unsupported("llama_4_scaling_beta in this family")
    mlps = mlp if isinstance(mlp, Sequence) else [mlp] * config.count("num_hidden_layers")
    return ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        layers=tuple(LayerSpec(attention, each) for each in mlps),
        norm_eps=config.number("rms_norm_eps", eps),
        rope=read_rope(config, attention.rotary_dim, theta),
        tied_embeddings=config.flag("tie_word_embeddings"),
    )


def with_windows(
    config: HFConfig,
    spec: ModelSpec,
    default: int | None,
    sliding: Callable[[int], bool] | None = None,
) -> ModelSpec:
    """Gives `sliding_window` to the layers that have it. Here a null means no window.

    Without `sliding`, all do. With it, `layer_types` says which, or else it does by index.
    """
    if (window := config.values.get("sliding_window", default)) in (None, 0):
        return spec
    window, kinds = config.count("sliding_window", window), config.sequence("layer_types")
    if sliding and kinds and len(kinds) != len(spec.layers):
        config.invalid("layer_types must have an entry for each layer")
    if not sliding and window >= spec.rope.context_length:
        return spec
    if not sliding and len(set(kinds)) > 1:
        config.unsupported("a sliding window in only some layers of this family (layer_types)")
    layers = []
    for index, (attention, mlp) in enumerate(spec.layers):
        assert isinstance(attention, AttentionSpec)
        slides = not sliding or (kinds[index] == "sliding_attention" if kinds else sliding(index))
        layers.append(LayerSpec(replace(attention, window=window if slides else None), mlp))
    return replace(spec, layers=tuple(layers))


def with_recurrent(
    config: HFConfig, spec: ModelSpec, recurrent: RecurrentSpec, kinds: Sequence[str]
) -> ModelSpec:
    """Puts `recurrent` in place of attention where `kinds`, which is as `layer_types`, says so."""
    if len(kinds) != len(spec.layers):
        config.invalid("layer_types must have an entry for each layer")
    if recurrent.num_heads % recurrent.num_key_heads:
        config.invalid("a recurrent layer's key heads, or groups, must divide its heads")
    replaced = [kind in ("linear_attention", "mamba") for kind in kinds]
    if all(replaced):
        config.unsupported("recurrent layers with no attention layer among them")
    layers = (
        layer._replace(attention=recurrent) if is_recurrent else layer
        for layer, is_recurrent in zip(spec.layers, replaced, strict=True)
    )
    return replace(spec, layers=tuple(layers))
