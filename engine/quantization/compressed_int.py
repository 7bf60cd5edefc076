"""compressed-tensors' integers: W4A16, W8A16, W8A8 and W4A8.

They are signed. Each is an int8, or else has the middle code added and is packed into an int32.
"""

import torch

from .method import QuantMethod, unpack
from .scheme import Scheme
from .weight import Code


class CompressedInt(QuantMethod):
    @staticmethod
    def code(scheme: Scheme) -> Code:
        return "int4" if scheme.bits == 4 else "int8"

    def _check(self) -> None:
        files, name, self._per_word = self._files, self._name, 32 // self.scheme.bits
        self._is_packed, self._middle = name + "_packed" in files, 1 << (self.scheme.bits - 1)
        if self._is_packed:
            words = -(-self._inputs // self._per_word)
            files.check(name + "_packed", ("I32",), (*self._stack, self._outputs, words))
        else:
            files.check(name, ("I8",), (*self._stack, self._outputs, self._inputs))
        if name + "_shape" in files:
            files.check(name + "_shape", ("I32", "I64"), (len(self._stack) + 2,))
        self._check_by_group(name + "_scale", self.SCALE_TYPES)
        self._check_g_idx(name + "_g_idx")

        # Early versions wrote zero points for symmetric weights too, and did not pack any.
        self._zero_point = name + "_zero_point"
        self._zero_words = -(-self._outputs // self._per_word), self._groups
        if self._zero_point in files or not self.scheme.symmetric:
            if files[self._zero_point].dtype == "I32":
                files.check(self._zero_point, ("I32",), (*self._stack, *self._zero_words))
            else:
                self._check_by_group(self._zero_point, ("I8",))

    def _codes(self, rows: range, columns: range, index: int) -> torch.Tensor:
        if self._is_packed:
            name = self._name + "_packed"
            return self._unpacked(name, self.scheme.bits, self._per_word, rows, columns, index)
        shape = self._outputs, self._inputs
        return self._unsigned(self._name, self._files.part(self._name, shape, rows, columns, index))

    def _scales(self, rows: range, index: int) -> torch.Tensor:
        return self._read_by_group(self._name + "_scale", rows, index)

    def _zeros(self, rows: range, index: int) -> torch.Tensor | None:
        if (name := self._zero_point) not in self._files:
            return None
        if self._files[name].dtype == "I32":  # a word has adjacent outputs
            height, width = self._zero_words
            words = self._files.part(name, self._zero_words, range(height), range(width), index)
            zeros = unpack(words.T, self.scheme.bits).T[rows.start : rows.stop].contiguous()
        else:
            zeros = self._unsigned(name, self._read_by_group(name, rows, index))
        if self.scheme.symmetric and (zeros != self._middle).any():
            self._files.refuse(name, "is not zero, but config.json says that it is symmetric")
        return None if self.scheme.symmetric else zeros

    def _unsigned(self, name: str, signed: torch.Tensor) -> torch.Tensor:
        codes = signed.view(torch.uint8) + self._middle  # it wraps around
        if self.scheme.bits == 4 and (codes > 15).any():
            self._files.refuse(name, "has values of more than the 4 bits that config.json gives")
        return codes
