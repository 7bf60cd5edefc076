"""The sizes of the blocks that kernels work in, which must be powers of two."""

import triton
import triton.language as tl

# The shortest side of a product on the tensor cores.
LEAST_SIDE = 16
# Given no limit, the assembler may spill to fit more programs than shared memory has room for.
ALL_REGISTERS = 255


def covering(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def within(size: int, least: int, most: int) -> int:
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
