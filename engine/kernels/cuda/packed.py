"""How quantized weights lie in a GPU's memory, and how a kernel dequantizes a tile of them.

Codes are in 32-bit words, ordered so that a thread of the tensor cores needs only whole words. Of
four adjacent words, the t-th has columns 8j + 2t and 8j + 2t + 1 at place j of its low and its high
half. Scales and zeros are [groups, outputs], so that those of a tile are adjacent.

A GPU converts integers to floats more slowly than it reads them, so nothing converts a code. Shifts
and masks put the bits of two codes into two 16-bit floats: an integer's at the low end, where it is
a subnormal number, and a float's into the wider fields. Either is then exact, but too small by a
power of two, which is made up for in the fp32 sums.
"""

from functools import reduce
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import functional

from ...quantization.weight import NO_INPUT, QuantizedWeight
from ..interface import Matrix

_E4M3 = torch.float8_e4m3fn
# In fp16, a row's largest scale is just below 2 to this power. Every code is read as less than 2.
_SCALE_EXPONENT = 15
_ALIGNMENT = 16  # in outputs, of each group's scales and zeros


class Packed(NamedTuple):
    """A quantized `Matrix` as one argument of a kernel."""

    words: tl.tensor  # [experts, HEIGHT, WORDS] int32
    scales: tl.tensor  # [experts, GROUPS, PITCH]; e4m3 as int8, since Ampere has no such type
    zeros: tl.tensor  # as `scales`, or None
    row_scales: tl.tensor  # [experts, HEIGHT], or None
    CODE: tl.constexpr
    BITS: tl.constexpr
    MIDDLE: tl.constexpr  # the zero where there are no `zeros`
    GROUP: tl.constexpr
    COLUMNS: tl.constexpr
    HEIGHT: tl.constexpr  # with the up rows of a gated matrix
    WORDS: tl.constexpr
    GROUPS: tl.constexpr
    PITCH: tl.constexpr

    @classmethod
    def of(cls, matrix: Matrix) -> "Packed":
        form, words, scales = matrix.format, matrix.data, matrix.scales
        assert form is not None
        assert scales is not None
        sizes = (form.group, form.columns, *words.shape[1:], *scales.shape[1:])
        constants = map(tl.constexpr, (form.code, form.bits, form.default_zero, *sizes))
        return cls(words, scales, matrix.zeros, matrix.row_scales, *constants)


