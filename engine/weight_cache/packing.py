"""How a model gets its packed matrices. These base classes pack them in private memory."""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

from ...common.progress import ProgressLog
from ..kernels.interface import Matrix
from ..quantization.weight import Weight

Built = TypeVar("Built")
Fact = TypeVar("Fact", bool, str)
Read = Callable[[], Iterable[Weight]]
Pack = Callable[[Iterable[Weight]], Matrix]


class Packer:
    """Gives one part of a model all that takes reading its large tensors."""

    reads_checkpoint = True

    def __init__(self, progress: ProgressLog) -> None:
        self._progress = progress

    def matrix(self, read: Read, pack: Pack) -> Matrix:
        return pack(map(self._counted, read()))

    def fact(self, find: Callable[[], Fact]) -> Fact:
        """Returns something that is found by reading the checkpoint."""
        return find()

    def _counted(self, weight: Weight) -> Weight:
        self._progress.advance(math.prod(weight.shape))
        return weight


class WeightSource:
    """Loads a model in parts: its dense weights, and each shard of its experts."""

    def load(self, part: str, parameters: int, build: Callable[[Packer], Built]) -> Built:
        """Returns `build`'s result. `part` names what it builds, of about so many `parameters`.

        `build` may be called more than once, and must ask its packer for the same things in the
        same order each time. Only the matrices of the last call hold weights.
        """
        return build(Packer(ProgressLog(f"loading {part}", parameters, in_bytes=False)))

    def stop_writing(self) -> None:
        """Call it once the worker has started. A later load must not wait for a disk or a lock."""


UNCACHED = WeightSource()
