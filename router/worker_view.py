"""What the router believes of one worker: what it reported, and what was sent to it since."""

import time
from bisect import bisect_left
from collections.abc import Sequence

from ..wire import worker_pb2 as pb
from ..wire.costs import Work
from ..wire.pages import PAGE_TOKENS
from .figures import ROW

# A finished turn counts as cached for this long, which is ample for the worker to confirm it.
_CONFIRM_SECONDS, _UNDER_WAY_SECONDS = 2.0, 3600.0
# A pull that fails can cost ten seconds and a whole prefill, so the pair is rested.
_AVOID_SECONDS = 30.0
_NO_FIT = [0.0] * len(Work().features())
_NONE: frozenset[str] = frozenset()


class CacheView:
    """It is a guess, used only for placement: workers prove reuse themselves."""

    def __init__(self) -> None:
        # Not a set: the garbage collector walks over those, but not over a dict of plain values.
        self._reported: dict[bytes, None] = {}
        self._expected: dict[bytes, float] = {}  # until when

    def held(self, chain: Sequence[bytes]) -> int:
        return self.held_by_each([self], chain)[0]

    @staticmethod
    def held_by_each(caches: Sequence["CacheView"], chain: Sequence[bytes]) -> list[int]:
        """In tokens. Sequences are evicted from their end, so a search by halves will do.

        Most workers hold as much as some other does. So one is searched, and two pages then tell
        which of the others hold less, the same or more.
        """
        held = [0] * len(caches)
        undecided = [(list(range(len(caches))), 0, len(chain) - 1)]  # with the bounds on them
        while undecided:
            places, least, most = undecided.pop()
            if not places:
                continue
            one = caches[places[len(places) // 2]]
            pages = bisect_left(chain, True, least + 1, most + 1, key=one._lacks) - 1
            if pages > least:
                places, fewer = _divide(caches, places, chain[pages])
                undecided.append((fewer, least, pages - 1))
            if pages < most:
                more, places = _divide(caches, places, chain[pages + 1])
                undecided.append((more, pages + 1, most))
            for place in places:
                held[place] = pages * PAGE_TOKENS
        return held

    def apply(self, update: pb.Update) -> None:
        added, removed = update.added[:], update.removed[:]
        for page in removed:
            self._reported.pop(page, None)
        self._reported.update(dict.fromkeys(added))
        if self._expected:
            now, news = time.monotonic(), {*added, *removed}
            self._expected = {
                page: until
                for page, until in self._expected.items()
                if until > now and page not in news
            }

    def expect(self, chain: Sequence[bytes], finished: bool) -> None:
        until = time.monotonic() + (_CONFIRM_SECONDS if finished else _UNDER_WAY_SECONDS)
        self._expected.update(dict.fromkeys(self._unreported(chain), until))

    def withdraw(self, chain: Sequence[bytes]) -> None:
        """The pages of a prompt that is no longer under way will come now or never."""
        finished_until = time.monotonic() + _CONFIRM_SECONDS
        for page in self._unreported(chain):
            if self._expected.get(page, 0) > finished_until:
                del self._expected[page]

    def _lacks(self, page: bytes) -> bool:
        return page not in self._reported and page not in self._expected

    def _unreported(self, chain: Sequence[bytes]) -> Sequence[bytes]:
        return chain[bisect_left(chain, True, 1, key=lambda page: page not in self._reported) :]


def _divide(
    caches: Sequence[CacheView], places: list[int], page: bytes
) -> tuple[list[int], list[int]]:
    """Into those that have the page, and those that do not."""
    having, lacking = [], []
    for place in places:
        cache = caches[place]
        if page in cache._reported or page in cache._expected:
            having.append(place)
        else:
            lacking.append(place)
    return having, lacking


class LoadView:
    """A report is always a little old, and omits nothing from other routers. So each figure is
    the larger of the report's and this router's own count.
    """

    def __init__(self) -> None:
        self._last_used = self._busy_until = 0.0
        self._streams = self._context = self._prompts = 0
        self._avoided: dict[str, float] = {}  # prefill workers by id, and until when
        self.accept(pb.Report())

    def accept(self, report: pb.Report) -> None:
        costs, kv = report.costs, report.kv
        self._reported, self.prefix_caching = report.load, report.prefix_caching
        self.max_model_len = report.max_model_len
        # It fits a float exactly, and is compared only within this process.
        self.kv_format = hash(report.format.SerializeToString(deterministic=True)) >> 11
        self._standing = (
            *(costs.step[:] + _NO_FIT)[: len(_NO_FIT)],
            *(costs.pull_latency, costs.pull_seconds_per_token),
            *(costs.step_budget, costs.max_step_tokens),
            *(self.max_model_len, self.kv_format, kv.free + kv.cached),
        )
        self._write_row()

    def avoid(self, prefill_id: str) -> None:
        self._avoided[prefill_id] = time.monotonic() + _AVOID_SECONDS

    def avoided(self) -> frozenset[str]:
        if not self._avoided:
            return _NONE
        now = time.monotonic()
        self._avoided = {id_: until for id_, until in self._avoided.items() if until > now}
        return frozenset(self._avoided)

    def add_streams(self, count: int, context: int) -> None:
        self._streams += count
        self._context += count * context
        self._last_used = time.monotonic()
        self._write_row()

    def remove_streams(self, count: int, context: int) -> None:
        self._streams -= count
        self._context -= count * context
        # A client that answers at once would otherwise find its own last turn still running.
        self._reported.streams = max(self._reported.streams - count, 0)
        self._write_row()

    def add_prompt(self, seconds: float) -> None:
        self._last_used = time.monotonic()
        self._busy_until = max(self._busy_until if self._prompts else 0, self._last_used) + seconds
        self._prompts += 1
        self._write_row()

    def remove_prompt(self, seconds: float, computed: bool) -> None:
        if not computed:
            self._busy_until -= seconds
        self._prompts -= 1
        self._reported.prompts = max(self._reported.prompts - 1, 0)
        self._reported.prompt_seconds = max(self._reported.prompt_seconds - seconds, 0)
        self._write_row()

    def _write_row(self) -> None:
        """Its `Figures`, as a group of one. Written at each change, so that placing only reads."""
        reported = self._reported
        streams = max(self._streams, reported.streams)
        context = max(self._context, reported.stream_context)
        self.row = ROW.pack(
            *self._standing,
            *(streams, context, max(self._prompts, reported.prompts)),
            *(self._last_used, self._busy_until if self._prompts else 0),
            *(reported.prompt_seconds, streams, streams, context),
        )