def lay_out(weight: QuantizedWeight, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Returns one expert's tensors, for activations of `dtype`. It works where the weight is."""
    codes, scales = weight.codes, weight.scales
    factors = [] if weight.row_scales is None else [weight.row_scales]
    if weight.order is not None:
        codes = codes * (weight.order != NO_INPUT)
    if weight.code == "fp8":
        factors.append(_nan_by_row(codes))
    if scales.dtype == _E4M3:
        factors.append(_nan_by_row(scales.view(torch.uint8)))
    elif dtype == torch.float16:
        scales, powers = _normalized(scales)
        factors.append(powers)
    parts = {
        "data": _words(codes, weight.format.bits),
        "scales": _by_group(scales.view(torch.int8) if scales.dtype == _E4M3 else scales),
        "zeros": None if weight.zeros is None else _by_group(weight.zeros),
        "row_scales": reduce(torch.mul, factors) if factors else None,
        "order": weight.order,
    }
    return {name: part for name, part in parts.items() if part is not None}


def _nan_by_row(e4m3: torch.Tensor) -> torch.Tensor:
    """Returns NaN for a row that has one, which `dequantize` would read as 480, and otherwise 1."""
    return torch.where((e4m3 | 0x80).amax(1) == 0xFF, torch.nan, 1.0)


def _normalized(scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Moves a power of two out of each row's scales, so that its weights fit the range of fp16."""
    exponents = scales.float().abs().amax(1).frexp().exponent - _SCALE_EXPONENT
    factors = ((exponents.clamp(min=-126) + 127) << 23).view(torch.float32)
    return (scales.float() / factors[:, None]).to(scales.dtype), factors


def _words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    places = 16 // bits
    codes = functional.pad(codes, (0, -codes.shape[1] % (8 * places)))
    codes = codes.unflatten(1, (-1, places, 4, 2))
    if bits == 4:
        codes = codes[:, :, 0::2] | codes[:, :, 1::2] << 4
    return codes.permute(0, 1, 3, 4, 2).flatten(1).view(torch.int32)


def _by_group(values: torch.Tensor) -> torch.Tensor:
    return functional.pad(values.T, (0, -len(values) % _ALIGNMENT))


@triton.jit
def dequantize(
    matrix: Packed,
    expert: tl.tensor,
    outputs: tl.tensor,
    wanted: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """Returns [outputs, DEPTH] weights from column `start`, still without their `row_factors`.

    `start` is a multiple of DEPTH. Columns beyond the last hold finite values that mean nothing.
    """
    count: tl.constexpr = outputs.shape[0]
    width: tl.constexpr = DEPTH * matrix.BITS // 32
    places = start // DEPTH * width + tl.arange(0, width)
    rows = matrix.words + (expert * matrix.HEIGHT + outputs.to(tl.int64)) * matrix.WORDS
    real = wanted[:, None] & _below(places, matrix.WORDS, width)[None, :]
    words = tl.load(rows[:, None] + places[None, :], real, 0)

    # A span is a run of columns that is sure to be within one group.
    span: tl.constexpr = _span(matrix.GROUP, matrix.GROUPS, DEPTH)
    firsts = start + span * tl.arange(0, DEPTH // span)
    groups = expert * matrix.GROUPS + firsts // matrix.GROUP
    offsets = groups[None, :] * matrix.PITCH + outputs[:, None]
    real = wanted[:, None] & _below(firsts, matrix.COLUMNS, DEPTH)[None, :]
    half: tl.constexpr = _half(TYPE, matrix.BITS, matrix.scales.dtype.element_ty)
    boost: tl.constexpr = _boost(half, matrix.CODE, matrix.scales.dtype.element_ty)
    scales = tl.load(matrix.scales + offsets, real, 0)
    if scales.dtype == tl.int8:  # e4m3, whose sign is extended and then kept in the top bit only
        bits = ((scales.to(tl.int32) << 7) & 0xBF80).to(tl.uint16)
        scales = bits.to(tl.float16, bitcast=True).to(tl.float32) * 2.0 ** (8 + boost)
    else:
        scales = scales.to(tl.float32) * 2.0**boost

    # Triton unpacks in the tensor cores' own registers only if all that enters is a load or a plain
    # constant. Otherwise the weights take a second trip through shared memory.
    pairs = _pairs(words.to(tl.uint32, bitcast=True), matrix.BITS)
    if matrix.CODE == "int8" or matrix.CODE == "int4":
        values = _halves(pairs & _mask(matrix.BITS, 0), half)
        values = values.reshape(count, DEPTH // span, span) * 2.0**half.exponent_bias
        step: tl.constexpr = 2.0 ** -_shortfall(half, matrix.CODE)
        if matrix.zeros is None:
            values -= step * matrix.MIDDLE
        else:
            zeros = tl.load(matrix.zeros + offsets, real, 0).to(tl.float32)
            values -= (zeros * step).to(half)[:, :, None]
    else:
        shift: tl.constexpr = half.fp_mantissa_width - (3 if matrix.CODE == "fp8" else 1)
        signs = (pairs << (16 - matrix.BITS)) & _mask(1, 15)
        magnitudes = (pairs << shift) & _mask(matrix.BITS - 1, shift)
        values = _halves(signs | magnitudes, half).reshape(count, DEPTH // span, span)
    product: tl.constexpr = TYPE if half == TYPE else tl.float32
    # The zero makes it a multiply-add. Around a plain product, ptxas swaps each pair and back.
    values = values.to(product) * scales.to(product)[:, :, None] + 0.0
    return values.to(TYPE).reshape(count, DEPTH)


@triton.jit
def row_factors(
    matrix: Packed, expert: tl.tensor, outputs: tl.tensor, wanted: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    """Returns the fp32 factor that each output's weights lack after `dequantize`."""
    stored: tl.constexpr = matrix.scales.dtype.element_ty
    half: tl.constexpr = _half(TYPE, matrix.BITS, stored)
    lacking: tl.constexpr = _shortfall(half, matrix.CODE) - _boost(half, matrix.CODE, stored)
    factors = tl.full(outputs.shape, 2.0**lacking, tl.float32)
    if matrix.row_scales is not None:
        factors *= tl.load(matrix.row_scales + expert * matrix.HEIGHT + outputs, wanted, 0.0)
    return factors


@triton.constexpr_function
def _half(target: tl.dtype, bits: int, scales: tl.dtype) -> tl.dtype:
    """The 16-bit type that codes are read as. Unless it is `target`, they are scaled in fp32.

    8-bit codes have the time for that, and are too fine for a scale that was rounded to bf16.
    """
    return target if target.is_bf16() and (bits == 4 or scales.is_bf16()) else tl.float16


@triton.constexpr_function
def _shortfall(half: tl.dtype, code: str) -> int:
    """A code that is read as a `half` is too small by 2 to this power."""
    if code in ("int8", "int4"):
        return int(half.fp_mantissa_width) - 1
    return int(half.exponent_bias) - (7 if code == "fp8" else 1)


@triton.constexpr_function
def _boost(half: tl.dtype, code: str, scales: tl.dtype) -> int:
    """Scales are multiplied by 2 to this power, to keep weights from underflowing in `half`.

    In bf16, that limits the scales of float codes to 2 ** 27. In fp16, `_normalized` has already
    raised all but e4m3 scales, whose largest is 448.
    """
    if half.is_bf16():
        return 100 if code in ("fp8", "fp4") else 0
    return _SCALE_EXPONENT - 9 if scales.is_int8() else 0


@triton.constexpr_function
def _mask(bits: int, shift: int) -> int:
    """Of a field in both halves of a word."""
    return (((1 << bits) - 1) << shift) * 0x10001


@triton.constexpr_function
def _span(group: int, groups: int, depth: int) -> int:
    return min(depth if groups == 1 else group & -group, depth)


@triton.jit
def _below(index: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """`index < SIZE`, in a form that the compiler drops if whole steps fit exactly."""
    return tl.full(index.shape, 1, tl.int1) if SIZE % STEP == 0 else index < SIZE


@triton.jit
def _pairs(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Returns a word for every two columns, in order, with their codes lowest in its halves."""
    if BITS == 4:
        places = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
    else:
        places = tl.join(words, words >> 8)
    places = places.reshape(words.shape[0], words.shape[1] // 4, 4, 16 // BITS)
    return places.permute(0, 1, 3, 2).reshape(words.shape[0], words.shape[1] * 16 // BITS)


@triton.jit
def _halves(pairs: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(TYPE, bitcast=True)
