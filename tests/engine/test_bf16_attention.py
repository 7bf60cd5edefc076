"""Attention with bf16 products. It needs a processor with AVX-512 BF16."""

import pytest
import torch

from tests.support.kernels import cpu_kernels, make_batch, run
from warmturn.engine.kernels import _native
from warmturn.engine.kernels.arithmetic import Arithmetic
from warmturn.engine.kernels.reference import ReferenceKernels
from warmturn.wire.pages import PAGE_TOKENS, pages_for

pytestmark = pytest.mark.skipif("avx512_bf16" not in _native.features(), reason="no AVX-512 BF16")


@pytest.fixture
def cpu():
    return cpu_kernels("avx512", Arithmetic(bfloat16=True))


def exact(*shape):
    """Values that are the same in fp16 and bf16, so that only the softmax's weights are rounded."""
    return (torch.randn(shape) * 16).round() / 16


@pytest.mark.parametrize("window", [None, 1, 23, 300])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(1, 1, 2), (9, 3, 64), (4, 4, 24), (14, 2, 128), (13, 1, 80)]
)
def test_it_is_near_fp32_and_the_same_in_any_batch(cpu, heads, kv_heads, dim, window):
    length, starts, angles = 600, [0, 230, 521], torch.zeros(dim // 2)
    tables = torch.randperm(3 * pages_for(length)).int().view(3, -1)
    # Slots that were never written must not be able to affect a result.
    cache = torch.full((tables.numel(), 1, kv_heads, 2, PAGE_TOKENS * dim), torch.nan).half()
    batch = make_batch([(0, start + 60) for start in starts], tables, cache, angles)
    width = (heads + 2 * kv_heads) * dim
    run(cpu, "rope_and_cache", exact(len(batch.positions), width), batch, 0, None, 0)
    queries, sinks = exact(3, length, width), 5 * torch.randn(heads) if window == 23 else None

    def attend(kernels, first, count):
        spans = [(start + first, start + first + count) for start in starts]
        qkv = torch.cat([own[slice(*span)] for own, span in zip(queries, spans, strict=True)])
        out, batch = torch.empty(len(qkv), heads * dim), make_batch(spans, tables, cache, angles)
        run(kernels, "paged_attention", out, qkv, batch, 0, 0.3, window=window, sinks=sinks)
        return out.view(3, count, -1)

    whole, expected = attend(cpu, 0, 60), attend(ReferenceKernels(1), 0, 60)
    # A weight is off by at most 2^-8, and no value is above 6.
    torch.testing.assert_close(whole, expected, atol=6 * 2**-8, rtol=0)
    assert (whole - expected).norm() / expected.norm() < 2**-9
    for first, count in [(0, 1), (25, 1), (26, 1), (31, 2), (59, 1), (22, 16), (40, 9)]:
        assert torch.equal(attend(cpu, first, count), whole[:, first : first + count])


def test_keys_and_values_are_rounded_to_the_nearest(cpu):
    values = (torch.randn(4096) * 10 ** (torch.rand(4096) * 6 - 2)).half().float()
    cache = torch.zeros(1, 1, 1, 2, PAGE_TOKENS * 4096).half()
    batch = make_batch([(0, 1)], torch.zeros(1, 1).int(), cache, torch.zeros(2048))
    qkv = torch.cat((torch.zeros(4096), values, values))[None]
    run(cpu, "rope_and_cache", qkv, batch, 0, None, 0)
    run(cpu, "paged_attention", out := torch.empty(1, 4096), qkv, batch, 0, 1)
    assert ((out[0] - values).abs() <= (values.abs() * 2**-8).clamp(min=2**-14)).all()


@pytest.mark.parametrize(("heads", "rank", "rotary"), [(1, 3, 2), (16, 512, 64), (50, 22, 10)])
def test_latent_attention(cpu, heads, rank, rotary):
    tables = torch.randperm(2 * pages_for(290)).int().view(2, -1)
    cache = exact(tables.numel(), 1, PAGE_TOKENS, rank + rotary).half()
    batch = make_batch([(7, 8), (250, 290)], tables, cache, torch.zeros(rotary // 2))
    queries, turned = exact(41, heads * rank), exact(41, heads * rotary)
    run(cpu, "mla_attention", out := queries.clone(), turned, batch, 0, 0.05)
    run(ReferenceKernels(1), "mla_attention", queries, turned, batch, 0, 0.05)
    assert (out - queries).norm() / queries.norm() < 2**-9
