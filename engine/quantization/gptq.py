"""GPTQ and AWQ, which store matrices transposed, in int32 words. They differ in their packing."""

from abc import abstractmethod

import torch

from .method import QuantMethod, covering, unpack
from .scheme import Scheme
from .weight import Code

_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # where a word has each of its eight outputs


class _Transposed(QuantMethod):
    """`scales` is [groups, outputs], and `qzeros` the same with its outputs packed."""

    @staticmethod
    def code(scheme: Scheme) -> Code:
        return "int4" if scheme.bits == 4 else "int8"

    def _check(self) -> None:
        self._module, self._per_word = self._name.removesuffix(".weight"), 32 // self.scheme.bits
        self._output_words = -(-self._outputs // self._per_word)
        for name, types, shape in (
            ("qweight", ("I32",), self._qweight_shape()),
            ("scales", self.SCALE_TYPES, (self._groups, self._outputs)),
            ("qzeros", ("I32",), (self._groups, self._output_words)),
        ):
            self._files.check(f"{self._module}.{name}", types, (*self._stack, *shape))
        self._check_g_idx(f"{self._module}.g_idx")

    def _scales(self, rows: range, index: int) -> torch.Tensor:
        shape, name = (self._groups, self._outputs), f"{self._module}.scales"
        return self._files.part(name, shape, range(self._groups), rows, index).T

    def _zeros(self, rows: range, index: int) -> torch.Tensor | None:
        name, shape = f"{self._module}.qzeros", (self._groups, self._output_words)
        span = covering(rows, self._per_word)
        words = self._files.part(name, shape, range(self._groups), span, index)
        zeros = self._unpack_zeros(words).narrow(0, rows.start % self._per_word, len(rows))
        if not self.scheme.symmetric:
            return zeros.contiguous()
        # A symmetric zero is the middle code, whether or not its writer stored it less one.
        middle = 1 << (self.scheme.bits - 1)
        if not any((zeros == each).all() for each in (middle, middle - 1, middle + 1)):
            self._files.refuse(name, "has zero points, but config.json says that it is symmetric")
        return None

    @abstractmethod
    def _qweight_shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def _unpack_zeros(self, words: torch.Tensor) -> torch.Tensor:
        """From [groups, words] to [outputs, groups]."""


class Gptq(_Transposed):
    """A word of `qweight` has adjacent inputs. `g_idx` has each input's group."""

    def _qweight_shape(self) -> tuple[int, int]:
        return -(-self._inputs // self._per_word), self._outputs

    def _codes(self, rows: range, columns: range, index: int) -> torch.Tensor:
        name, span = f"{self._module}.qweight", covering(columns, self._per_word)
        words = self._files.part(name, self._qweight_shape(), span, rows, index)
        codes = unpack(words.T, self.scheme.bits)
        return codes.narrow(1, columns.start % self._per_word, len(columns))

    def _unpack_zeros(self, words: torch.Tensor) -> torch.Tensor:
        if self.scheme.method == "gptq":
            # The first format has each zero less one. GPTQModel subtracts from whole words, so a
            # zero of 0 borrows from its neighbour, and only a sum of whole words undoes that.
            words = words + (0x11111111 if self.scheme.bits == 4 else 0x01010101)
        return unpack(words, self.scheme.bits).T


class Awq(_Transposed):
    """AutoAWQ's GEMM layout: a word of `qweight` has eight outputs, the even ones first."""

    def _qweight_shape(self) -> tuple[int, int]:
        return self._inputs, self._output_words

    def _codes(self, rows: range, columns: range, index: int) -> torch.Tensor:
        name, span = f"{self._module}.qweight", covering(rows, 8)
        words = self._files.part(name, self._qweight_shape(), columns, span, index)
        return _by_output(words).narrow(0, rows.start % 8, len(rows))

    def _unpack_zeros(self, words: torch.Tensor) -> torch.Tensor:
        return _by_output(words)


def _by_output(words: torch.Tensor) -> torch.Tensor:
    """From AWQ's [n, outputs / 8] words to [outputs, n] codes."""
    words = words.T.contiguous()
    codes = torch.empty(len(words), 8, words.shape[1], dtype=torch.uint8)
    for place, shift in enumerate(_AWQ_SHIFTS):
        codes[:, place] = words >> shift
    return codes.bitwise_and_(15).flatten(0, 1)
