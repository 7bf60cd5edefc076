"""Gemma 4: Gemma 3 with larger heads in its full layers, normed values, and capped logits.

The small sizes have per-layer embeddings, and their last layers read earlier layers' KV. The large
ones use keys as values in their full layers, and one has experts beside each MLP.
"""

from dataclasses import replace

from ..hf_config import HFConfig
from ..spec import AttentionSpec, ExpertNames, ExpertRouting, LayerSpec, MLPSpec, ModelSpec, MoESpec
from . import gemma3_text, llama
from .rope import read_rope

ARCHITECTURE = "Gemma4ForCausalLM"
READS = ("final_logit_softcapping", "per_layer_config", "use_bidirectional_attention")
_ROPES = {
    "sliding_attention": {"rope_type": "default"},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
}
_NAMES = ExpertNames(
    "router.proj",
    "experts.gate_up_proj",
    None,
    "experts.down_proj",
    suffix="",
    scales="router.per_expert_scale",
)


def read_spec(config: HFConfig) -> ModelSpec:
    config = config.with_defaults(head_dim=256, tie_word_embeddings=True, rope_parameters=_ROPES)
    config.one_of("hidden_activation", "gelu_pytorch_tanh")
    config.one_of("use_bidirectional_attention", "vision")  # which is only among an image's tokens
    count = config.count("num_hidden_layers")
    kinds = config.sequence("layer_types") or [
        "sliding_attention" if (index + 1) % 6 else "full_attention" for index in range(count)
    ]
    if len(kinds) != count:
        config.invalid("layer_types must have an entry for each layer")
    slides = [kind == "sliding_attention" for kind in kinds[:-1]] + [False]
    owners = count - config.count("num_kv_shared_layers", 0, least=0)
    if set(slides[: max(owners, 0)]) != set(slides):
        config.invalid("num_kv_shared_layers leaves no layer of some type to share the KV of")

    full = _read_attention(_full_layers(config, slides))
    full = replace(full, values_are_keys=config.flag("attention_k_eq_v"))
    windowed = replace(_read_attention(config), window=config.count("sliding_window", 512))
    layers = tuple(
        LayerSpec(
            replace(windowed if is_sliding else full, shares_kv=index >= owners),
            _read_mlp(config, is_wide=index >= owners and config.flag("use_double_wide_mlp")),
        )
        for index, is_sliding in enumerate(slides)
    )
    of_full, of_windowed = gemma3_text.by_layer_type(config)
    is_capped = config.get("final_logit_softcapping") is not None
    return replace(
        llama.build(of_full, full, [MLPSpec(1)], theta=1e6),
        layers=layers,
        window_rope=read_rope(of_windowed, windowed.rotary_dim, 1e4),
        embedding_scale=config.count("hidden_size") ** 0.5,
        post_norms=True,
        layer_scalars=True,
        per_layer_size=_per_layer_size(config),
        logit_cap=config.number("final_logit_softcapping") if is_capped else None,
    )


def _read_attention(config: HFConfig) -> AttentionSpec:
    return replace(llama.read_attention(config), scale=1.0, qk_norm=True, value_norm=True)


def _full_layers(config: HFConfig, slides: list[bool]) -> HFConfig:
    """The config with the full layers' heads, from its published keys or from transformers' own."""
    own = {"head_dim": config.get("global_head_dim", 512)}
    if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
        own["num_key_value_heads"] = config.get("num_global_key_value_heads")
    if (given := config.get("per_layer_config")) is not None:
        own = next(iter(given.values()), {}) if isinstance(given, dict) else {}
        by_index = {str(key).lstrip("0"): value for key, value in given.items()} if own else {}
        full = {str(index or ""): own for index, is_sliding in enumerate(slides) if not is_sliding}
        if given and (by_index != full or set(own) - {"head_dim", "num_key_value_heads"}):
            config.unsupported("a per_layer_config that is not the heads of the full layers")
    return HFConfig(config.values | own, config.model)


def _read_mlp(config: HFConfig, is_wide: bool) -> MLPSpec | MoESpec:
    mlp = MLPSpec(config.count("intermediate_size") * (1 + is_wide), activation="gelu_tanh")
    if not config.flag("enable_moe_block"):
        return mlp
    sizes = map(config.count, ("num_experts", "top_k_experts", "moe_intermediate_size"))
    experts, top_k, size = sizes
    return MoESpec(experts, top_k, size, ExpertRouting(True), _NAMES, mlp, "gelu_tanh")


def _per_layer_size(config: HFConfig) -> int:
    size = config.count("hidden_size_per_layer_input", 256, least=0)
    if size and config.count("vocab_size_per_layer_input", 262144) != config.count("vocab_size"):
        config.unsupported(
            "per-layer embeddings of another vocabulary (vocab_size_per_layer_input)"
        )
    return size
