"""What the Triton kernels share: block sizes, which are powers of two, and a matmul's tile."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from ...spec import SWIGLU_ALPHA, SWIGLU_LIMIT
from ..interface import Matrix

# The shortest side of a product on the tensor cores.
LEAST_SIDE = 16
# For `maxnreg`. Without it, the assembler may spill registers to fit more programs than shared
# memory has room for anyway.
ALL_REGISTERS = 255
FEW_ROWS = LEAST_SIDE  # up to this many, a matmul is bound by reading its weights
# This many tiles of rows take each tile of weights in turn, while it is in the L2 cache.
_BAND = tl.constexpr(8)
_ALPHA, _LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


def has_rows(*buffers: torch.Tensor) -> bool:
    """Returns whether there is anything to launch. Refuses strides that a kernel would misread."""
    count = buffers[0].shape[0]
    if not all(buffer.is_contiguous() and buffer.shape[0] == count for buffer in buffers):
        raise ValueError("a kernel's buffers must be contiguous, and have the same number of rows")
    return count > 0


def covering(size: int) -> int:
    """Returns the least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def within(size: int, least: int, most: int) -> int:
    """Returns `size` rounded down to a power of two, and clamped."""
    return max(least, min(most, covering(size + 1) // 2))


def blocks_for(size: int, block: int) -> int:
    return -(-size // block)


def warps_for(values: int) -> int:
    return within(values // 256, 1, 16)


@triton.jit
def inside(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`index < SIZE`, in a form that the compiler drops if the blocks fit exactly."""
    exact: tl.constexpr = SIZE // index.shape[0] * index.shape[0] == SIZE
    return tl.full(index.shape, 1, tl.int1) if exact else index < SIZE


def gate_of(matrix: Matrix) -> str:
    """The `GATE` of a kernel: the matrix's activation, or nothing."""
    return matrix.gate or ""


@triton.constexpr_function
def has_up_rows(gate: str) -> bool:
    return gate not in ("", "relu2")


@cache
def tiling(height: int, outputs: int, inputs: int, gate: str, itemsize: int) -> dict[str, Any]:
    """Returns the launch constants for tiles of `height` rows. They fit 99 KiB of shared memory."""
    gated = has_up_rows(gate)
    if height <= FEW_ROWS:
        # Reading the weights is all that counts: narrow tiles give every multiprocessor some,
        # and deep ones keep enough bytes in flight.
        width, depth, warps, stages = (32, 256, 4, 4) if outputs >= 4096 else (16, 256, 2, 4)
        depth //= 1 + gated
    else:
        width, depth, warps, stages = 64 if gated else 128, 64, 8 if height > 64 else 4, 3
    return {
        "OUTPUTS": outputs,
        "INPUTS": inputs,
        "GATE": gate,
        "BLOCK_M": height,
        "BLOCK_N": max(min(width, covering(outputs)), LEAST_SIDE),
        "BLOCK_K": max(min(depth * 2 // itemsize, covering(inputs)), LEAST_SIDE),
        "num_warps": warps,
        "num_stages": stages,
        # Tall tiles should stay small enough for two to share a multiprocessor.
        **({"maxnreg": ALL_REGISTERS} if height <= FEW_ROWS else {}),
    }


@triton.jit
def own_tile(OUTPUTS: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the index of this program's tile of rows, and its columns. The grid is flat."""
    across: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    first = tl.program_id(0) // (_BAND * across) * _BAND
    rest = tl.program_id(0) % (_BAND * across)
    height = tl.minimum(tl.num_programs(0) // across - first, _BAND)
    return first + rest % height, rest // height * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def multiply(
    x: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Returns [rows, columns] of the projection of `x`, in fp32. It reads only the `live` rows."""
    steps = tl.arange(0, BLOCK_K)
    wanted = inside(columns, OUTPUTS)
    left = x + rows.to(tl.int64)[:, None] * INPUTS + steps[None, :]
    right = weights + columns.to(tl.int64)[None, :] * INPUTS + steps[:, None]
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    up = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        deep = inside(start + steps, INPUTS)
        in_bounds = deep[:, None] & wanted[None, :]
        values = tl.load(left, live[:, None] & deep[None, :], 0.0)
        total = tl.dot(values, tl.load(right, in_bounds, 0.0), total, input_precision="ieee")
        if has_up_rows(GATE):
            ups = tl.load(right + OUTPUTS * INPUTS, in_bounds, 0.0)
            up = tl.dot(values, ups, up, input_precision="ieee")
        left += BLOCK_K
        right += BLOCK_K
    if bias is not None:
        total += tl.load(bias + columns, wanted, 0.0)[None, :]
        if has_up_rows(GATE):
            up += tl.load(bias + OUTPUTS + columns, wanted, 0.0)[None, :]
    if has_up_rows(GATE):
        total = activate(total, up, GATE)
    elif GATE == "relu2":
        total = relu2(total)
    return total


@triton.jit
def relu2(values: tl.tensor) -> tl.tensor:
    return tl.where(values < 0, 0.0, values * values)


@triton.jit
def activate(gates: tl.tensor, ups: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    if GATE == "silu":
        steep = gates
    elif GATE == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        steep = gates * (1.5957691216 + 0.0713548163 * gates * gates)
    else:
        gates = tl.where(gates > _LIMIT, _LIMIT, gates)
        ups = tl.where(ups > _LIMIT, _LIMIT, tl.where(ups < -_LIMIT, -_LIMIT, ups)) + 1
        steep = _ALPHA * gates
    return gates * tl.sigmoid(steep) * ups
