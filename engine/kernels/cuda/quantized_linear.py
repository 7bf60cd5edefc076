"""Projections by quantized weights. One kernel takes any number of rows, and makes no copy of them.

Dequantizing takes all of a GPU's cores to keep up with its memory. So where there are too few
tiles, each is split along the columns (split-K), and a second kernel adds the parts in order.
"""

import torch
import triton
import triton.language as tl

from ..interface import Matrix
from .linear import finish
from .packed import Packed
from .quantized import activated, in_order, sums, tiling
from .tiles import FEW_ROWS, blocks_for, has_rows, has_up_rows, own_tile

_SHORT_TILES = 4  # for each multiprocessor, of FEW_ROWS rows; it gets one of the taller ones
_LEAST_BLOCKS = 4  # of a split, so that its loads overlap its products


def linear(
    out: torch.Tensor,
    x: torch.Tensor,
    matrix: Matrix,
    multiprocessors: int,
    *,
    heads: int = 1,
    scale: float = 1.0,
    accumulate: bool = False,
) -> None:
    """With several `heads`, it is `linear_by_head`. `x` has the type of the activations."""
    if not has_rows(out, x):
        return
    rows, packed, scale = len(x), Packed.of(matrix), float(scale)
    if matrix.order is not None:
        experts = torch.arange(rows * heads, dtype=torch.int32, device=x.device) % heads
        x = in_order(x.view(rows * heads, -1), matrix, experts)
    # Rows that are not aligned are stored value by value, with more addresses than a tall tile has
    # registers for.
    height = FEW_ROWS if rows <= FEW_ROWS else 64 if rows <= 64 or matrix.outputs % 16 else 128
    sizes = tiling(height, matrix, x.itemsize)
    tiles = blocks_for(rows, height) * blocks_for(matrix.outputs, sizes["BLOCK_N"])
    room = multiprocessors * (_SHORT_TILES if height == FEW_ROWS else 1) // tiles
    blocks = blocks_for(sizes["INPUTS"], sizes["BLOCK_K"])
    splits = max(min(room, blocks // _LEAST_BLOCKS), 1) if heads == 1 else 1
    parts = x.new_empty(splits * (splits > 1), rows, matrix.data.shape[1], dtype=torch.float32)
    grid = (tiles, splits, heads)
    _quantized_linear[grid](out, parts, x, packed, matrix.bias, rows, scale, accumulate, **sizes)
    if splits > 1:
        finish(out, parts, matrix, scale, accumulate)


@triton.jit(do_not_specialize=["count"])
def _quantized_linear(
    out: tl.tensor,
    parts: tl.tensor,
    x: tl.tensor,
    matrix: Packed,
    bias: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    ACCUMULATE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tile, outputs = own_tile(OUTPUTS, BLOCK_N)
    split, splits, head = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    live = rows < count
    rows = rows * tl.num_programs(2) + head
    blocks: tl.constexpr = (INPUTS + BLOCK_K - 1) // BLOCK_K
    first, end = split * blocks // splits, (split + 1) * blocks // splits
    total, up = sums(x, rows, live, matrix, head, outputs, first, end, OUTPUTS, GATE, BLOCK_K)
    wanted = (outputs < OUTPUTS)[:, None] & live[None, :]
    if splits > 1:
        part = (parts + (split * count + rows) * matrix.HEIGHT)[None, :] + outputs[:, None]
        tl.store(part, total, wanted)
        if has_up_rows(GATE):
            tl.store(part + OUTPUTS, up, wanted)
    else:
        result = scale * activated(total, up, bias, head, outputs, OUTPUTS, GATE)
        target = (out + rows * OUTPUTS)[None, :] + outputs[:, None]
        if ACCUMULATE:
            result += tl.load(target, wanted).to(tl.float32)
        tl.store(target, result, wanted)
