"""What all formats share: checking one stored matrix, and reading a rank's part of it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import ClassVar

import torch
from torch.nn import functional

from ..tensor_files import FLOATS, TYPES, TensorFiles
from .scheme import Scheme
from .weight import NO_INPUT, Code, QuantizedWeight

E8M0 = ("U8", "F8_E8M0")  # a scale that is a power of two, with a bias of 127
_WHOLE_ROW_MULTIPLE = 64
_WEIGHT_SCALES = re.compile(r"(weight|proj)_scale(s|_inv)?$|\.scales$")


class QuantMethod(ABC):
    """One quantized matrix of a checkpoint, or a stack of experts' matrices.

    `name` and `shape` are what the matrix would have unquantized. Making one checks the names,
    types and shapes of its tensors, and raises StartupError. A subclass finds the tensors and
    unpacks them. This class cuts their groups to a tensor-parallel rank's columns.
    """

    SCALE_TYPES: ClassVar[Collection[str]] = FLOATS
    HAS_ROW_SCALES: ClassVar[bool] = False

    def __init__(
        self, files: TensorFiles, scheme: Scheme, name: str, shape: tuple[int, ...]
    ) -> None:
        self._files, self.scheme, self._name = files, scheme, name
        self._stack, (self._outputs, self._inputs) = shape[:-2], shape[-2:]
        self._groups = scheme.groups(self._inputs)
        self._g_idx: str | None = None  # the tensor that has each input's group
        self._check()

    @staticmethod
    @abstractmethod
    def code(scheme: Scheme) -> Code: ...

    @classmethod
    def scale_types(cls, files: TensorFiles) -> list[torch.dtype]:
        """The types in which this checkpoint's scales of this format are kept."""
        stored = {files[name].dtype for name in files if _WEIGHT_SCALES.search(name)}
        found = (each for each in cls.SCALE_TYPES if each in stored)
        return [torch.bfloat16 if each in E8M0 else TYPES[each] for each in found]

    def read(self, rows: range, columns: range, index: int) -> QuantizedWeight:
        """In a stack of matrices, `index` selects one. With no rows, it reads only the format."""
        codes, scales = self._codes(rows, columns, index), self._scales(rows, index)
        zeros, stored_groups = self._zeros(rows, index), self._stored_groups(columns)
        group, ordered = self.scheme.grouping(self._inputs, columns)
        group, order = group or whole_row_group(len(columns)), None
        if ordered:
            order, sources = sorted_by_group(stored_groups, group)
            # With torch's index_select, reading such a matrix takes four times as long.
            codes = torch.from_numpy(codes.numpy().take(order.clamp(min=0).numpy(), axis=1))
        else:
            sources = stored_groups[::group]
        if len(sources) != self._groups or columns.start or ordered:
            scales = scales.index_select(1, sources)
            zeros = None if zeros is None else zeros.index_select(1, sources)
        if scales.dtype == torch.uint8:
            scales = (scales.to(torch.int16) << 7).view(torch.bfloat16)
        row_scales = self._row_scales(rows, index)
        return QuantizedWeight(
            self.code(self.scheme), codes, group, scales.contiguous(), zeros, row_scales, order
        )

    @abstractmethod
    def _check(self) -> None: ...

    @abstractmethod
    def _codes(self, rows: range, columns: range, index: int) -> torch.Tensor:
        """Returns [rows, columns] uint8."""

    @abstractmethod
    def _scales(self, rows: range, index: int) -> torch.Tensor:
        """Returns [rows, all the stored groups]. E8M0 stays uint8."""

    def _zeros(self, rows: range, index: int) -> torch.Tensor | None:
        """As `_scales`, in uint8. A symmetric format has none."""
        return None

    def _row_scales(self, rows: range, index: int) -> torch.Tensor | None:
        return None

    def _either(self, *suffixes: str) -> str:
        """The name with the first of these suffixes that the checkpoint has, or else the first."""
        names = [self._name + suffix for suffix in suffixes]
        return next((name for name in names if name in self._files), names[0])

    def _check_by_group(self, name: str, types: Collection[str]) -> None:
        """Checks a tensor with a value for each block or group, or else for each row or matrix."""
        shapes: list[tuple[int, ...]] = [
            (-(-self._outputs // self.scheme.block_rows), self._groups)
        ]
        if self.scheme.group is None:
            shapes += [(), (1,), (1, 1), (self._outputs,)]
        self._files.check(name, types, *((*self._stack, *shape) for shape in shapes))

    def _read_by_group(self, name: str, rows: range, index: int) -> torch.Tensor:
        """Returns [rows, groups] of a tensor that `_check_by_group` has passed."""
        height = (*self._files[name].shape[len(self._stack) :], 1)[0]
        shape, groups = (height, self._groups), range(self._groups)
        if height == self._outputs:
            return self._files.part(name, shape, rows, groups, index)
        step = self.scheme.block_rows if self.scheme.group else self._outputs
        blocks = self._files.part(name, shape, range(height), groups, index)
        return blocks.index_select(0, torch.arange(rows.start, rows.stop) // step)

    def _check_g_idx(self, name: str) -> None:
        if name in self._files or (self.scheme.act_order and self._groups > 1):
            self._files.check(name, ("I32", "I64"), (self._inputs,))
            self._g_idx = name

    def _stored_groups(self, columns: range) -> torch.Tensor:
        """Returns the stored group of each of these columns."""
        found = torch.arange(self._inputs) // (self.scheme.group or self._inputs)
        if self._g_idx and self._groups > 1:
            given = self._files.whole(self._g_idx).long()
            if not self.scheme.act_order and not given.equal(found):
                self._files.refuse(self._g_idx, "is in an activation order, unlike config.json")
            if not given.sort().values.equal(found):
                self._files.refuse(self._g_idx, f"does not make groups of {self.scheme.group}")
            found = given
        return found[columns.start : columns.stop]

    def _unpacked(
        self, name: str, bits: int, per_value: int, rows: range, columns: range, index: int
    ) -> torch.Tensor:
        """Reads codes that are packed along rows, `per_value` of them in each stored value."""
        shape, span = (self._outputs, -(-self._inputs // per_value)), covering(columns, per_value)
        codes = unpack(self._files.part(name, shape, rows, span, index), bits)
        return codes.narrow(1, columns.start % per_value, len(columns))


def whole_row_group(columns: int) -> int:
    return -(-columns // _WHOLE_ROW_MULTIPLE) * _WHOLE_ROW_MULTIPLE


def covering(codes: range, per_value: int) -> range:
    """The stored values that hold these codes."""
    return range(codes.start // per_value, -(-codes.stop // per_value))


def unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """Returns a byte for each code of a row. Of those in a value, the earliest are the lowest."""
    flat = packed.reshape(-1).contiguous()
    flat = flat.view(torch.uint8) if len(flat) else torch.empty(0, dtype=torch.uint8)
    if bits == 4 and len(flat):
        wide = flat.to(torch.int16)
        flat = wide.bitwise_or_(wide << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    return flat.view(len(packed), packed.shape[1] * packed.itemsize * 8 // bits)


def sorted_by_group(stored_groups: torch.Tensor, group: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a `QuantizedWeight.order`, and the stored group of each of its groups of `group`."""
    by_group, inputs = stored_groups.sort(stable=True)
    counts = stored_groups.bincount()
    padding = -counts % group
    places = torch.arange(len(inputs)) + (padding.cumsum(0) - padding)[by_group]
    order = torch.full((len(inputs) + int(padding.sum()),), NO_INPUT, dtype=torch.int32)
    order[places] = inputs.int()
    return order, torch.repeat_interleave((counts + padding) // group)


def lengthened(weight: QuantizedWeight, columns: int) -> QuantizedWeight:
    """Pads a weight that has an `order` with whole groups, to match the other experts'."""
    more = columns - weight.format.columns
    if weight.order is None or not more:
        return weight

    def padded(tensor: torch.Tensor, count: int) -> torch.Tensor:
        return torch.cat((tensor, tensor.new_zeros(len(tensor), count)), dim=1)

    return QuantizedWeight(
        weight.code,
        padded(weight.codes, more),
        weight.group,
        padded(weight.scales, more // weight.group),
        None if weight.zeros is None else padded(weight.zeros, more // weight.group),
        weight.row_scales,
        functional.pad(weight.order, (0, more), value=NO_INPUT),
    )
