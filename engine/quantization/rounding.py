"""`--quantization`: rounds weights as they load, with no calibration data."""

import torch
from torch.nn import functional

from .weight import QuantizedWeight, Weight, dequantized, fuse
from .widths import GROUPS, Rounding, bits_per_weight

# The codes that a group's largest weight is tried at. Beyond 8 it is clipped, for finer steps.
_INT4_PEAKS = (8.0, 8.6, 7.4, 9.2)
_SLAB_VALUES = 1 << 16  # a slab and its temporaries stay in a core's cache
_GPU_SLAB_VALUES = 1 << 24


def rounded(weight: Weight, rounding: Rounding, device: torch.device) -> QuantizedWeight:
    """Rounds on `device`. A weight that is quantized, and has no more bits, stays as it is."""
    if isinstance(weight, QuantizedWeight) and weight.format.bits < bits_per_weight(rounding):
        return weight
    rows = max((_SLAB_VALUES if device.type == "cpu" else _GPU_SLAB_VALUES) // weight.shape[1], 1)
    slabs = (weight[start : start + rows] for start in range(0, len(weight), rows))
    whole = fuse([_round(dequantized(each, torch.float32).to(device), rounding) for each in slabs])
    assert isinstance(whole, QuantizedWeight)
    return whole


def _round(weights: torch.Tensor, rounding: Rounding) -> QuantizedWeight:
    """A weight that is not finite makes its group's scale so too, and so is not hidden."""
    inputs, group = weights.shape[1], GROUPS[rounding]
    groups = functional.pad(weights.float(), (0, -inputs % group)).unflatten(1, (-1, group))
    if rounding == "int4":
        codes, scales = _int4(groups)
    else:
        scales = (groups.abs().amax(2) / (127 if rounding == "int8" else 448)).bfloat16()
        ratios = (groups / scales.float()[..., None]).nan_to_num_(0, 0, 0)
        if rounding == "fp8":
            codes = ratios.clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        else:
            codes = ratios.round_().clamp_(-127, 127).add_(128).to(torch.uint8)
    return QuantizedWeight(rounding, codes.flatten(1)[:, :inputs], group, scales)


def _int4(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes and scales. Of a few steps for each group, the least squared error wins.

    Codes run from -8 to 7, so a scale's sign puts the group's largest weight on the longer side.
    The scale then keeps the group's length along its own direction. That of least squares would
    shrink every matrix a little, and the layers would compound it.
    """
    least, most = groups.amin(2), groups.amax(2)
    peaks = torch.where(most > -least, -most, -least)
    units = (groups / peaks[..., None]).nan_to_num_(0, 0, 0)
    best, best_gain = torch.zeros_like(peaks), torch.zeros_like(peaks)
    for peak in _INT4_PEAKS:
        codes = (units * peak).round_().clamp_(-8, 7)
        gain = (codes * units).sum(2).square_() / codes.square_().sum(2)
        best, best_gain = best.masked_fill_(gain > best_gain, peak), gain.fmax(best_gain)
    codes = (units * best[..., None]).round_().clamp_(-8, 7)
    steps = (units.square().sum(2) / (codes * units).sum(2)).nan_to_num_(0, 0, 0)
    return codes.add_(8).to(torch.uint8), (steps * peaks).bfloat16()
