"""Runs a computation on a backend and on the reference, and judges the difference."""

from collections.abc import Callable
from typing import Any

import torch

from ...quantization.weight import Weight
from ..interface import KernelConfig, Kernels, Matrix
from ..reference import ReferenceKernels


class Mismatch(Exception):
    """A kernel's result differs from the reference's by more than rounding explains."""


class Trial:
    """Makes random inputs for a backend and the reference, and compares their results.

    The inputs are the same at every start, and both sides can represent them exactly.
    """

    def __init__(
        self,
        kernels: Kernels,
        config: KernelConfig,
        quantize: Callable[[torch.Tensor], Weight] | None = None,
    ) -> None:
        self.kernels, self.config, self._quantize = kernels, config, quantize
        self.reference = ReferenceKernels(
            torch.get_num_threads(), config.device, kernels.arithmetic
        )
        # The type whose roundings may come between the two results.
        coarse = kernels.arithmetic.bfloat16 or (quantize and kernels.arithmetic.vnni)
        self._coarsest = torch.bfloat16 if coarse else kernels.dtype
        self._generator = torch.Generator(config.device).manual_seed(0)

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns values with a variance of 1, by default in the type of the activations."""
        values = torch.empty(shape, device=self.config.device)
        values.uniform_(-(3**0.5), 3**0.5, generator=self._generator)
        return (
            values if dtype == torch.float32 else self.exact(values.to(dtype or self.kernels.dtype))
        )

    def exact(self, values: torch.Tensor) -> torch.Tensor:
        """Rounds values as the backend's products would."""
        return values.to(self._coarsest).to(values.dtype)

    def random_fp32(self, *shape: int) -> torch.Tensor:
        return self.random(*shape, dtype=torch.float32)

    def weights(self, count: int, outputs: int, inputs: int) -> torch.Tensor:
        return self.random_fp32(count, outputs, inputs).mul_(inputs**-0.5).to(self.config.dtype)

    def pack(self, kernels: Kernels, weights: torch.Tensor, **options: Any) -> Matrix:
        """Returns [count, outputs, inputs] weights, packed as the model's will be."""
        each = map(self._quantize, weights) if self._quantize else weights
        return kernels.pack(each, len(weights), **options)

    def compare(
        self, what: str, compute: Callable[[Kernels], torch.Tensor], *, fp32: bool = False
    ) -> None:
        """Run `compute` on the backend and on the reference. Raises Mismatch."""
        self.judge(what, compute(self.kernels), compute(self.reference), fp32=fp32)

    def judge(
        self, what: str, actual: torch.Tensor, expected: torch.Tensor, *, fp32: bool = False
    ) -> None:
        """Allows for the order of a sum and, unless the result is `fp32`, for a few roundings."""
        tolerance = max(0 if fp32 else 6 * torch.finfo(self._coarsest).eps, 1e-4)
        typical = expected.square().mean().sqrt()
        agree(what, actual.float(), expected, tolerance * (expected.abs() + typical))


def agree(what: str, actual: torch.Tensor, expected: torch.Tensor, bounds: torch.Tensor) -> None:
    wrong = ~((actual - expected).abs() <= bounds)  # negated, so that NaN counts as wrong
    if wrong.any():
        raise Mismatch(
            f"{what} differs from the reference in {int(wrong.sum())} of {wrong.numel()} values, "
            f"such as {actual[wrong][0]:.5g} for {expected[wrong][0]:.5g}"
        )


def copy_for(kernels: Kernels, activations: torch.Tensor) -> torch.Tensor:
    """Returns a copy in the backend's type, which it may overwrite. An fp32 tensor stays fp32."""
    fp32 = activations.dtype == torch.float32
    return activations.to(torch.float32 if fp32 else kernels.dtype, copy=True)
