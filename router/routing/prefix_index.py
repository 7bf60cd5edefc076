"""The prefix index: which workers have which KV pages cached, or are about to."""

import math
import time
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from ...wire import worker_pb2 as pb
from ...wire.pages import resumable

# A finished turn counts as cached for this long, which is ample for the worker to report it.
_CONFIRM_SECONDS = 2.0
# Of the pending sequences that go on with the same page, only the newest are compared.
_MOST_COMPARED = 32


@dataclass(eq=False, slots=True)
class PendingPrefix:
    """A sequence whose KV a worker is computing, or has computed and not yet reported."""

    worker: int  # its bit
    hashes: Sequence[bytes]
    unreported: int = 1  # the index in `hashes` of the first page that is not reported
    until: float = math.inf

    def computed(self) -> None:
        self.until = time.monotonic() + _CONFIRM_SECONDS


class ClusterPrefixIndex:
    """Maps each page hash to the set of workers that have the page cached.

    Workers stream their changes. A set of workers is an integer with a bit for each, so a look-up
    costs the same however many there are. Workers evict a sequence from its end, so one that has a
    page has all those before it, and a binary search over a prompt's hashes finds its longest hit.

    A worker with recurrent state can resume only after a few of its pages, which it reports too.
    Its hit is cut back to the last of those.

    Reports lag, so a sequence that was just placed counts as cached too (`PendingPrefix`). It is
    filed under its first unreported page, which is where the binary search stops.

    The index only guides placement. It may be wrong, since workers prove reuse by token ids.
    """

    def __init__(self) -> None:
        # Divided by the hash's first byte, as growing one huge dict would pause every stream.
        # The garbage collector does not walk over dicts of plain values.
        self._holders: list[dict[bytes, int]] = [{} for _ in range(256)]
        self._pending: dict[bytes, dict[PendingPrefix, None]] = {}  # by the first unreported page
        self._taken = 0
        self.recurrent = 0  # the workers whose models have recurrent state

    def match(self, hashes: Sequence[bytes], workers: int) -> list[tuple[int, int]]:
        """Returns subsets of `workers`, each with how many of the prompt's pages its members have.

        A worker may be in several subsets; the largest count is then its prefix hit.
        """
        found, undecided = [], [(workers, 0, len(hashes) - 1)]
        while undecided:
            workers, least, most = undecided.pop()
            while least < most:
                page = hashes[middle := (least + most + 1) // 2]
                if having := self._holders[page[0]].get(page, 0) & workers:
                    if having != workers:
                        undecided.append((workers ^ having, least, middle - 1))
                    workers, least = having, middle
                else:
                    most = middle - 1
            found += self._resumable(hashes, workers, least)
            if least + 1 < len(hashes) and (pending := self._pending.get(hashes[least + 1])):
                found += [
                    (other.worker, _shared_pages(hashes, other.hashes))
                    for other in islice(reversed(pending), _MOST_COMPARED)
                    if other.worker & workers
                ]
        return found

    def _resumable(
        self, hashes: Sequence[bytes], workers: int, pages: int
    ) -> list[tuple[int, int]]:
        """Divides workers that have so many pages by how many they can go on from."""
        searching = workers & self.recurrent
        found = [(workers ^ searching, pages)] if workers != searching else []
        while searching and pages:
            page = resumable(hashes[pages])
            if having := self._holders[page[0]].get(page, 0) & searching:
                found.append((having, pages))
            searching, pages = searching ^ having, pages - 1
        return [*found, (searching, 0)] if searching else found

    def join(self) -> int:
        """Gives a new worker the lowest free bit."""
        worker = ~self._taken & (self._taken + 1)
        self._taken |= worker
        return worker

    def leave(self, worker: int) -> None:
        self._taken &= ~worker
        self.recurrent &= ~worker

    def add(self, worker: int, pages: Iterable[bytes]) -> None:
        for page in pages:
            holders = self._holders[page[0]]
            # Nearly every page has one holder, so storing `worker` itself allocates no int.
            holders[page] = holders[page] | worker if page in holders else worker

    def remove(self, worker: int, pages: Iterable[bytes]) -> None:
        for page in pages:
            holders = self._holders[page[0]]
            if others := holders.pop(page, 0) & ~worker:
                holders[page] = others

    def add_pending(self, pending: PendingPrefix) -> None:
        self._pending.setdefault(pending.hashes[pending.unreported], {})[pending] = None

    def remove_pending(self, pending: PendingPrefix) -> None:
        page = pending.hashes[pending.unreported]
        del self._pending[page][pending]
        if not self._pending[page]:
            del self._pending[page]


def _shared_pages(first: Sequence[bytes], second: Sequence[bytes]) -> int:
    places = range(min(len(first), len(second)))
    return bisect_left(places, True, key=lambda place: first[place] != second[place]) - 1


class WorkerPrefixes:
    """One worker's entries in the `ClusterPrefixIndex`: its reported pages and pending prefixes."""

    def __init__(self, index: ClusterPrefixIndex) -> None:
        self.index, self.bit = index, index.join()
        self._reported: dict[bytes, None] = {}
        self._pending: dict[PendingPrefix, None] = {}

    def apply(self, update: pb.Update) -> None:
        if update.report.costs.state_tokens:
            self.index.recurrent |= self.bit
        added, removed = update.added[:], update.removed[:]
        for page in removed:
            self._reported.pop(page, None)
        self.index.remove(self.bit, removed)
        self._reported.update(dict.fromkeys(added))
        self.index.add(self.bit, added)
        now = time.monotonic()
        for pending in list(self._pending):
            if pending.until <= now:
                self.withdraw(pending)
            elif removed or pending.hashes[pending.unreported] in self._reported:
                self._file(pending)

    def expect(self, hashes: Sequence[bytes]) -> PendingPrefix:
        """Counts a sequence as cached until it is reported, withdrawn, or long since computed."""
        self._file(pending := PendingPrefix(self.bit, hashes))
        return pending

    def withdraw(self, pending: PendingPrefix) -> None:
        if pending in self._pending:
            del self._pending[pending]
            self.index.remove_pending(pending)

    def clear(self) -> None:
        self.index.remove(self.bit, self._reported)
        self._reported = {}
        for pending in list(self._pending):
            self.withdraw(pending)

    def close(self) -> None:
        self.clear()
        self.index.leave(self.bit)
        self.bit = 0

    def _file(self, pending: PendingPrefix) -> None:
        hashes, reported = pending.hashes, self._reported
        self.withdraw(pending)
        pending.unreported = bisect_left(hashes, True, 1, key=lambda page: page not in reported)
        if self.bit and pending.unreported < len(hashes):
            self._pending[pending] = None
            self.index.add_pending(pending)
