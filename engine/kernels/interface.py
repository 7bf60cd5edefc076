"""What a backend provides. Kernels write into the caller's buffers: contiguous fp32 rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

# The name of the page layout that `Batch.cache` describes. Both backends use it, so they can pair.
LAYOUT = "layer-head-values-transposed-keys"

Program = Callable[[], None]


@dataclass(frozen=True)
class Matrix:
    """The weights of one projection, or of the same projection in each of several experts."""

    data: torch.Tensor  # [experts, ...] in the backend's own layout
    outputs: int
    inputs: int
    gated: bool  # an output is silu(gate) * up
    bias: torch.Tensor | None


@dataclass(frozen=True)
class Batch:
    """The tokens of a step, and where their KV lives. A sequence's rows are adjacent, in order."""

    ids: torch.Tensor  # [rows] int32
    positions: torch.Tensor  # [rows] int32
    tables: torch.Tensor  # [rows] int32: where in `pages` the row's page table starts
    pages: torch.Tensor  # int32: the page tables, end to end
    rotation: torch.Tensor  # [rows, head_dim]: cosines, then sines
    # [pages, layers, kv_heads, 2, page_tokens * head_dim]: for each head the values as
    # [token, dim], then the keys as [dim, token]
    cache: torch.Tensor


class Kernels(ABC):
    """Call the kernels only from a function given to `record`."""

    name: str
    description: str

    @abstractmethod
    def pack(
        self,
        weights: Iterable[torch.Tensor],
        count: int,
        *,
        gated: bool = False,
        bias: torch.Tensor | None = None,
    ) -> Matrix:
        """Take `count` [outputs, inputs] matrices; if gated, their gate rows and then up rows."""

    @abstractmethod
    def record(self, calls: Callable[[], None]) -> Program:
        """A program that makes these kernel calls on the same buffers each time that it runs."""

    @abstractmethod
    def embed(self, out: torch.Tensor, ids: torch.Tensor, matrix: Matrix, scale: float) -> None:
        """out = scale * matrix[ids]"""

    @abstractmethod
    def norm(self, out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
        """RMS norm. `out` may be `x`."""

    @abstractmethod
    def linear(
        self,
        out: torch.Tensor,
        x: torch.Tensor,
        matrix: Matrix,
        *,
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        """out = scale * matrix(x), or out += that."""

    @abstractmethod
    def rotate_and_store(
        self,
        qkv: torch.Tensor,
        batch: Batch,
        layer: int,
        head_norms: tuple[torch.Tensor, torch.Tensor] | None,
        eps: float,
    ) -> None:
        """Norm and rotate the queries and keys in place, and write keys and values to the cache."""

    @abstractmethod
    def attend(
        self, out: torch.Tensor, qkv: torch.Tensor, batch: Batch, layer: int, scale: float
    ) -> None:
        """Causal attention of each row's queries over its sequence in the cache."""

    @abstractmethod
    def route(
        self, chosen: torch.Tensor, weights: torch.Tensor, logits: torch.Tensor, renormalize: bool
    ) -> None:
        """Each row's best experts, with their softmax over the chosen ones or over all."""

    @abstractmethod
    def experts(
        self,
        out: torch.Tensor,
        x: torch.Tensor,
        chosen: torch.Tensor,
        weights: torch.Tensor,
        gate_up: Matrix,
        down: Matrix,
        scale: float,
    ) -> None:
        """out += scale * the weighted sum of each row's chosen experts."""
