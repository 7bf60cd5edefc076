"""Rotary position frequencies: plain, linear, Llama 3, YaRN and proportional."""

import logging
import math
from dataclasses import replace
from functools import cache
from typing import Any

from ..hf_config import HFConfig
from ..spec import ModelSpec, RopeSpec

log = logging.getLogger(__name__)

# The keys that any rope's settings may have, and those of each type.
_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "llama_4_scaling_beta"}
_KEYS |= {"original_max_position_embeddings", "max_position_embeddings"}
_KEYS |= {"mrope_section", "mrope_interleaved"}  # they only place images
_YARN_KEYS = {"factor", "beta_fast", "beta_slow", "truncate", "extrapolation_factor"}
_YARN_KEYS |= {"mscale", "mscale_all_dim", "attention_factor", "attn_factor"}
_OWN_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": _YARN_KEYS,
    "proportional": {"factor"},
}


def rope_settings(config: HFConfig) -> HFConfig:
    return HFConfig(config.values | _rope_keys(config), config.model)


def read_rotary_factor(config: HFConfig, default: float) -> float:
    return rope_settings(config).number("partial_rotary_factor", default)


def read_rope(config: HFConfig, head_dim: int, default_theta: float) -> RopeSpec:
    """`head_dim` counts only the values that are rotated."""
    if head_dim % 2:
        config.invalid("head_dim must be even")
    settings, scaling = rope_settings(config), config.get("rope_scaling") or _rope_keys(config)
    if settings.get("rope_interleaved"):
        config.unsupported("rope_interleaved")
    kind = str(scaling.get("rope_type") or scaling.get("type") or "default")
    if kind in _OWN_KEYS:
        for key in sorted(_rope_keys(config).keys() - _KEYS - _OWN_KEYS[kind]):
            if settings.get(key) is not None:
                _warn_once(f"{config.model}: config.json: a {kind} rope's '{key}' is ignored")

    theta = settings.number("rope_theta", default_theta)
    context = config.count("max_position_embeddings")
    plain = [theta ** (-index / head_dim) for index in range(0, head_dim, 2)]
    match kind:
        case "default":
            return RopeSpec(tuple(plain), 1.0, context)
        case "linear":
            return RopeSpec(
                _stretch(plain, [1.0] * len(plain), settings.number("factor")), 1.0, context
            )
        case "llama3":
            return _llama3(settings, plain, context)
        case "yarn":
            return _yarn(settings, plain, theta, context)
        case "proportional":  # the slowest frequencies are zero, and all keep their places
            turned = int(read_rotary_factor(config, 1) * head_dim // 2)
            kept = _stretch(plain, [1.0] * len(plain), settings.number("factor", 1))[:turned]
            return RopeSpec(kept + (0.0,) * (len(plain) - len(kept)), 1.0, context)
        case other:
            config.unsupported(f"rope scaling of type '{other}'")


def without_rope(spec: ModelSpec) -> ModelSpec:
    """For attention without positions: every value is turned by an angle of zero."""
    zeros = (0.0,) * len(spec.rope.frequencies)
    return replace(spec, rope=RopeSpec(zeros, 1.0, spec.rope.context_length))


def _rope_keys(config: HFConfig) -> dict[str, Any]:
    """transformers 5 writes rope_parameters; 4 wrote rope_scaling beside rope_theta."""
    merged: dict[str, Any] = {}
    for given in (config.get("rope_parameters") or {}, config.get("rope_scaling") or {}):
        if not isinstance(given, dict) or any(isinstance(item, dict) for item in given.values()):
            config.unsupported("rope settings for each kind of layer")
        merged |= given
    return merged


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _stretch(plain: list[float], shares: list[float], factor: float) -> tuple[float, ...]:
    """Slow each frequency down by `factor`, to the extent of its share, clamped to [0, 1]."""
    clamped = (min(max(share, 0.0), 1.0) for share in shares)
    return tuple(f * (1 - share + share / factor) for f, share in zip(plain, clamped, strict=True))


def _llama3(settings: HFConfig, plain: list[float], context: int) -> RopeSpec:
    trained = settings.count("original_max_position_embeddings", context)
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = [trained * frequency / math.tau for frequency in plain]
    shares = [(high - count) / ((high - low) or 1e-9) for count in turns]
    return RopeSpec(_stretch(plain, shares, settings.number("factor")), 1.0, context)


def _yarn(settings: HFConfig, plain: list[float], theta: float, context: int) -> RopeSpec:
    trained = settings.count("original_max_position_embeddings", context)
    factor = settings.number("factor", context / trained)

    def index_with(turns: float) -> float:
        return len(plain) * math.log(trained / (turns * math.tau), theta)

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = index_with(settings.get("beta_fast") or 32)
    last = index_with(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    shares = [(index - first) / ((last - first) or 1e-3) for index in range(len(plain))]

    if settings.get("extrapolation_factor", 1) != 1:
        settings.unsupported("an extrapolation_factor other than 1")

    magnitude = growth(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        magnitude = growth(settings.number("mscale")) / growth(settings.number("mscale_all_dim"))
    magnitude = settings.number("attention_factor", magnitude)
    magnitude *= settings.number("attn_factor", 1)  # vLLM applies it, though transformers does not
    mla_scale = (
        growth(settings.number("mscale_all_dim")) ** 2 if settings.get("mscale_all_dim") else 1.0
    )
    context = max(context, int(trained * factor))
    return RopeSpec(_stretch(plain, shares, factor), magnitude, context, mla_scale)
