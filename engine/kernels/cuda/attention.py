"""Causal attention over pages in Triton, for GQA and for MLA.

The query heads that share a KV head are packed with the rows: query `row * group + head`. A tile is
a run of one sequence's queries, which reads its keys once. If there are too few tiles to fill the
device, each one's context is split among several programs, and their results are merged.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import triton
import triton.language as tl

from ....wire.pages import PAGE_TOKENS
from ...spec import AttentionSpec, MLASpec
from ..interface import Batch
from .tiles import ALL_REGISTERS, LEAST_SIDE, blocks_for, covering, within

_PAGE = tl.constexpr(PAGE_TOKENS)
_LOG2_E = tl.constexpr(math.log2(math.e))
_MOST_SPLITS = 32
_PROGRAMS_PER_MULTIPROCESSOR = 2


@dataclass(frozen=True)
class Operands:
    """The tensors of one layer's attention, for some rows."""

    out: torch.Tensor  # [rows, heads, dim]; with latents it may be `queries`
    queries: torch.Tensor  # [rows, heads, dim]; the rows may be apart
    rotary_queries: torch.Tensor | None  # [rows, heads, rotary], with latents
    cache: torch.Tensor  # [pages, 2, kv_heads, tokens, dim], or [pages, tokens, dim + rotary]
    window: int | None = None
    sinks: torch.Tensor | None = None  # [heads]

    def __getitem__(self, rows: slice) -> "Operands":
        rotary = None if self.rotary_queries is None else self.rotary_queries[rows]
        return replace(self, out=self.out[rows], queries=self.queries[rows], rotary_queries=rotary)


