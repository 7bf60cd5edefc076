"""A model as a list of layers, each declaring its own KV cache, buffers and size.

Nothing here needs torch or weights, so a deployment is sized, or refused, before any download.
`layers/` has the class that loads and runs each kind of spec.
"""

from .model import LayerSpec, ModelSpec, RopeSpec
from .sublayers import (
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    AttentionSpec,
    Buffer,
    ExpertNames,
    ExpertRouting,
    ExpertShard,
    GatedDeltaSpec,
    KVCacheSpec,
    Mamba2Spec,
    MLASpec,
    MLPSpec,
    MoESpec,
    QueryScaling,
    RecurrentSpec,
    SublayerSpec,
    is_gated,
)

__all__ = [
    "SWIGLU_ALPHA",
    "SWIGLU_LIMIT",
    "Activation",
    "AttentionSpec",
    "Buffer",
    "ExpertNames",
    "ExpertRouting",
    "ExpertShard",
    "GatedDeltaSpec",
    "KVCacheSpec",
    "LayerSpec",
    "MLASpec",
    "MLPSpec",
    "Mamba2Spec",
    "MoESpec",
    "ModelSpec",
    "QueryScaling",
    "RecurrentSpec",
    "RopeSpec",
    "SublayerSpec",
    "is_gated",
]
