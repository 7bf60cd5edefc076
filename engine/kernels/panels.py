"""The cpu backend's layout of weights, which native/panels.h reads.

A panel is two vectors of outputs wide. A gated one holds a vector of gate rows and the matching up
rows. It has a line for each run of inputs that one instruction multiplies: one for fp32 rows, two
for bf16 rows and four for integer rows. A line goes output by output, except that:
- with fp32 rows, bf16 weights of the two vectors take turns, to widen by one shift and one mask;
- with int16 rows, a run's second and third codes change places, for the same reason;
- 4-bit codes have the first vector in the low halves of their bytes, and the second in the high.

A core reads several runs of memory at once much faster than one. So the lines are dealt, a turn of
a few at a time, to four planes, and a product that goes from panel to panel reads that many runs.

Scales and zero points are [panel, group, output], and row scales [panel, output]. Padding is zero.
"""

import torch
from torch.nn import functional

from ..quantization.weight import QuantizedWeight, Weight

_PLANES = 4
_QUANTIZED_TURN = 16  # columns
_LINE_INPUTS = {torch.float32: 1, torch.bfloat16: 2, torch.int16: 4, torch.int8: 4}
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def lay_out(
    weight: Weight, gated: bool, lanes: int, row_type: torch.dtype
) -> dict[str, torch.Tensor]:
    """Returns the tensors of a `Matrix`, as views that a copy makes contiguous."""
    width = _LINE_INPUTS[row_type]
    if not isinstance(weight, QuantizedWeight):
        turn = max(lanes, 8) // _PLANES * width
        lines = _lines(_panels(weight, gated, lanes, _PLANES * turn), turn, width)
        interleaved = weight.dtype == torch.bfloat16 and width == 1
        return {"data": lines.transpose(-1, -2) if interleaved else lines}

    codes = _panels(weight.codes, gated, lanes, _PLANES * _QUANTIZED_TURN)
    if weight.format.bits == 4:
        codes = codes[:, :1] | codes[:, 1:] << 4
    if row_type == torch.int16:
        codes = codes.unflatten(3, (-1, 2, 2)).transpose(-1, -2).flatten(3)
    parts = {"data": _lines(codes, _QUANTIZED_TURN, width)}
    groups = -(-codes.shape[3] // weight.group)
    for name, by_group in (("scales", weight.scales), ("zeros", weight.zeros)):
        if by_group is not None:
            parts[name] = _panels(by_group, gated, lanes, groups).permute(0, 3, 1, 2)
    row_scales = weight.row_scales
    if weight.code == "fp4":  # the kernels double its values, to make integers of them
        row_scales = 0.5 * (torch.ones(len(weight)) if row_scales is None else row_scales)
    if row_scales is not None:
        parts["row_scales"] = _panels(row_scales[:, None], gated, lanes, 1)
    return parts if weight.order is None else parts | {"order": weight.order}


def _panels(rows: torch.Tensor, gated: bool, lanes: int, multiple: int) -> torch.Tensor:
    """Returns [panel, vector, lane, column], with the columns padded to a multiple."""
    halves = rows.view(_WORDS[rows.itemsize]).unflatten(0, (1 + gated, -1))
    padding = (0, -halves.shape[2] % multiple, 0, -halves.shape[1] % (lanes * (2 - gated)))
    halves = (functional.pad(halves, padding) if any(padding) else halves).view(rows.dtype)
    if gated:
        return torch.unflatten(halves, 1, (-1, lanes)).transpose(0, 1)
    return torch.unflatten(halves[0], 0, (-1, 2, lanes))


def _lines(panels: torch.Tensor, turn: int, width: int) -> torch.Tensor:
    """Returns [plane, panel, round, line, vector, lane]. A run of inputs is one wider value."""
    if width > 1:
        dense = panels if panels.stride(3) == 1 else panels.contiguous()
        panels = dense.view(_WORDS[width * panels.itemsize])
    return torch.unflatten(panels, 3, (-1, _PLANES, turn // width)).permute(4, 0, 3, 5, 1, 2)
