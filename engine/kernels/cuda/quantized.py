"""A matmul's tile for quantized weights, which are dequantized on their way to the tensor cores.

The weights are the left operand, which Hopper can take from registers. So a tile is transposed:
[outputs, rows].
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from ..interface import Matrix
from .packed import Packed, dequantize, row_factors
from .tiles import (
    ALL_REGISTERS,
    FEW_ROWS,
    LEAST_SIDE,
    activate,
    blocks_for,
    covering,
    gate_of,
    has_up_rows,
    inside,
    relu2,
)

_LEAST_DEPTH = 32  # the columns in four words of 4-bit codes
_BLOCK = 1024


def tiling(height: int, matrix: Matrix, itemsize: int) -> dict[str, Any]:
    """Returns the launch constants for tiles of `height` rows. They fit 99 KiB of shared memory."""
    assert matrix.format is not None
    return _tiling(height, matrix.outputs, matrix.format.columns, gate_of(matrix), itemsize)


@cache
def _tiling(height: int, outputs: int, columns: int, gate: str, itemsize: int) -> dict[str, Any]:
    # Each warp dequantizes the weights of 16 outputs, so that no two do the same work.
    if height <= FEW_ROWS:
        width, depth, stages = 64, 128, 4
    elif height > 64 and has_up_rows(gate):  # two tiles of sums leave few registers for weights
        width, depth, stages = 128, 32, 4
    else:
        width, depth, stages = height, 64, 3
    width = max(min(width, covering(outputs)), LEAST_SIDE)
    return {
        "OUTPUTS": outputs,
        "INPUTS": columns,
        "GATE": gate,
        "BLOCK_M": height,
        "BLOCK_N": width,
        "BLOCK_K": max(min(depth * 2 // itemsize, covering(columns)), _LEAST_DEPTH),
        "num_warps": max(width // 16, 4),
        "num_stages": stages,
        "maxnreg": ALL_REGISTERS,
    }


def in_order(x: torch.Tensor, matrix: Matrix, experts: torch.Tensor) -> torch.Tensor:
    """Returns a row for each of `experts`: a row of `x`, as that expert's columns take it.

    Each row of `x` serves the same number of adjacent ones. An expert of -1 is skipped. Gathering
    once lets the matmul read whole lines.
    """
    assert matrix.order is not None
    count, columns = experts.numel(), matrix.order.shape[1]
    out, sizes = x.new_empty(count, columns), (matrix.inputs, columns, _BLOCK)
    grid = (count, blocks_for(columns, _BLOCK))
    _in_order[grid](out, x, matrix.order, experts, count // len(x), *sizes)
    return out


@triton.jit
def _in_order(
    out: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    COPIES: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(experts + row)
    if expert >= 0:
        inputs = tl.load(order + expert * COLUMNS + columns, columns < COLUMNS, -1)
        values = tl.load(x + row // COPIES * INPUTS + inputs, inputs >= 0, 0.0)
        tl.store(out + row * COLUMNS + columns, values, columns < COLUMNS)


@triton.jit
def sums(
    x: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    matrix: Packed,
    expert: tl.tensor,
    outputs: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns fp32 [outputs, rows] products over the blocks of columns from `first` to `end`.

    The second is of the up rows, if there are any. It reads only the `live` rows.
    """
    TYPE: tl.constexpr = x.dtype.element_ty
    steps, wanted = tl.arange(0, BLOCK_K), inside(outputs, OUTPUTS)
    source = x + rows.to(tl.int64)[None, :] * matrix.COLUMNS + steps[:, None]
    total = tl.zeros((outputs.shape[0], rows.shape[0]), tl.float32)
    up = tl.zeros((outputs.shape[0], rows.shape[0]), tl.float32)
    for block in range(first, end):
        start = block * BLOCK_K
        deep = inside(start + steps, matrix.COLUMNS)
        values = tl.load(source + start, deep[:, None] & live[None, :], 0.0)
        weights = dequantize(matrix, expert, outputs, wanted, start, BLOCK_K, TYPE)
        total = tl.dot(weights, values, total, input_precision="ieee")
        if has_up_rows(GATE):
            ups = dequantize(matrix, expert, OUTPUTS + outputs, wanted, start, BLOCK_K, TYPE)
            up = tl.dot(ups, values, up, input_precision="ieee")
    total *= row_factors(matrix, expert, outputs, wanted, TYPE)[:, None]
    if has_up_rows(GATE):
        up *= row_factors(matrix, expert, OUTPUTS + outputs, wanted, TYPE)[:, None]
    return total, up


@triton.jit
def activated(
    total: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    outputs: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
) -> tl.tensor:
    """Returns the projection, from its `sums` over all columns."""
    if bias is not None:
        own = bias + expert * (2 * OUTPUTS if has_up_rows(GATE) else OUTPUTS) + outputs
        total += tl.load(own, outputs < OUTPUTS, 0.0)[:, None]
        if has_up_rows(GATE):
            up += tl.load(own + OUTPUTS, outputs < OUTPUTS, 0.0)[:, None]
    if has_up_rows(GATE):
        total = activate(total, up, GATE)
    elif GATE == "relu2":
        total = relu2(total)
    return total
