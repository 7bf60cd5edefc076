"""The one form that every quantized matrix takes between a checkpoint and a kernel backend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import torch

from .scheme import GROUP_MULTIPLE

# What a weight's bits mean: an unsigned integer less a zero point, or an e4m3 or e2m1 float.
Code = Literal["int8", "int4", "fp8", "fp4"]

NO_INPUT = -1  # see `QuantizedWeight.order`
FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)  # by code


class QuantFormat(NamedTuple):
    code: Code
    group: int  # this many adjacent columns share a scale; the last group may be short
    columns: int  # the inputs, or with an `order` its length

    @property
    def bits(self) -> int:
        return 4 if self.code in ("int4", "fp4") else 8

    @property
    def groups(self) -> int:
        return -(-self.columns // self.group)

    @property
    def default_zero(self) -> int:
        return 1 << (self.bits - 1) if self.code in ("int8", "int4") else 0


@dataclass(frozen=True)
class QuantizedWeight:
    """An [outputs, inputs] matrix, whose weights are (code's value - zero) * scale * row scale.

    It takes a byte a weight, and lives only until `Kernels.pack` has copied it.
    """

    code: Code
    codes: torch.Tensor  # [outputs, columns] uint8
    group: int  # a multiple of GROUP_MULTIPLE
    scales: torch.Tensor  # [outputs, groups] in fp32, fp16, bf16 or e4m3; backends keep the type
    zeros: torch.Tensor | None = None  # [outputs, groups] uint8; by default the middle code
    row_scales: torch.Tensor | None = None  # [outputs] fp32
    # [columns] int32: the input that each column multiplies, where the members of a group are not
    # adjacent inputs. Every input is there once. Columns of NO_INPUT pad a group, and add nothing.
    order: torch.Tensor | None = None

    def __post_init__(self) -> None:
        if self.group % GROUP_MULTIPLE or self.scales.shape != (len(self), self.format.groups):
            raise ValueError(f"{[*self.scales.shape]} scales do not fit {self.format}")

    @property
    def format(self) -> QuantFormat:
        return QuantFormat(self.code, self.group, self.codes.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        order = self.order
        return len(self), self.codes.shape[1] if order is None else int((order >= 0).sum())

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | torch.Tensor) -> Self:
        return replace(self, **{name: each[rows] for name, each in self.by_row().items()})

    def dequantize(self) -> torch.Tensor:
        """Returns the weights in fp32."""

        def by_column(by_group: torch.Tensor) -> torch.Tensor:
            return by_group.float().repeat_interleave(self.group, 1)[:, : self.codes.shape[1]]

        if self.code == "fp8":
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif self.code == "fp4":
            values = torch.tensor(FP4_VALUES, device=self.codes.device)[self.codes.int()]
        else:
            zeros = self.format.default_zero if self.zeros is None else by_column(self.zeros)
            values = self.codes.float() - zeros
        values *= by_column(self.scales)
        if self.row_scales is not None:
            values *= self.row_scales[:, None]
        if self.order is None:
            return values
        return values[:, self.order.argsort()[-self.shape[1] :]]

    def is_like(self, other: "QuantizedWeight") -> bool:
        """Returns whether the two can be experts of one `Matrix`. Their orders may differ."""

        def kind(weight: QuantizedWeight) -> tuple[object, ...]:
            return weight.format, weight.scales.dtype, weight.order is None, [*weight.by_row()]

        return kind(self) == kind(other)

    def by_row(self) -> dict[str, Any]:
        """Returns the tensors that have a row for each output, by their fields."""
        fields = {name: getattr(self, name) for name in ("codes", "scales", "zeros", "row_scales")}
        return {name: each for name, each in fields.items() if each is not None}


Weight = torch.Tensor | QuantizedWeight


def dequantized(weight: Weight, dtype: torch.dtype) -> torch.Tensor:
    return weight.dequantize().to(dtype) if isinstance(weight, QuantizedWeight) else weight


def fuse(parts: Sequence[Weight]) -> Weight | None:
    """Returns one matrix with the rows of all, or None if no one format holds them."""
    first, plain = parts[0], [part for part in parts if isinstance(part, torch.Tensor)]
    if len(parts) == 1:
        return first
    if plain:
        return torch.cat(plain) if len(plain) == len(parts) else None
    assert isinstance(first, QuantizedWeight)
    quantized = [part for part in parts if isinstance(part, QuantizedWeight)]
    for part in quantized:
        if not first.is_like(part):
            return None
        if first.order is not None and part.order is not None and not first.order.equal(part.order):
            return None
    joined: dict[str, Any] = {
        name: torch.cat([getattr(part, name) for part in quantized]) for name in first.by_row()
    }
    return replace(first, **joined)
