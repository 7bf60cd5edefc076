"""Random matrices in a checkpoint's formats, on which a worker checks its kernels at start."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from ..tensor_files import TensorFiles
from .method import sorted_by_group, whole_row_group
from .methods import METHODS
from .scheme import GROUP_MULTIPLE, Grouping, QuantConfig
from .weight import Code, QuantFormat, QuantizedWeight

# The root mean square of the values of random codes.
_SPREADS: dict[Code, float] = {"int4": 4.6, "int8": 74, "fp4": 2.9, "fp8": 105}
_LARGEST_FP8 = 0x7E  # the code after it is NaN
_ROW_SCALED = 64  # what a group's scale is about, if its row has a scale too


@dataclass(frozen=True)
class Sampler:
    """Makes a matrix with the shape and magnitude of given weights, the same one each time."""

    code: Code
    grouping: Grouping
    scale_type: torch.dtype
    has_zeros: bool
    has_row_scales: bool

    def __call__(self, weights: torch.Tensor) -> QuantizedWeight:
        (outputs, inputs), device = weights.shape, weights.device
        magnitude = float(weights[0].float().square().mean().sqrt())
        generator = torch.Generator(device).manual_seed(hash(magnitude))
        group, order = self.grouping.group or whole_row_group(inputs), None
        if self.grouping.ordered:
            stored = group + 8 if group == GROUP_MULTIPLE else group  # so that some are padded
            shuffled = torch.randperm(inputs, generator=generator, device=device).cpu()
            order = sorted_by_group(shuffled // stored, group)[0].to(device)
        form = QuantFormat(self.code, group, inputs if order is None else len(order))

        def random_codes(columns: int) -> torch.Tensor:
            codes = torch.empty(outputs, columns, dtype=torch.uint8, device=device)
            return codes.random_(1 << form.bits, generator=generator)

        def around(size: float, *shape: int) -> torch.Tensor:
            return size * (0.5 + torch.rand(shape, generator=generator, device=device))

        codes, scale, row_scales = random_codes(form.columns), magnitude / _SPREADS[self.code], None
        if self.code == "fp8":
            codes = (codes & 0x7F).clamp_(max=_LARGEST_FP8) | (codes & 0x80)
        if self.has_row_scales:
            scale, row_scales = _ROW_SCALED, around(scale / _ROW_SCALED, outputs)
        scales = around(scale, outputs, form.groups).to(self.scale_type)
        zeros = random_codes(form.groups) if self.has_zeros else None
        return QuantizedWeight(self.code, codes, group, scales, zeros, row_scales, order)


def samplers(
    files: TensorFiles, config: QuantConfig, cuts: Iterable[tuple[int, range]]
) -> list[Sampler]:
    """One for each format. `cuts` has matrices' inputs, and the columns of them that are read."""
    cuts = [*cuts]

    def each() -> Iterator[Sampler]:
        for scheme in config.schemes:
            method = METHODS[scheme.method]
            groupings = [scheme.grouping(*cut) for cut in cuts if scheme.is_kept(cut[0])]
            extras = not scheme.symmetric, method.HAS_ROW_SCALES
            for scale_type in method.scale_types(files):
                for grouping in groupings:
                    yield Sampler(method.code(scheme), grouping, scale_type, *extras)

    return [*dict.fromkeys(each())]
