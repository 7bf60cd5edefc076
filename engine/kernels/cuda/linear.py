"""Projections: one fused kernel for a few rows, and cuBLAS for many."""

import torch
import triton
import triton.language as tl

from ..interface import Matrix
from .tiles import (
    FEW_ROWS,
    activate,
    blocks_for,
    gate_of,
    has_rows,
    has_up_rows,
    multiply,
    own_tile,
    relu2,
    tiling,
)

_FINISH_BLOCK = 1024


def linear(
    out: torch.Tensor,
    x: torch.Tensor,
    matrix: Matrix,
    *,
    scale: float = 1.0,
    accumulate: bool = False,
) -> None:
    if not has_rows(out, x):
        return
    rows, weights, outputs = len(x), matrix.data[0], matrix.outputs
    scale = float(scale)
    # cuBLAS would round its result to the weights' type, which is too coarse for logits.
    if rows <= FEW_ROWS or (out.dtype != weights.dtype and not accumulate):
        height = FEW_ROWS if rows <= FEW_ROWS else 64
        sizes = tiling(height, outputs, matrix.inputs, gate_of(matrix), weights.itemsize)
        tiles = blocks_for(rows, height) * blocks_for(outputs, sizes["BLOCK_N"])
        _linear[(tiles,)](out, x, weights, matrix.bias, rows, scale, accumulate, **sizes)
    elif gate_of(matrix) or matrix.bias is not None or scale != 1 or accumulate:
        finish(out, torch.mm(x, weights.T)[None], matrix, scale, accumulate)
    else:
        torch.mm(x, weights.T, out=out)


def linear_by_head(out: torch.Tensor, x: torch.Tensor, matrix: Matrix) -> None:
    if not has_rows(out, x):
        return
    heads = len(matrix.data)
    torch.bmm(
        x.view(len(x), heads, matrix.inputs).transpose(0, 1),
        matrix.data.transpose(1, 2),
        out=out.view(len(x), heads, matrix.outputs).transpose(0, 1),
    )


def finish(
    out: torch.Tensor, parts: torch.Tensor, matrix: Matrix, scale: float, accumulate: bool
) -> None:
    """The epilogue of a product that is the sum of `parts`: bias, gate, scale and residual."""
    grid = (len(out), blocks_for(matrix.outputs, _FINISH_BLOCK))
    constants = (accumulate, matrix.outputs, gate_of(matrix), _FINISH_BLOCK)
    _finish[grid](out, parts, len(parts), matrix.bias, scale, *constants)


@triton.jit(do_not_specialize=["count"])
def _linear(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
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
    tile, columns = own_tile(OUTPUTS, BLOCK_N)
    rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    live = rows < count
    result = scale * multiply(x, rows, live, weights, bias, columns, OUTPUTS, INPUTS, GATE, BLOCK_K)
    target = out + rows.to(tl.int64)[:, None] * OUTPUTS + columns[None, :]
    wanted = live[:, None] & (columns < OUTPUTS)[None, :]
    if ACCUMULATE:
        result += tl.load(target, wanted).to(tl.float32)
    tl.store(target, result, wanted)


@triton.jit(do_not_specialize=["count"])
def _finish(
    out: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    ACCUMULATE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wanted = columns < OUTPUTS
    width: tl.constexpr = 2 * OUTPUTS if has_up_rows(GATE) else OUTPUTS
    result = _biased(parts, count, bias, columns, wanted, width)
    if has_up_rows(GATE):
        ups = _biased(parts, count, bias, OUTPUTS + columns, wanted, width)
        result = activate(result, ups, GATE)
    elif GATE == "relu2":
        result = relu2(result)
    result *= scale
    target = out + row * OUTPUTS + columns
    if ACCUMULATE:
        result += tl.load(target, wanted).to(tl.float32)
    tl.store(target, result, wanted)


@triton.jit
def _biased(
    parts: tl.tensor,
    count: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    wanted: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns the sum of this program's row over `count` parts, and the bias."""
    values = tl.zeros(columns.shape, tl.float32)
    for part in range(count):
        row = (part * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
        values += tl.load(parts + row * WIDTH + columns, wanted, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, wanted, 0.0)
    return values
