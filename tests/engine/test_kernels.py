"""The cpu backend against the reference, with every instruction set that this machine runs."""

import pytest
import torch

from tests.gpu.configs import shape
from tests.support.kernels import (
    INSTRUCTION_SETS,
    assert_rows_are_independent,
    compare,
    cpu_kernels,
    make_batch,
    run,
)
from warmturn.engine.kernels import _native
from warmturn.engine.kernels.arithmetic import Arithmetic
from warmturn.engine.kernels.check import recurrent
from warmturn.engine.kernels.check.trial import Trial
from warmturn.engine.kernels.interface import ExpertWeights, HeadNorms, KernelConfig
from warmturn.engine.kernels.reference import ReferenceKernels
from warmturn.engine.spec import ExpertRouting, GatedDeltaSpec, Mamba2Spec
from warmturn.wire.pages import PAGE_TOKENS, pages_for

TYPES = [torch.bfloat16, torch.float16, torch.float32]
FP8 = torch.float8_e4m3fn


@pytest.fixture(params=INSTRUCTION_SETS)
def cpu(request):
    return cpu_kernels(request.param, Arithmetic())


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(1, 1, 1), (1, 64, 32), (7, 33, 17), (13, 50, 130), (250, 70, 1500)],
)
def test_linear(cpu, dtype, gated, rows, outputs, inputs):
    weights = (torch.randn(outputs * (1 + gated), inputs) / inputs**0.5).to(dtype)
    x, bias, start = (
        torch.randn(rows, inputs),
        torch.randn(len(weights)),
        torch.randn(rows + 1, outputs),
    )

    def compute(kernels):
        plain, added = start.clone(), start.clone()  # the extra row must stay as it is
        run(kernels, "linear", plain[:rows], x, kernels.pack([weights], 1, gated=gated))
        matrix = kernels.pack([weights], 1, gated=gated, bias=bias)
        run(kernels, "linear", added[:rows], x, matrix, scale=0.3, accumulate=True)
        return plain, added

    compare(cpu, compute)


def test_a_row_does_not_depend_on_its_batch_or_the_threads(cpu):
    matrix = cpu.pack([torch.randn(200, 300).bfloat16()], 1, gated=True)
    assert_rows_are_independent(cpu, matrix)


