"""FP8 (e4m3) with a scale for each block, group, row or matrix, from any of its writers."""

import torch

from ..tensor_files import FLOATS
from .method import E8M0, QuantMethod
from .scheme import Scheme
from .weight import Code


class Fp8(QuantMethod):
    SCALE_TYPES = (*FLOATS, *E8M0)

    @staticmethod
    def code(scheme: Scheme) -> Code:
        return "fp8"

    def _check(self) -> None:
        self._files.check(self._name, ("F8_E4M3",), (*self._stack, self._outputs, self._inputs))
        self._scale = self._either("_scale_inv", "_scale")  # by either name, it multiplies
        self._check_by_group(self._scale, self.SCALE_TYPES)

    def _codes(self, rows: range, columns: range, index: int) -> torch.Tensor:
        shape = self._outputs, self._inputs
        return self._files.part(self._name, shape, rows, columns, index).view(torch.uint8)

    def _scales(self, rows: range, index: int) -> torch.Tensor:
        return self._read_by_group(self._scale, rows, index)
