"""MXFP4 and NVFP4. A byte has two e2m1 floats, the earlier in its low half."""

import torch

from ..tensor_files import FLOATS
from .method import E8M0, QuantMethod
from .scheme import Scheme
from .weight import Code


class _Fp4(QuantMethod):
    _packed: str
    _scale: str

    @staticmethod
    def code(scheme: Scheme) -> Code:
        return "fp4"

    def _codes(self, rows: range, columns: range, index: int) -> torch.Tensor:
        return self._unpacked(self._packed, 4, 2, rows, columns, index)

    def _scales(self, rows: range, index: int) -> torch.Tensor:
        return self._read_by_group(self._scale, rows, index)

    def _check_packed(self, *row: int) -> None:
        self._files.check(self._packed, ("U8",), (*self._stack, self._outputs, *row))
        self._check_by_group(self._scale, self.SCALE_TYPES)


class Mxfp4(_Fp4):
    """32 weights share a power of two. gpt-oss has them in `_blocks`, with one more dimension."""

    SCALE_TYPES = E8M0

    def _check(self) -> None:
        if self._name + "_packed" in self._files:  # compressed-tensors
            self._packed, self._scale = self._name + "_packed", self._name + "_scale"
            return self._check_packed(-(-self._inputs // 2))
        self._packed, self._scale = self._name + "_blocks", self._name + "_scales"
        if self._inputs % 32:
            self._files.refuse(self._packed, f"cannot have rows of {self._inputs} in blocks of 32")
        self._check_packed(self._groups, 16)


class Nvfp4(_Fp4):
    """16 weights share an e4m3 scale, and the matrix has one more in fp32.

    ModelOpt multiplies by that one, and compressed-tensors divides by it.
    """

    SCALE_TYPES = ("F8_E4M3",)
    HAS_ROW_SCALES = True

    def _check(self) -> None:
        self._packed, self._scale = self._either("", "_packed"), self._name + "_scale"
        self._divides = self._packed != self._name
        self._global = self._name + ("_global_scale" if self._divides else "_scale_2")
        self._check_packed(-(-self._inputs // 2))
        self._files.check(self._global, FLOATS, self._stack, (*self._stack, 1))

    def _row_scales(self, rows: range, index: int) -> torch.Tensor:
        scale = self._files.whole(self._global).flatten()[index].float()
        if not (scale := 1 / scale if self._divides else scale).isfinite():
            self._files.refuse(self._global, "is not a usable scale")
        return scale.repeat(len(rows))