def test_gate_survives_extreme_inputs(cpu):
    x = torch.tensor([[-1e4], [-90.0], [-61.0], [0.0], [61.0], [90.0], [1e4]])

    def compute(kernels):
        out = torch.empty(7, 1)
        run(kernels, "linear", out, x, kernels.pack([torch.ones(2, 1)], 1, gated=True))
        return out

    compare(cpu, compute)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_finite_16_bit_weight_is_read_exactly(cpu, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values[values.isfinite()][:, None]
    matrix = cpu.pack([values], 1)
    embedded, multiplied = torch.empty(len(values), 1), torch.empty(1, len(values))
    run(cpu, "embed", embedded, torch.arange(len(values), dtype=torch.int32), matrix, 1)
    run(cpu, "linear", multiplied, torch.ones(1, 1), matrix)
    assert torch.equal(embedded, values.float())
    assert torch.equal(multiplied.T, values.float())


@pytest.mark.parametrize("columns", [1, 37, 576])
def test_norm(cpu, columns):
    x, weight = torch.randn(19, columns) * 30, torch.randn(columns)

    def compute(kernels):
        out = x.clone()
        run(kernels, "rms_norm", out, out, weight, 1e-5)
        return out

    compare(cpu, compute)


@pytest.mark.parametrize("loaded", [slice(None), slice(1, None, 2)])
@pytest.mark.parametrize(
    ("rows", "experts", "top_k"), [(1, 8, 2), (3, 5, 5), (300, 3, 2), (40, 32, 8), (1, 2, 1)]
)
def test_experts(cpu, loaded, rows, experts, top_k):
    expert_map = torch.full((experts,), -1, dtype=torch.int32)
    count = len(expert_map[loaded])
    expert_map[loaded] = torch.arange(count).int()
    gate_up, down = torch.randn(count, 2 * 21, 50) / 7, torch.randn(count, 50, 21) / 5
    x, (weights, topk_ids) = torch.randn(rows, 50), torch.rand(rows, experts).topk(top_k)

    def compute(kernels):
        first = kernels.pack(gate_up.bfloat16(), count, gated=True)
        out, expert_weights = x.clone(), ExpertWeights(first, kernels.pack(down, count), expert_map)
        run(kernels, "experts", out, x, topk_ids.int(), weights, expert_weights, 0.5)
        return out

    compare(cpu, compute)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize(("groups", "top_groups"), [(1, 1), (8, 3), (12, 2)])
def test_route(cpu, renormalize, sigmoid, groups, top_groups):
    routing = ExpertRouting(renormalize, sigmoid, groups, top_groups, 2.5)
    logits, bias = torch.randn(50, 24), torch.randn(24) - 1 if sigmoid else None

    def compute(kernels):
        topk_ids, weights = torch.empty(50, 4, dtype=torch.int32), torch.empty(50, 4)
        run(kernels, "route", topk_ids, weights, logits, routing, bias)
        return topk_ids, weights

    compare(cpu, compute)


@pytest.mark.parametrize("routing", [ExpertRouting(True), ExpertRouting(True, groups=2)])
def test_routing_stays_in_range_when_logits_are_not_numbers(cpu, routing):
    topk_ids = torch.full((1, 3), 99, dtype=torch.int32)
    run(cpu, "route", topk_ids, torch.empty(1, 3), torch.full((1, 6), torch.nan), routing, None)
    assert sorted(topk_ids[0].tolist()) == [0, 1, 2]


@pytest.mark.parametrize(("rows", "heads"), [(1, 1), (30, 5)])
def test_linear_by_head(cpu, rows, heads):
    weights, x = torch.randn(heads, 37, 21).bfloat16(), torch.randn(rows, heads * 21)

    def compute(kernels):
        out = torch.empty(rows, heads * 37)
        run(kernels, "linear_by_head", out, x, kernels.pack(weights, heads))
        return out

    compare(cpu, compute)


@pytest.mark.parametrize("vocab_size", [1, 256, 1003])
def test_sample(cpu, vocab_size):
    generator = torch.Generator().manual_seed(vocab_size)
    logits = torch.randn(100, vocab_size, generator=generator) * 3
    quantiles = torch.rand(100, dtype=torch.float64, generator=generator)
    choices = [[1, 0.05, 2, 0, 2e-5], [0, 0, 1, 3, 40, 0, 5000], [1, 0.9, 1e-9], [0, 0, 0.1, 1]]
    params = torch.tensor([[values[row % len(values)] for values in choices] for row in range(100)])
    logits[50:] = logits[50:].round()  # ties
    logits[0, -1], logits[3, vocab_size // 2] = torch.nan, torch.inf
    logits[5:7], quantiles[5], quantiles[6] = -torch.inf, 0, 1 - 2**-53
    logits[5:7, vocab_size // 2] = 0

    def sampled(kernels):
        tokens = torch.empty(100, dtype=torch.int32)
        run(kernels, "sample", tokens, logits, params, quantiles)
        assert tokens[[0, 3, 5, 6]].tolist() == [-1, -1, vocab_size // 2, vocab_size // 2]
        return tokens.float()

    compare(cpu, sampled)


@pytest.mark.parametrize("dtype", [*TYPES, FP8])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(1, 1, 2), (9, 3, 64), (4, 4, 24), (14, 2, 128), (50, 1, 80)]
)
def test_attention_over_scattered_pages(cpu, dtype, heads, kv_heads, dim):
    steps = [[(0, 1), (0, 64), (0, 150)], [(1, 2), (64, 65), (150, 203)]]
    tables = torch.randperm(3 * pages_for(203)).int().view(3, -1)
    angles, norms = torch.rand(dim // 2), HeadNorms(*(torch.rand(3, dim) + 0.5))
    # Slots that were never written must not be able to affect a result.
    cache = torch.full((tables.numel(), 2, kv_heads, 2, PAGE_TOKENS * dim), torch.nan).to(dtype)
    for spans in steps:
        batch = make_batch(spans, tables, cache, angles)
        qkv = torch.randn(len(batch.positions), (heads + 2 * kv_heads) * dim) * 2
        expected = make_batch(spans, tables, cache.clone(), angles)
        run(ReferenceKernels(1), "rope_and_cache", qkv.clone(), expected, 1, norms, 1e-6)
        run(cpu, "rope_and_cache", qkv, batch, 1, norms, 1e-6)
        torch.testing.assert_close(cache, expected.cache, equal_nan=True)

        def attend(kernels, batch=batch, qkv=qkv):
            out = torch.empty(len(qkv), heads * dim)
            run(kernels, "paged_attention", out, qkv, batch, 1, 0.3)
            return out

        compare(cpu, attend)


@pytest.mark.parametrize("window", [None, 1, 23, 256, 300])
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 1), (9, 3), (20, 1)])
def test_attention_is_the_same_however_segments_are_split_and_shared(cpu, heads, kv_heads, window):
    """Sequence 0 is alone. The rest share one segment of 256 tokens, and the last three two."""
    dim, length, angles = 24, 800, torch.rand(12)
    tables = torch.randperm(5 * pages_for(length)).int().view(5, -1)
    tables[2:, :16], tables[3:, :35] = tables[1, :16], torch.cat((tables[1, :16], tables[2, 16:35]))
    tables[0, 0] = tables[1, 0]
    cache = torch.randn(tables.numel(), 1, kv_heads, 2, PAGE_TOKENS * dim).half()
    queries = torch.randn(5, length, (heads + 2 * kv_heads) * dim) * 3
    sinks = 5 * torch.randn(heads) if window == 23 else None

    def attend(kernels, spans):
        qkv = torch.cat([own[slice(*span)] for own, span in zip(queries, spans, strict=True)])
        out = torch.empty(len(qkv), heads * dim)
        batch = make_batch(spans, tables, cache, angles)
        run(kernels, "paged_attention", out, qkv, batch, 0, 0.3, window=window, sinks=sinks)
        return out

    starts = [0, 230, 480, 480, 740]
    chunks = [(start, start + 60) for start in starts]
    compare(cpu, lambda kernels: attend(kernels, chunks))
    whole = attend(cpu, chunks).view(5, 60, -1)
    for first, count in [(25, 1), (26, 1), (31, 1), (32, 1), (59, 1), (22, 16), (40, 9)]:
        part = attend(cpu, [(start + first, start + first + count) for start in starts])
        assert torch.equal(part.view(5, count, -1), whole[:, first : first + count])


