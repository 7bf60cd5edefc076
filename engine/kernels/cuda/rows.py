"""Kernels that take one row at a time."""

import torch
import triton
import triton.language as tl

from .blocks import covering, warps_for


def embed(out: torch.Tensor, ids: torch.Tensor, table: torch.Tensor, scale: float) -> None:
    rows, width = out.shape
    block = covering(width)
    _embed[(rows,)](out, ids, table, float(scale), width, block, num_warps=warps_for(block))


def norm(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    rows, width = out.shape
    block = covering(width)
    _norm[(rows,)](out, x, weight, float(eps), width, block, num_warps=warps_for(block))


@triton.jit(do_not_specialize_on_alignment=["ids"])
def _embed(
    out: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    token = tl.load(ids + row).to(tl.int64)
    values = tl.load(table + token * WIDTH + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, values.to(tl.float32) * scale, columns < WIDTH)


@triton.jit
def _norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    weights = tl.load(weight + columns, columns < WIDTH, 0.0)
    factor = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + row * WIDTH + columns, values * factor * weights, columns < WIDTH)
