"""Loads a checkpoint's tensors into the backend's own form."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from ..kernels.interface import Kernels, Matrix
from .spec import ModelSpec
from .weights import Weights


@dataclass(frozen=True)
class Loader:
    """Names are relative to `prefix`."""

    spec: ModelSpec
    kernels: Kernels
    weights: Weights
    prefix: str = ""
    packed: list[Matrix] = field(default_factory=list)

    def read(self, name: str, *shape: int) -> torch.Tensor:
        return self.weights.matrix(f"{self.prefix}{name}.weight", *shape)

    def norm(self, name: str, size: int) -> torch.Tensor:
        return self.weights.vector(f"{self.prefix}{name}.weight", size)

    def bias(self, outputs: dict[str, int]) -> torch.Tensor | None:
        biases = {f"{self.prefix}{name}.bias": size for name, size in outputs.items()}
        if not any(name in self.weights for name in biases):
            return None
        return torch.cat([self.weights.vector(name, size) for name, size in biases.items()])

    def linear(self, outputs: dict[str, int], inputs: int, *, gated: bool = False) -> Matrix:
        """One matrix for all the named projections, with their biases if they have any."""
        parts = [self.read(name, size, inputs) for name, size in outputs.items()]
        stacked = torch.cat(parts) if len(parts) > 1 else parts[0]
        return self.pack([stacked], gated=gated, bias=self.bias(outputs))

    def pack(
        self,
        matrices: Iterable[torch.Tensor],
        *,
        gated: bool = False,
        bias: torch.Tensor | None = None,
    ) -> Matrix:
        parts = [matrix.contiguous() for matrix in matrices]
        self.packed.append(self.kernels.pack(parts, len(parts), gated=gated, bias=bias))
        return self.packed[-1]
