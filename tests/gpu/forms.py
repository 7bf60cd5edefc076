"""Forms of `QuantizedWeight`: those of published checkpoints, and awkward ones."""

from typing import NamedTuple

import torch

from tests.gpu.configs import FP8
from warmturn.engine.kernels.reference import ReferenceKernels
from warmturn.engine.quantization.weight import NO_INPUT, QuantFormat, QuantizedWeight, dequantized

_SPREADS = {"int8": 74, "int4": 4.6, "fp8": 100, "fp4": 2.9}  # of the values of random codes


class DequantizingKernels(ReferenceKernels):
    """The reference as it is on a GPU: on CPU tensors it would round activations to integers."""

    def pack(self, weights, count, **options):
        return super().pack(
            (dequantized(each, torch.float32) for each in weights), count, **options
        )


class Form(NamedTuple):
    code: str
    group: int | None  # None is a whole row
    scales: torch.dtype
    zeros: bool = False
    row_scales: bool = False
    padding: int | None = None  # with an order: its columns of NO_INPUT

    def __call__(self, weights):
        """Returns random codes, about as large as `weights`. Equal weights give equal results."""
        (outputs, inputs), device = weights.shape, weights.device
        generator = None
        if device.type != "meta":
            seed = int(weights.flatten()[:8].double().abs().sum() * 2**40)
            generator = torch.Generator(device).manual_seed(seed)
        options = {"generator": generator, "device": device}
        columns = inputs + (self.padding or 0)
        form = QuantFormat(self.code, self.group or -(-columns // 16) * 16, columns)
        codes, zeros = (
            torch.randint(1 << form.bits, (outputs, size), dtype=torch.uint8, **options)
            for size in (columns, form.groups)
        )
        if self.code == "fp8":
            codes = codes.masked_fill(codes & 0x7F == 0x7F, 0)  # not NaN
        size = inputs**-0.5 / _SPREADS[self.code]
        scales = 0.5 + torch.rand(zeros.shape, **options)
        scales *= 1 - 2 * (torch.rand(zeros.shape, **options) < 0.3)
        row_scales = order = None
        if self.row_scales:
            row_scales = size / 200 * (0.5 + torch.rand(outputs, **options))
        scales = (scales * (200 if self.row_scales else size)).to(self.scales)
        if self.padding is not None:
            order = (torch.randperm(columns, **options) - self.padding).clamp(min=NO_INPUT).int()
        zeros = zeros if self.zeros else None
        return QuantizedWeight(self.code, codes, form.group, scales, zeros, row_scales, order)


PUBLISHED_FORMS = {
    "int8": Form("int8", 64, torch.bfloat16),
    "int4": Form("int4", 32, torch.bfloat16),
    "fp8": Form("fp8", 128, torch.bfloat16),
    "fp8 by block": Form("fp8", 128, torch.float32),
    "fp8 by channel": Form("fp8", None, torch.float32),
    "awq": Form("int4", 128, torch.float16, zeros=True),
    "gptq in order": Form("int4", 128, torch.float16, zeros=True, padding=0),
    "mxfp4": Form("fp4", 32, torch.bfloat16),
    "nvfp4": Form("fp4", 16, FP8, row_scales=True),
}
FORMS = PUBLISHED_FORMS | {
    "padded order": Form("int4", 48, torch.float32, row_scales=True, padding=23),
    "int8 with all": Form("int8", 16, FP8, zeros=True, row_scales=True, padding=16),
    "fp8 with e4m3 scales": Form("fp8", 320, FP8, row_scales=True),
}
