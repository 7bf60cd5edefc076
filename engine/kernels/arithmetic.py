"""`--compute-dtype`: what a CPU's products round their rows of activations to. Sums are fp32.

    weights       float32   bfloat16   auto, with the instructions
    fp32, fp16    fp32      fp32       fp32
    bf16, fp8     fp32      bf16       bf16
    int8          fp32      int16      int16
    int4, fp4     fp32      int16      int8, or int16 without VNNI

With `--quantization int8`, `float32` too rounds rows to int16. An int16 row has one scale, and an
int8 row one for each span of up to 64 columns within a group. int8 rows would double the error of
8-bit weights, and add a hundredth to that of 4-bit ones.
"""

import math
from dataclasses import dataclass

import torch
from torch.nn import functional

from ..quantization.weight import QuantFormat

_LONGEST_SPAN = 64  # kRound in native/panels.h


@dataclass(frozen=True)
class Arithmetic:
    """By default, that of `float32`."""

    bfloat16: bool = False  # which attention over an fp16 cache uses too
    integers: torch.dtype = torch.float32  # the rows of int4 and fp4 weights

    @property
    def vnni(self) -> bool:
        return self.integers == torch.int8

    def row_type(self, weights: torch.dtype, form: QuantFormat | None) -> torch.dtype:
        """`weights` is the type of weights that have no quantized format."""
        if form and form.code != "fp8":
            return torch.int16 if self.vnni and form.bits == 8 else self.integers
        narrow = self.bfloat16 and (form or weights == torch.bfloat16)
        return torch.bfloat16 if narrow else torch.float32

    def rounded(
        self, x: torch.Tensor, weights: torch.dtype, form: QuantFormat | None
    ) -> torch.Tensor:
        """Returns fp32 rows, with a value for each column, as a product sees them."""
        kind = self.row_type(weights, form)
        if form is None or kind.is_floating_point:
            return x.to(kind).float()
        width = x.shape[-1]
        span = math.gcd(form.group, _LONGEST_SPAN) if kind == torch.int8 else width
        spans = torch.unflatten(functional.pad(x, (0, -width % span)), -1, (-1, span))
        unit = (spans.abs().amax(-1, keepdim=True) / torch.iinfo(kind).max).clamp(min=1e-30)
        return ((spans * (1 / unit)).round() * unit).flatten(-2)[..., :width]
