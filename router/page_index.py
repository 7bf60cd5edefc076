"""Which workers hold which pages: those that they reported, and those that they are about to.

It is a guess, used only for placement: workers prove reuse themselves. A set of workers is an
integer with a bit for each, so that a look-up costs the same however many there are.
"""

import math
import time
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from ..wire import worker_pb2 as pb

# A finished turn counts as cached for this long, which is ample for the worker to confirm it.
_CONFIRM_SECONDS = 2.0
# Of the expected sequences that go on with the same page, only the newest are compared.
_MOST_COMPARED = 32


@dataclass(eq=False, slots=True)
class Expected:
    """A sequence that a worker is computing, or has not yet reported."""

    worker: int
    chain: Sequence[bytes]
    unreported: int = 1  # where in the chain that starts
    until: float = math.inf

    def computed(self) -> None:
        self.until = time.monotonic() + _CONFIRM_SECONDS


class PageIndex:
    def __init__(self) -> None:
        # Divided by the hash's first byte, as growing one huge dict would pause every stream.
        # The garbage collector does not walk over dicts of plain values.
        self._holders: list[dict[bytes, int]] = [{} for _ in range(256)]
        self._expected: dict[bytes, dict[Expected, None]] = {}  # by the first unreported page
        self._taken = 0

    def held(self, chain: Sequence[bytes], workers: int) -> list[tuple[int, int]]:
        """Sets of `workers`, each with a number of pages. A worker holds the most that it is given.

        Sequences are evicted from their end, so a search by halves will do.
        """
        found, undecided = [], [(workers, 0, len(chain) - 1)]
        while undecided:
            workers, least, most = undecided.pop()
            while least < most:
                page = chain[middle := (least + most + 1) // 2]
                if having := self._holders[page[0]].get(page, 0) & workers:
                    if having != workers:
                        undecided.append((workers ^ having, least, middle - 1))
                    workers, least = having, middle
                else:
                    most = middle - 1
            found.append((workers, least))
            if least + 1 < len(chain) and (expected := self._expected.get(chain[least + 1])):
                found += [
                    (other.worker, _shared_pages(chain, other.chain))
                    for other in islice(reversed(expected), _MOST_COMPARED)
                    if other.worker & workers
                ]
        return found

    def join(self) -> int:
        """Returns the lowest free bit."""
        worker = ~self._taken & (self._taken + 1)
        self._taken |= worker
        return worker

    def leave(self, worker: int) -> None:
        self._taken &= ~worker

    def add(self, worker: int, pages: Iterable[bytes]) -> None:
        for page in pages:
            holders = self._holders[page[0]]
            # Nearly every page has one holder, and they all share that integer.
            holders[page] = holders[page] | worker if page in holders else worker

    def remove(self, worker: int, pages: Iterable[bytes]) -> None:
        for page in pages:
            holders = self._holders[page[0]]
            if others := holders.pop(page, 0) & ~worker:
                holders[page] = others

    def add_expected(self, expected: Expected) -> None:
        self._expected.setdefault(expected.chain[expected.unreported], {})[expected] = None

    def remove_expected(self, expected: Expected) -> None:
        page = expected.chain[expected.unreported]
        del self._expected[page][expected]
        if not self._expected[page]:
            del self._expected[page]


def _shared_pages(first: Sequence[bytes], second: Sequence[bytes]) -> int:
    places = range(min(len(first), len(second)))
    return bisect_left(places, True, key=lambda place: first[place] != second[place]) - 1


class CacheView:
    """One worker's part of the index."""

    def __init__(self, index: PageIndex) -> None:
        self.index, self.bit = index, index.join()
        self._reported: dict[bytes, None] = {}
        self._expected: dict[Expected, None] = {}

    def apply(self, update: pb.Update) -> None:
        added, removed = update.added[:], update.removed[:]
        for page in removed:
            self._reported.pop(page, None)
        self.index.remove(self.bit, removed)
        self._reported.update(dict.fromkeys(added))
        self.index.add(self.bit, added)
        now = time.monotonic()
        for expected in list(self._expected):
            if expected.until <= now:
                self.withdraw(expected)
            elif removed or expected.chain[expected.unreported] in self._reported:
                self._file(expected)

    def expect(self, chain: Sequence[bytes]) -> Expected:
        """It counts as held until it is reported, withdrawn, or has been computed for a while."""
        self._file(expected := Expected(self.bit, chain))
        return expected

    def withdraw(self, expected: Expected) -> None:
        if expected in self._expected:
            del self._expected[expected]
            self.index.remove_expected(expected)

    def clear(self) -> None:
        self.index.remove(self.bit, self._reported)
        self._reported = {}
        for expected in list(self._expected):
            self.withdraw(expected)

    def close(self) -> None:
        self.clear()
        self.index.leave(self.bit)
        self.bit = 0

    def _file(self, expected: Expected) -> None:
        chain, reported = expected.chain, self._reported
        self.withdraw(expected)
        expected.unreported = bisect_left(chain, True, 1, key=lambda page: page not in reported)
        if self.bit and expected.unreported < len(chain):
            self._expected[expected] = None
            self.index.add_expected(expected)
