"""CUDA graphs, and the batch sizes that get one."""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from ..kernels.interface import Program
from .device import Device

_Note = TypeVar("_Note")

_SIZES = (1, 2, 4, 8, 16, 24, 32, *range(48, 129, 16), *range(160, 513, 32))


class Buckets:
    def __init__(self, most: int) -> None:
        """With `most` at 0 there are none."""
        self.largest = min(most, _SIZES[-1])
        self.sizes = [size for size in _SIZES if size < self.largest] + [self.largest] * bool(most)

    def holding(self, rows: int) -> int | None:
        return self.sizes[bisect_left(self.sizes, rows)] if 0 < rows <= self.largest else None


class Graphs(Generic[_Note]):
    def __init__(self, device: Device) -> None:
        self._device = device
        self.clear()

    def clear(self) -> None:
        """A graph holds bare addresses, so it must go before any buffer that it uses."""
        self._known: dict[Hashable, tuple[Program, _Note]] = {}
        self._capture = self._device.capturer()

    def run(self, key: Hashable, calls: Callable[[], _Note]) -> _Note:
        """Do what `calls` queues, and return what it did when that work was queued or captured.

        The first time it runs as it is, which compiles its kernels. It is then captured for the
        next time.
        """
        if known := self._known.get(key):
            known[0]()
            return known[1]
        first = calls()
        notes: list[_Note] = []
        self._known[key] = (self._capture(lambda: notes.append(calls())), notes[0])
        return first
