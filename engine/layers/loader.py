"""Loads layers' weights, applying tensor parallelism and quantization so that no layer has to."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ..kernels.interface import Kernels, Matrix
from ..quantization.rounding import rounded
from ..quantization.weight import Weight, fuse
from ..quantization.widths import Rounding
from ..spec import Activation, ModelSpec, is_gated
from ..weight_cache.packing import Packer
from .tensor_parallel import WHOLE, Partition, TPRank
from .weights import Weights

# By projection name: how many outputs this rank has, and which part of the whole those are.
_Projections = dict[str, tuple[int, Partition]]


class Rows(NamedTuple):
    """Some outputs of a projection of the hidden states."""

    name: str
    size: int  # all its outputs, over all ranks
    rows: torch.Tensor

    @classmethod
    def of(cls, name: str, size: int, part: Partition) -> "Rows":
        """One rank's `size` outputs."""
        return cls(name, size * part.count, torch.arange(size * part.count)[part.of(size)])


@dataclass(frozen=True)
class Loader:
    """Tensor names are relative to `prefix`, and sizes are this tensor-parallel rank's."""

    spec: ModelSpec
    kernels: Kernels
    weights: Weights
    tp: TPRank
    packer: Packer
    rounding: Rounding | None = None  # `--quantization`
    prefix: str = ""
    packed: list[Matrix] = field(default_factory=list)

    def full_name(self, name: str) -> str:
        """The checkpoint's name for a tensor."""
        return self.spec.stored_name(self.prefix + name)

    def read(
        self,
        name: str,
        outputs: int,
        inputs: int,
        rows: Partition = WHOLE,
        columns: Partition = WHOLE,
    ) -> Weight:
        shape = (outputs * rows.count, inputs * columns.count)
        name = self.full_name(f"{name}.weight")
        return self.weights.matrix(name, shape, rows.of(outputs), columns.of(inputs))

    def vector(self, name: str, size: int, part: Partition = WHOLE) -> torch.Tensor:
        """In fp32, and not yet on the device."""
        return self.weights.vector(self.full_name(name), size * part.count)[part.of(size)].clone()

    def norm(self, name: str, size: int, part: Partition = WHOLE) -> torch.Tensor:
        weight = self.vector(f"{name}.weight", size, part)
        return self.kernels.to_device(weight + self.spec.norm_offset)

    def bias(self, outputs: _Projections) -> torch.Tensor | None:
        if not any(self.full_name(f"{name}.bias") in self.weights for name in outputs):
            return None
        return torch.cat([self.vector(f"{name}.bias", *size) for name, size in outputs.items()])

    def linear(self, name: str, outputs: int, inputs: int) -> Matrix:
        """A projection that every rank has whole."""
        return self.column_parallel({name: (outputs, WHOLE)}, inputs)

    def column_parallel(
        self, outputs: _Projections, inputs: int, *, activation: Activation | None = None
    ) -> Matrix:
        """One fused matrix for all the named projections, with their biases if they have any."""

        def read() -> list[Weight]:
            parts = [self.read(name, size, inputs, part) for name, (size, part) in outputs.items()]
            return [self.fused(parts)]

        return self.pack(read, activation=activation, bias=self.bias(outputs))

    def gathered(self, parts: Sequence[Rows], *, activation: Activation | None = None) -> Matrix:
        """As `column_parallel`, for projections that a checkpoint has fused in another order."""
        biases = [self.bias({name: (size, WHOLE)}) for name, size, _ in parts]
        own = [bias[p.rows] for p, bias in zip(parts, biases, strict=True) if bias is not None]
        return self.pack(
            lambda: [self.fused([*map(self._read_rows, parts)])],
            activation=activation,
            bias=torch.cat(own) if own else None,
        )

    def row_parallel(self, name: str, inputs: int) -> Matrix:
        """A projection to the residual stream. Its bias must count once in the ranks' sum."""
        hidden_size = self.spec.hidden_size
        bias = self.bias({name: (hidden_size, WHOLE)})
        return self.pack(
            lambda: [self.read(name, hidden_size, inputs, columns=self.tp.partition)],
            bias=bias if self.tp.is_first else None,
        )

    def fused(self, parts: Sequence[Weight]) -> Weight:
        """One matrix with the rows of all. Parts in different formats are dequantized."""
        if (whole := fuse(parts)) is not None:
            return whole
        why = "projections that run as one matrix are not quantized alike"
        return torch.cat([self.weights.fall_back(part, why) for part in parts])

    def pack(
        self,
        read: Callable[[], Iterable[Weight]],
        count: int = 1,
        *,
        activation: Activation | None = None,
        bias: torch.Tensor | None = None,
    ) -> Matrix:
        """Packs the `count` matrices that `read` gives. Matrices are read nowhere else.

        `read` is not called if the weight cache has them, so it must have no other effect.
        """

        def pack(weights: Iterable[Weight]) -> Matrix:
            if rounding := self.rounding:
                weights = (rounded(each, rounding, self.kernels.device) for each in weights)
            gated = activation is not None and is_gated(activation)
            return self.kernels.pack(
                weights, count, gated=gated, bias=bias, activation=activation or "silu"
            )

        self.packed.append(self.packer.matrix(read, pack))
        return self.packed[-1]

    def for_embeddings(self) -> "Loader":
        """Embeddings and the LM head lose most by rounding, so they are never below int8."""
        return replace(self, rounding=self.rounding and "int8")

    def _read_rows(self, part: Rows) -> Weight:
        """Reads only from the first of its rows to the last."""
        rows = part.rows.tolist()
        span, shape = slice(min(rows), max(rows) + 1), (part.size, self.spec.hidden_size)
        matrix = self.weights.matrix(self.full_name(f"{part.name}.weight"), shape, span)
        return matrix[part.rows - span.start]
