"""Gemma 3: windows with a rope of their own in five layers of six, GELU, and norms on all sides."""

from dataclasses import replace

from ..hf_config import HFConfig
from ..spec import ModelSpec
from . import llama
from .rope import read_rope

ARCHITECTURE = "Gemma3ForCausalLM"
# The published multimodal configs leave out every value that equals transformers' default.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


def read_spec(config: HFConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    config.one_of("hidden_activation", "gelu_pytorch_tanh")
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    attention = replace(llama.read_attention(config), scale=scale, qk_norm=True)
    mlp = replace(llama.read_mlp(config), activation="gelu_tanh")
    full, windowed = by_layer_type(config)
    spec = replace(
        llama.build(full, attention, mlp, theta=1e6),
        window_rope=read_rope(windowed, attention.rotary_dim, 1e4),
        embedding_scale=config.count("hidden_size") ** 0.5,
        norm_offset=1.0,
        post_norms=True,
    )
    period = config.count("sliding_window_pattern", 6)
    return llama.with_windows(config, spec, 4096, lambda index: (index + 1) % period != 0)


def by_layer_type(config: HFConfig) -> tuple[HFConfig, HFConfig]:
    """The config with only the full layers' rope settings, and with only the windowed layers'."""
    given = config.get("rope_parameters", {})
    if not isinstance(given, dict) or given.keys() - {"full_attention", "sliding_attention"}:
        config.invalid("rope_parameters must have settings for each type of layer")
    full = {"rope_parameters": given.get("full_attention")}
    windowed = {
        "rope_parameters": given.get("sliding_attention"),
        "rope_scaling": None,
        "rope_theta": config.get("rope_local_base_freq"),
    }
    return HFConfig(config.values | full, config.model), HFConfig(
        config.values | windowed, config.model
    )
