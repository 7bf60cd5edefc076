"""The MoE kernels: top-k routing, and the grouped matmul of the experts.

A pair is one of the top-k choices of one row. Pairs are sorted by expert, each expert's are
multiplied in tiles, and each row then sums its own. The host never learns how many an expert got:
it launches enough tiles for the worst case, and the spare ones end at once.
"""

import torch
import triton
import triton.language as tl

from ...spec import ExpertRouting
from ..interface import ExpertWeights
from . import quantized
from .packed import Packed
from .tiles import (
    FEW_ROWS,
    blocks_for,
    covering,
    gate_of,
    has_rows,
    has_up_rows,
    multiply,
    own_tile,
    tiling,
    warps_for,
)

_BLOCK = 1024
# A routing key below any real one, and above that of an expert which cannot be chosen.
_LOWEST = tl.constexpr(-1e30)


def experts(
    out: torch.Tensor,
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    expert_weights: ExpertWeights,
    scale: float,
) -> None:
    """`x` has the type of the activations."""
    if not has_rows(out, x, topk_ids, topk_weights):
        return
    gate_up, down = expert_weights.gate_up, expert_weights.down
    expert_map = expert_weights.expert_map
    (rows, top_k), hidden_size, count = topk_ids.shape, out.shape[1], len(down.data)
    pairs = rows * top_k
    order, counts = topk_ids.new_empty(pairs), topk_ids.new_empty(count)
    _sort[(count,)](order, counts, topk_ids, expert_map, pairs, _BLOCK)

    each = pairs / len(expert_map)
    height = FEW_ROWS if each <= FEW_ROWS else 64 if each <= 64 else 128
    tiles = min(pairs, pairs // height + count)
    intermediate, results = x.new_empty(pairs, down.inputs), x.new_empty(pairs, hidden_size)
    for target, source, matrix, pairs_per_row in (
        (intermediate, x, gate_up, top_k),
        (results, intermediate, down, 1),
    ):
        if matrix.order is not None:
            indices = expert_map[topk_ids].masked_fill_(topk_ids < 0, -1)
            source, pairs_per_row = quantized.in_order(source, matrix, indices), 1
        weights: torch.Tensor | Packed = matrix.data
        if matrix.format:
            weights, sizes = Packed.of(matrix), quantized.tiling(height, matrix, x.itemsize)
        else:
            sizes = tiling(height, matrix.outputs, matrix.inputs, gate_of(matrix), x.itemsize)
        sorting = (order, counts, count, pairs_per_row, covering(len(expert_map)))
        grid = (tiles * blocks_for(matrix.outputs, sizes["BLOCK_N"]),)
        _multiply[grid](
            target, source, weights, matrix.bias, *sorting, bool(matrix.format), **sizes
        )
    constants = (hidden_size, top_k, covering(top_k), _BLOCK)
    _add[(rows, blocks_for(hidden_size, _BLOCK))](
        out, results, topk_ids, topk_weights, expert_map, float(scale), *constants
    )


@triton.jit
def _indices(
    topk_ids: tl.tensor, expert_map: tl.tensor, pairs: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Returns the index of each pair's expert in this shard, or -1."""
    choices = tl.load(topk_ids + pairs, live, -1)
    return tl.load(expert_map + choices, choices >= 0, -1)


@triton.jit(do_not_specialize=["total"], do_not_specialize_on_alignment=["topk_ids"])
def _sort(
    order: tl.tensor,
    counts: tl.tensor,
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    total: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Sorts the pairs by expert. Each expert's program reads all, so none waits for another."""
    index = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, total, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        indices = _indices(topk_ids, expert_map, pairs, pairs < total)
        earlier += ((indices >= 0) & (indices < index)).to(tl.int32)
    first = tl.sum(earlier)
    end = first
    for start in range(0, total, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        own = _indices(topk_ids, expert_map, pairs, pairs < total) == index
        tl.store(order + end + tl.cumsum(own.to(tl.int32), 0) - 1, pairs, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(counts + index, end - first)


@triton.jit(do_not_specialize=["count"])
def _multiply(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,  # or if QUANTIZED, a `Packed`
    bias: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    count: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    QUANTIZED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tile, columns = own_tile(OUTPUTS, BLOCK_N)
    indices = tl.arange(0, BLOCK_EXPERTS)
    sizes = tl.load(counts + indices, indices < count, 0)
    tiles = (sizes + BLOCK_M - 1) // BLOCK_M
    earlier = tl.cumsum(tiles, 0) <= tile
    index = tl.sum(earlier.to(tl.int32))
    if index < count:
        ranks = (tile - tl.sum(tl.where(earlier, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
        live = ranks < tl.load(counts + index)
        pairs = tl.load(order + tl.sum(tl.where(earlier, sizes, 0)) + ranks, live, 0)
        expert, rows = index.to(tl.int64), pairs // PAIRS_PER_ROW
        if QUANTIZED:
            blocks: tl.constexpr = (INPUTS + BLOCK_K - 1) // BLOCK_K
            total, up = quantized.sums(
                x, rows, live, weights, expert, columns, 0, blocks, OUTPUTS, GATE, BLOCK_K
            )
            result = quantized.activated(total, up, bias, expert, columns, OUTPUTS, GATE).T
        else:
            first = expert * (2 * OUTPUTS if has_up_rows(GATE) else OUTPUTS)
            own, biases = weights + first * INPUTS, bias if bias is None else bias + first
            result = multiply(x, rows, live, own, biases, columns, OUTPUTS, INPUTS, GATE, BLOCK_K)
        target = out + pairs.to(tl.int64)[:, None] * OUTPUTS + columns[None, :]
        tl.store(target, result, live[:, None] & (columns < OUTPUTS)[None, :])


@triton.jit(do_not_specialize_on_alignment=["topk_ids", "weights"])
def _add(
    out: tl.tensor,
    results: tl.tensor,
    topk_ids: tl.tensor,
    weights: tl.tensor,
    expert_map: tl.tensor,
    scale: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wanted = columns < HIDDEN_SIZE
    choices = tl.arange(0, BLOCK_K)[:, None]
    pairs = row * TOP_K + choices
    computed = _indices(topk_ids, expert_map, pairs, choices < TOP_K) >= 0
    parts = tl.load(
        results + pairs * HIDDEN_SIZE + columns[None, :], computed & wanted[None, :], 0.0
    )
    total = tl.sum(tl.load(weights + pairs, computed, 0.0) * parts.to(tl.float32), 0)
    target = out + row * HIDDEN_SIZE + columns
    tl.store(target, tl.load(target, wanted).to(tl.float32) + scale * total, wanted)


def route(
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    logits: torch.Tensor,
    routing: ExpertRouting,
    bias: torch.Tensor | None,
    scales: torch.Tensor | None = None,
) -> None:
    if not has_rows(topk_ids, topk_weights, logits):
        return
    (rows, experts), top_k = logits.shape, topk_ids.shape[1]
    groups = routing.groups if routing.top_groups < routing.groups else 1
    _route[(rows,)](
        topk_ids,
        topk_weights,
        logits,
        bias,
        scales,
        float(routing.scale),
        RENORMALIZE=routing.renormalize,
        GROUPS=groups,
        SIZE=experts // groups,
        TOP_GROUPS=routing.top_groups,
        TOP_K=top_k,
        BLOCK_GROUPS=covering(groups),
        BLOCK_SIZE=covering(experts // groups),
        BLOCK_K=covering(top_k),
        num_warps=warps_for(experts),
    )


@triton.jit(do_not_specialize_on_alignment=["topk_ids", "weights", "logits"])
def _route(
    topk_ids: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    scale: tl.tensor,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    groups, members = tl.arange(0, BLOCK_GROUPS), tl.arange(0, BLOCK_SIZE)
    real = (groups < GROUPS)[:, None] & (members < SIZE)[None, :]
    experts = tl.where(real, groups[:, None] * SIZE + members[None, :], GROUPS * SIZE)
    keys = tl.load(logits + row * GROUPS * SIZE + experts, real, -float("inf"))
    if bias is None:
        scores = tl.exp(keys - tl.max(keys))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(keys)
        keys = scores + tl.load(bias + experts, real, 0.0)
    # Logits that are not numbers must still give distinct experts that exist.
    keys = tl.where(real, tl.where(keys > _LOWEST, keys, _LOWEST), -float("inf"))

    if GROUPS > 1:
        merits = tl.max(keys, 1)
        if bias is not None:
            best = tl.min(tl.where(keys == merits[:, None], members[None, :], BLOCK_SIZE), 1)
            merits += tl.max(tl.where(members[None, :] == best[:, None], -float("inf"), keys), 1)
        tied = (merits[None, :] == merits[:, None]) & (groups[None, :] < groups[:, None])
        ahead = tl.sum(((merits[None, :] > merits[:, None]) | tied).to(tl.int32), 1)
        keys = tl.where((ahead < TOP_GROUPS)[:, None], keys, -float("inf"))

    choices = tl.arange(0, BLOCK_K)
    top_ids, top_scores = tl.zeros((BLOCK_K,), tl.int32), tl.zeros((BLOCK_K,), tl.float32)
    for choice in range(TOP_K):
        expert = tl.min(tl.where(keys == tl.max(keys), experts, GROUPS * SIZE))
        top_ids = tl.where(choices == choice, expert, top_ids)
        score = tl.sum(tl.where(experts == expert, scores, 0.0))
        top_scores = tl.where(choices == choice, score, top_scores)
        keys = tl.where(experts == expert, -float("inf"), keys)
    if RENORMALIZE:
        top_scores /= tl.sum(top_scores) + 1e-20
    if scales is not None:
        top_scores *= tl.load(scales + top_ids)
    tl.store(topk_ids + row * TOP_K + choices, top_ids, choices < TOP_K)
    tl.store(weights + row * TOP_K + choices, top_scores * scale, choices < TOP_K)
