"""Turns a part's matrices into the records of a cache file, and those back into matrices."""

import math
import warnings
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, cast

import torch

from ...common.progress import ProgressLog
from ..kernels.interface import Matrix
from ..quantization.weight import QuantFormat, Weight
from .file import WeightFile, WeightFileWriter
from .packing import Fact, Pack, Packer, Read


class RecordingPacker(Packer):
    """Writes each matrix as it is packed, and keeps none, so that only the file takes memory."""

    def __init__(
        self,
        progress: ProgressLog,
        writer: WeightFileWriter,
        reserve: Callable[[int], None],
        on_work: Callable[[], None],
    ) -> None:
        """`reserve` gets the size of each matrix before it is written.

        `on_work` is called for each expert, since a whole matrix of them may take minutes.
        """
        super().__init__(progress)
        self.records: list[Any] = []
        self._writer, self._reserve, self._on_work = writer, reserve, on_work

    def matrix(self, read: Read, pack: Pack) -> Matrix:
        matrix = super().matrix(read, pack)
        self._reserve(matrix.nbytes)
        values = {field.name: getattr(matrix, field.name) for field in fields(matrix)}
        tensors = {name: values.pop(name) for name in [*values] if torch.is_tensor(values[name])}
        places = {name: self._write(tensor) for name, tensor in tensors.items()}
        self.records.append({"values": values, "tensors": places})
        empty: dict[str, Any] = dict.fromkeys(tensors, torch.empty(0))
        return replace(matrix, **empty)

    def fact(self, find: Callable[[], Fact]) -> Fact:
        self.records.append(found := find())
        return found

    def _counted(self, weight: Weight) -> Weight:
        self._on_work()
        return super()._counted(weight)

    def _write(self, tensor: torch.Tensor) -> dict[str, Any]:
        offset = self._writer.append(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"offset": offset, "dtype": dtype, "shape": [*tensor.shape]}


class MappedPacker(Packer):
    """Gives what a `RecordingPacker` wrote. The file stays mapped while any tensor of it lives."""

    reads_checkpoint = False

    def __init__(self, file: WeightFile) -> None:
        self._mapping, self._records = file.mapping, iter(file.records)

    def matrix(self, read: Read, pack: Pack) -> Matrix:
        record = next(self._records)
        tensors = {name: self._tensor(**place) for name, place in record["tensors"].items()}
        matrix = Matrix(**record["values"], **tensors)
        return replace(matrix, format=matrix.format and QuantFormat(*matrix.format))

    def fact(self, find: Callable[[], Fact]) -> Fact:
        return cast(Fact, next(self._records))

    def _tensor(self, offset: int, dtype: str, shape: list[int]) -> Any:
        # torch warns that it has no read-only tensors. No kernel writes to a matrix.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            kind, count = getattr(torch, dtype), math.prod(shape)
            flat = torch.frombuffer(self._mapping, dtype=kind, count=count, offset=offset)
        return flat.view(shape)