class TritonAttention:
    def __init__(
        self, attention: AttentionSpec | MLASpec, itemsize: int, multiprocessors: int
    ) -> None:
        """`itemsize` is the larger of the queries' and the cache's."""
        self._kv_heads = attention.kv_cache.num_kv_heads
        self._dim, self._rotary = (
            (attention.kv_lora_rank, attention.rotary_dim)
            if isinstance(attention, MLASpec)
            else (attention.head_dim, 0)
        )
        self._scale = attention.scale * math.log2(math.e)
        self._itemsize, self._programs = itemsize, _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors
        self._block_dim = max(covering(self._dim), LEAST_SIDE)
        self.group = attention.num_heads // self._kv_heads
        # The sums of a tile must fit the registers.
        self.tile_queries = within(32768 // (self._block_dim * itemsize), LEAST_SIDE, 128)

    def single_rows(self, operands: Operands, batch: Batch, rows: slice) -> None:
        """Attend for `rows`, each of which is the only row of its sequence, or padding."""
        height = min(max(covering(self.group), LEAST_SIDE), self.tile_queries)
        count = (rows.stop - rows.start) * blocks_for(self.group, height)
        self._launch(operands, batch, rows, None, count, height)

    def tiles(self, operands: Operands, batch: Batch, rows: slice, tiles: torch.Tensor) -> None:
        """Attend for `rows`. `tiles` has each tile's first query and end, counted from theirs."""
        self._launch(operands, batch, rows, tiles, len(tiles), self.tile_queries)

    def _launch(
        self,
        operands: Operands,
        batch: Batch,
        rows: slice,
        tiles: torch.Tensor | None,
        count: int,
        height: int,
    ) -> None:
        if not count:
            return
        own = operands[rows]
        splits = max(1, min(self._programs // (count * self._kv_heads), _MOST_SPLITS))
        results, log_sums, heads = own.out, None, own.out.shape[0] * own.out.shape[1]
        if splits > 1:
            results = own.out.new_empty(heads, splits, self._dim, dtype=torch.float32)
            log_sums = results.new_empty(heads, splits)
        _attend[(count, self._kv_heads, splits)](
            *(results, log_sums, own.queries, own.rotary_queries, own.cache, own.cache.stride(0)),
            *(batch.positions[rows], batch.tables[rows], batch.pages, tiles, self._scale),
            window=own.window,
            sinks=own.sinks,
            query_stride=own.queries.stride(0),
            BLOCK_M=height,
            num_warps=8 if height * max(self._block_dim, 128) > 8192 else 4,
            num_stages=2,
            maxnreg=ALL_REGISTERS,
            **self._sizes,
        )
        if splits > 1:
            sizes = (self._dim, self._block_dim, _MOST_SPLITS)
            _merge[(heads,)](own.out, results, log_sums, splits, *sizes)

    @cached_property
    def _sizes(self) -> dict[str, int]:
        token_bytes = (self._block_dim + (self._rotary or self._block_dim)) * self._itemsize
        return {
            "KV_HEADS": self._kv_heads,
            "GROUP": self.group,
            "DIM": self._dim,
            "ROTARY": self._rotary,
            "BLOCK_DIM": self._block_dim,
            "BLOCK_ROTARY": max(covering(self._rotary), LEAST_SIDE),
            "BLOCK_N": within(40_000 // token_bytes, LEAST_SIDE, 64),
        }


@triton.jit(
    do_not_specialize=["window"], do_not_specialize_on_alignment=["positions", "tables", "pages"]
)
def _attend(
    results: tl.tensor,  # [rows, heads, splits, DIM]
    log_sums: tl.tensor,  # [rows, heads, splits]: log2 of each softmax sum; None if unsplit
    queries: tl.tensor,
    rotary_queries: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    pages: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    sinks: tl.tensor,
    query_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROTARY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if tiles is None:
        per_row: tl.constexpr = (GROUP + BLOCK_M - 1) // BLOCK_M
        first = tile // per_row * GROUP + tile % per_row * BLOCK_M
        end = (tile // per_row + 1) * GROUP
    else:
        first, end = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    packed = first + tl.arange(0, BLOCK_M)
    live = packed < end
    rows, heads = (packed // GROUP).to(tl.int64), kv_head * GROUP + packed % GROUP
    slots = rows * (KV_HEADS * GROUP) + heads
    columns = tl.arange(0, BLOCK_DIM)[None, :]
    real = live[:, None] & (columns < DIM)
    asked = tl.load(queries + (rows * query_stride + heads * DIM)[:, None] + columns, real, 0.0)
    turned = asked
    if ROTARY > 0:
        rest = tl.arange(0, BLOCK_ROTARY)[None, :]
        source = rotary_queries + slots[:, None] * ROTARY + rest
        turned = tl.load(source, live[:, None] & (rest < ROTARY), 0.0)

    reach = tl.load(positions + rows, live, -1)
    length = tl.max(reach) + 1
    least = tl.load(positions + first // GROUP)
    if window is None:
        begin = 0
        # Whole blocks that even the tile's first row sees need no mask.
        common = (least + 1) // BLOCK_N * BLOCK_N
    else:
        begin = tl.maximum(least + 1 - window, 0)
        common = 0
    stretch = tl.cdiv(length - begin, tl.num_programs(2) * BLOCK_N) * BLOCK_N
    start = begin + split * stretch
    stop = tl.minimum(start + stretch, length)
    middle = tl.maximum(start, tl.minimum(common, stop))
    table = pages + tl.load(tables + first // GROUP)
    own = cache + kv_head * _PAGE * DIM

    peak = tl.full((BLOCK_M,), -1e30, tl.float32)
    mass, total = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M, BLOCK_DIM), tl.float32)
    if sinks is not None:  # a sink counts once, in the first split
        has_sink = live & (split == 0)
        peak = tl.where(has_sink, tl.load(sinks + heads, live, 0.0) * _LOG2_E, peak)
        mass = has_sink.to(tl.float32)
    for masked in tl.static_range(2):
        for block in range(middle if masked else start, stop if masked else middle, BLOCK_N):
            tokens = block + tl.arange(0, BLOCK_N)
            stored = tokens < stop if masked else tl.full((BLOCK_N,), 1, tl.int1)
            page = tl.load(table + tokens // _PAGE, stored, 0).to(tl.int64)
            entries = (own + page * page_stride + tokens % _PAGE * (DIM + ROTARY))[:, None]
            filled = stored[:, None] & (columns < DIM)
            keys = tl.load(entries + columns, filled, 0.0).to(asked.dtype)
            scores = tl.dot(asked, tl.trans(keys), input_precision="ieee")
            if ROTARY > 0:
                more = tl.load(entries + DIM + rest, stored[:, None] & (rest < ROTARY), 0.0)
                scores = tl.dot(
                    turned, tl.trans(more.to(asked.dtype)), scores, input_precision="ieee"
                )
                values = keys
            else:
                values = tl.load(entries + KV_HEADS * _PAGE * DIM + columns, filled, 0.0)
                values = values.to(asked.dtype)
            scores *= scale
            if masked:
                seen = tokens[None, :] <= reach[:, None]
                if window is not None:
                    seen &= tokens[None, :] > reach[:, None] - window
                scores = tl.where(seen, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            kept, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
            peak, mass = higher, mass * kept + tl.sum(weights, 1)
            total *= kept[:, None]
            total = tl.dot(weights.to(asked.dtype), values, total, input_precision="ieee")

    # A query that saw nothing has a result of zeros, and a peak that gives it no weight.
    mass = tl.where(mass == 0, 1.0, mass)
    slots = slots * tl.num_programs(2) + split
    tl.store(results + slots[:, None] * DIM + columns, total / mass[:, None], real)
    if log_sums is not None:
        tl.store(log_sums + slots, peak + tl.log2(mass), live)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out: tl.tensor,
    results: tl.tensor,
    log_sums: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    head, parts, columns = tl.program_id(0), tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    slots = head * splits + parts
    weights = tl.load(log_sums + slots, parts < splits, -float("inf"))
    weights = tl.exp2(weights - tl.max(weights))
    real = (parts < splits)[:, None] & (columns < DIM)[None, :]
    values = tl.load(results + slots[:, None] * DIM + columns[None, :], real, 0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * DIM + columns, merged, columns < DIM)
