"""Tensor parallelism: each shard has some of every layer's heads and inner values.

A block's result is then the sum of the shards' results. The first shard alone has the embeddings
and the head, so the others need no token ids and make no logits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from ...wire.errors import StartupError
from ..kernels.interface import Kernels
from .spec import ModelSpec


@dataclass(frozen=True)
class Cut:
    """One of the equal parts of a dimension."""

    index: int = 0
    count: int = 1

    def of(self, size: int, start: int = 0) -> slice:
        """`size` is the part's."""
        return slice(start + self.index * size, start + (self.index + 1) * size)


WHOLE = Cut()


@dataclass(frozen=True)
class Shard:
    cut: Cut = WHOLE
    # Replaces each shard's tensor with the sum of all, bit for bit the same on each.
    all_reduce: Callable[[torch.Tensor], None] | None = None

    @property
    def leads(self) -> bool:
        return self.cut.index == 0

    def kv_cut(self, whole: ModelSpec) -> Cut:
        """With fewer KV heads than shards, neighbours hold the same one."""
        count = min(self.cut.count, whole.kv_heads)
        return Cut(self.cut.index * count // self.cut.count, count)

    @contextmanager
    def adding(self, kernels: Kernels, residual: torch.Tensor) -> Iterator[None]:
        """Around kernels that add this shard's part to the residual stream, and do not read it."""
        if not self.leads:
            kernels.call(residual.zero_)
        yield
        if self.all_reduce:
            kernels.call(partial(self.all_reduce, residual))


UNSHARDED = Shard()


def shard_spec(whole: ModelSpec, shards: int) -> ModelSpec:
    def part(size: int, what: str) -> int:
        if size % shards:
            raise StartupError(f"--tp {shards} does not divide the model's {size} {what}")
        return size // shards

    heads = part(whole.heads, "attention heads")
    shared_kv = whole.latent or shards % whole.kv_heads == 0
    kv_heads = 1 if shared_kv and shards > 1 else part(whole.kv_heads, "KV heads")
    spec = replace(whole, heads=heads, kv_heads=kv_heads, inner=part(whole.inner, "inner values"))
    if mixture := whole.mixture:
        inner = part(mixture.inner, "inner values in an expert")
        mixture = replace(mixture, inner=inner, shared_inner=mixture.shared_inner // shards)
    return replace(spec, mixture=mixture)
