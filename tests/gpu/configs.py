"""Model shapes, types and kernel configs to test with."""

import os
from dataclasses import replace

import torch

from warmturn.engine.kernels.interface import KernelConfig
from warmturn.engine.spec import (
    AttentionSpec,
    ExpertNames,
    ExpertRouting,
    GatedDeltaSpec,
    LayerSpec,
    Mamba2Spec,
    MLASpec,
    MLPSpec,
    ModelSpec,
    MoESpec,
    QueryScaling,
    RopeSpec,
)

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)
FP8 = torch.float8_e4m3fn
# The 16-bit types. The interpreter's bf16 products are wrong.
HALVES = [torch.float16] if INTERPRETED else [torch.float16, torch.bfloat16]
HALF = HALVES[-1]
TYPES = [*HALVES, torch.float32]


def sized(interpreted, on_gpu):
    """Returns the first in Triton's interpreter, which is slow, and the second on a GPU."""
    return interpreted if INTERPRETED else on_gpu


def shape(
    heads=2,
    kv_heads=1,
    dim=64,
    *,
    rank=None,
    sizes=(275, 72, 100),
    moe=None,
    activation="silu",
    recurrent=None,
    **changes,
):
    """Two layers, the second with `recurrent` and `moe`. `sizes`: vocabulary, hidden, MLP."""
    scale = 0.7 * dim**-0.5  # not what a library would assume
    attention = AttentionSpec(heads, kv_heads, dim, scale)
    if rank:
        attention = MLASpec(heads, rank, 26, 14, dim, 18, scale, interleaved=False)
    dense = LayerSpec(replace(attention, **changes), MLPSpec(sizes[2], activation=activation))
    layers = (dense, LayerSpec(recurrent or dense.attention, moe or dense.mlp))
    return ModelSpec(*sizes[:2], layers, 1e-5, RopeSpec((), 1.0, 1 << 17), tied_embeddings=False)


def moe_spec(experts, top_k, size=20, routing=None, shared_size=0):
    shared = MLPSpec(shared_size, "shared") if shared_size else None
    return MoESpec(experts, top_k, size, routing or ExpertRouting(True), shared=shared)


def kernel_config(spec=None, dtype=HALF, kv_dtype=None):
    return KernelConfig(spec or shape(), dtype, kv_dtype or dtype, DEVICE)


PUBLISHED = {
    "Llama-3.1-8B": shape(32, 8, 128, sizes=(128256, 4096, 14336)),
    "Qwen2.5-7B": shape(28, 4, 128, sizes=(152064, 3584, 18944)),
    "granite-3.1-1b-a400m": shape(16, 8, 64, sizes=(49155, 1024, 512), moe=moe_spec(32, 8, 512)),
    "Qwen3-30B-A3B": shape(
        32, 4, 128, sizes=(151936, 2048, 6144), moe=moe_spec(128, 8, 768), qk_norm=True
    ),
    "gpt-oss-20b": shape(
        64,
        8,
        64,
        sizes=(201088, 2880, 2880),
        moe=replace(
            moe_spec(32, 4, 2880), names=ExpertNames(interleaved=True), activation="clamped_swiglu"
        ),
        window=128,
        sinks=True,
    ),
    "gemma-3-1b": replace(
        shape(
            4, 1, 256, sizes=(262144, 1152, 6912), activation="gelu_tanh", window=512, qk_norm=True
        ),
        post_norms=True,
    ),
    "gemma-4-31B's full layers": replace(
        shape(32, 4, 512, sizes=(262144, 5376, 21504), qk_norm=True, value_norm=True), logit_cap=30
    ),
    "MiniMax-M2": shape(
        48,
        8,
        128,
        sizes=(200064, 3072, 1536),
        moe=moe_spec(256, 8, 1536, ExpertRouting(True, True)),
        wide_qk_norm=True,
        unrotated_dim=64,
    ),
    "Ministral-3-3B": shape(
        32, 8, 128, sizes=(131072, 3072, 9216), query_scaling=QueryScaling(0.1, 16384)
    ),
    "Qwen3.5-35B-A3B": shape(
        16,
        2,
        256,
        sizes=(248320, 2048, 512),
        moe=moe_spec(256, 8, 512),
        recurrent=GatedDeltaSpec(16, 32, 128, 128, 4),
        qk_norm=True,
        output_gate=True,
        unrotated_dim=192,
    ),
    "Nemotron-3-Nano-30B-A3B": shape(
        32,
        2,
        128,
        sizes=(131072, 2688, 3712),
        moe=replace(moe_spec(128, 6, 1856, ExpertRouting(True, True)), activation="relu2"),
        activation="relu2",
        recurrent=Mamba2Spec(8, 64, 128, 64, 4),
    ),
    "DeepSeek-V3": shape(
        128,
        rank=512,
        sizes=(129280, 7168, 18432),
        moe=moe_spec(256, 8, 2048, ExpertRouting(True, True, 8, 4, 2.5), 2048),
        q_lora_rank=1536,
        nope_dim=128,
        v_head_dim=128,
        interleaved=True,
    ),
}
