"""A checkpoint's scales for an FP8 KV cache, folded into the steps around it.

The cache holds keys and values that are divided by their scales. So queries are multiplied by the
keys' scale, which leaves the scores as they were, and the layer's output by the values'.
"""

from dataclasses import dataclass, replace

import torch

from ..kernels.interface import HeadNorms, Matrix
from ..spec import AttentionSpec
from .loader import Loader

# As compressed-tensors and AutoFP8, ModelOpt, vLLM, and the first two's early versions name them.
_NAMES = ("{0}_scale", "{0}_proj.{0}_scale", "attn.{0}_scale", "{0}_proj.output_scale", "kv_scale")


@dataclass(frozen=True)
class AroundCache:
    """What an attention layer applies just before it stores KV, and after it has attended."""

    head_norms: HeadNorms | None
    output: Matrix
    output_scale: float = 1.0
    qkv_factors: torch.Tensor | None = None  # for the parts that have no head norm


def with_kv_scales(
    load: Loader, spec: AttentionSpec, layer: int, plain: AroundCache
) -> AroundCache:
    """Returns `plain` for a checkpoint with no scales. `layer` counts only attention layers."""
    keys, values = (_scale(_owner(load, layer), kind) for kind in "kv")
    if keys == values == 1:
        return plain
    scales, weights = (keys, 1 / keys, 1 / values), plain.head_norms or (None, None, None)
    norms = [None if w is None else w * scale for w, scale in zip(weights, scales, strict=True)]
    heads = spec.num_heads, *[0 if spec.shares_kv else spec.num_kv_heads] * 2
    factors = torch.tensor([s if w is None else 1.0 for w, s in zip(weights, scales, strict=True)])
    factors = factors.repeat_interleave(torch.tensor(heads) * spec.head_dim)
    bias = plain.output.bias  # the output's scale would multiply it too
    return AroundCache(
        None if norms[0] is None else HeadNorms(norms[0], norms[1], norms[2]),
        plain.output if bias is None else replace(plain.output, bias=bias / values),
        values,
        load.kernels.to_device(factors) if (factors != 1).any() else None,
    )


def _owner(load: Loader, layer: int) -> Loader:
    """The loader of the layer that writes the KV that this one reads."""
    layers = [(i, a) for i, (a, _) in enumerate(load.spec.layers) if isinstance(a, AttentionSpec)]
    window = layers[layer][1].window
    index = max(
        i for i, each in layers[: layer + 1] if each.window == window and not each.shares_kv
    )
    return replace(load, prefix=f"model.layers.{index}.")


def _scale(load: Loader, kind: str) -> float:
    names = (load.full_name(f"self_attn.{name.format(kind)}") for name in _NAMES)
    return next((load.weights.kv_scale(name) for name in names if name in load.weights), 1.0)