@pytest.mark.parametrize("span", [(600, 601), (505, 515), (500, 600)])
def test_a_window_reads_no_page_before_it(cpu, span):
    tables, cache = torch.arange(40).int()[None], torch.randn(40, 1, 1, 2, PAGE_TOKENS * 8)
    tables[0, : (span[0] + 1 - 100) // PAGE_TOKENS] = 2**30
    batch, qkv = (
        make_batch([span], tables, cache, torch.rand(4)),
        torch.randn(span[1] - span[0], 32),
    )

    def attend(kernels):
        run(
            kernels,
            "paged_attention",
            out := torch.empty(len(qkv), 16),
            qkv,
            batch,
            0,
            0.3,
            window=100,
        )
        return out

    compare(cpu, attend)


def test_attention_is_the_same_for_sequences_beyond_its_scratch_memory(cpu):
    sequences, rows, heads = 40, 16, 64
    tables, cache = torch.arange(20).int().repeat(sequences, 1), torch.randn(20, 1, 1, 2, 32)
    batch = make_batch([(280, 280 + rows)] * sequences, tables, cache, torch.rand(1))
    qkv, out = torch.randn(rows, 2 * heads + 4), torch.empty(sequences, rows, 2 * heads)
    run(cpu, "paged_attention", out.flatten(0, 1), qkv.repeat(sequences, 1), batch, 0, 0.3)
    assert torch.equal(out, out[:1].expand_as(out))


@pytest.mark.parametrize("dtype", [*TYPES, FP8])
@pytest.mark.parametrize(("heads", "rank", "rotary"), [(1, 3, 2), (16, 512, 64), (50, 22, 10)])
def test_latent_attention_over_scattered_pages(cpu, dtype, heads, rank, rotary):
    tables = torch.randperm(3 * pages_for(290)).int().view(3, -1)
    angles, norm = torch.rand(rotary // 2), torch.rand(rank) + 0.5
    cache = torch.full((tables.numel(), 2, PAGE_TOKENS, rank + rotary), torch.nan).to(dtype)
    for spans in [[(0, 1), (0, 64), (0, 70)], [(1, 2), (64, 65), (70, 90)]] + (
        [[(2, 3), (65, 260), (90, 250)], [(3, 4), (260, 261), (250, 290)]] if rank < 99 else []
    ):
        batch = make_batch(spans, tables, cache, angles)
        expected, rows = make_batch(spans, tables, cache.clone(), angles), len(batch.positions)
        latents, turned = torch.randn(rows, rank + rotary), torch.randn(rows, heads * rotary)
        queries, copies = torch.randn(rows, heads * rank), (latents.clone(), turned.clone())
        run(ReferenceKernels(1), "store_latent", *copies, expected, 1, norm, 1e-6)
        run(cpu, "store_latent", latents, turned, batch, 1, norm, 1e-6)
        torch.testing.assert_close((cache, turned), (expected.cache, copies[1]), equal_nan=True)

        def attend(kernels, batch=batch, queries=queries, turned=turned):
            run(kernels, "mla_attention", out := queries.clone(), turned, batch, 1, 0.05)
            return out

        compare(cpu, attend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8])
def test_stored_values_round_as_torch_does_and_saturate(cpu, dtype):
    edges = torch.tensor([1e9, -1e9, 65504, 65520, 2**-24, 2**-25, 1 + 2**-11, 1 + 2**-8])
    edges = torch.cat([edges, torch.tensor([448, 464, 2**-9, 2**-10, 3 * 2**-10, 17, 19, 2**-6])])
    values = torch.cat([edges, torch.randn(4080) * 10 ** (torch.rand(4080) * 14 - 9)])
    cache = torch.zeros(1, 1, 1, 2, PAGE_TOKENS * 4096, dtype=dtype)
    batch = make_batch([(0, 1)], torch.zeros(1, 1).int(), cache, torch.zeros(2048))
    run(cpu, "rope_and_cache", values.repeat(3)[None], batch, 0, None, 0)
    limit = torch.finfo(dtype).max
    assert torch.equal(cache[0, 0, 0, 0, :4096], values.clamp(-limit, limit).to(dtype))


def test_every_finite_fp8_value_is_read_exactly(cpu):
    values = torch.arange(256).to(torch.uint8).view(FP8).float().nan_to_num(0)
    cache = torch.zeros(1, 1, 1, 2, PAGE_TOKENS * 256, dtype=FP8)
    batch = make_batch([(0, 1)], torch.zeros(1, 1).int(), cache, torch.zeros(128))
    run(cpu, "rope_and_cache", qkv := values.repeat(3)[None], batch, 0, None, 0)
    run(cpu, "paged_attention", out := torch.empty(1, 256), qkv, batch, 0, 1e-6)
    assert torch.equal(out[0], values)


@pytest.mark.parametrize("program", [b"\0" * 5, b"\0" * 16, b"\xff" * 16])
def test_a_malformed_program_is_an_error(program):
    with pytest.raises(RuntimeError):
        _native.run("portable", program)


@pytest.mark.parametrize("sizes", [(128, 128, 4), (128, 64, 4), (5, 3, 1), (33, 70, 5)], ids=str)
@pytest.mark.parametrize("kind", [GatedDeltaSpec, Mamba2Spec])
def test_recurrent_layers_over_scattered_blocks(cpu, kind, sizes):
    """The check raises if any result of its steps differs from the reference's."""
    spec = kind(2, 4, *sizes)
    config = KernelConfig(shape(recurrent=spec), torch.float32, torch.float16, cpu.device)
    recurrent.check(Trial(cpu, config), spec)
