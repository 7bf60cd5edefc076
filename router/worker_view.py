"""What the router believes of one worker: what it reported, and what was sent to it since."""

import math
import time
from bisect import bisect_left
from collections.abc import Sequence

from ..wire import worker_pb2 as pb
from ..wire.pages import PAGE_TOKENS

# A finished turn counts as cached for this long, which is ample for the worker to confirm it.
_CONFIRM_SECONDS = 2.0
# A pull that fails can cost ten seconds and a whole prefill, so the pair is rested.
_AVOID_SECONDS = 30.0


class CacheView:
    """It is a guess, used only for placement: workers prove reuse themselves."""

    def __init__(self) -> None:
        self._reported: set[bytes] = set()
        self._expected: dict[bytes, float] = {}  # until when

    def held(self, chain: Sequence[bytes]) -> int:
        """In tokens. Sequences are evicted from their end, so a search by halves will do."""

        def missing(page: bytes) -> bool:
            return page not in self._reported and page not in self._expected

        return (bisect_left(chain, True, lo=1, key=missing) - 1) * PAGE_TOKENS

    def apply(self, update: pb.Update) -> None:
        self._reported.difference_update(update.removed)
        self._reported.update(update.added)
        now, news = time.monotonic(), {*update.added, *update.removed}
        self._expected = {
            page: until
            for page, until in self._expected.items()
            if until > now and page not in news
        }

    def expect(self, chain: Sequence[bytes], finished: bool) -> None:
        until = time.monotonic() + _CONFIRM_SECONDS if finished else math.inf
        self._expected.update((page, until) for page in chain[1:] if page not in self._reported)

    def withdraw(self, chain: Sequence[bytes]) -> None:
        """The pages of a prompt that is no longer under way will come now or never."""
        for page in chain[1:]:
            if self._expected.get(page) == math.inf:
                del self._expected[page]


class LoadView:
    """A report is always a little old, and omits nothing from other routers. So each figure is
    the larger of the report's and this router's own count.
    """

    def __init__(self) -> None:
        self.reported = pb.Load()
        self.last_used = 0.0
        self._streams = self._context = self._prompts = 0
        self._busy_until = 0.0
        self._avoided: dict[str, float] = {}  # prefill workers by id, and until when

    @property
    def streams(self) -> int:
        return max(self._streams, self.reported.streams)

    @property
    def context(self) -> int:
        return max(self._context, self.reported.stream_context)

    @property
    def prompts(self) -> int:
        return max(self._prompts, self.reported.prompts)

    @property
    def prompt_seconds(self) -> float:
        own = self._busy_until - time.monotonic() if self._prompts else 0.0
        return max(own, self.reported.prompt_seconds)

    def avoid(self, prefill_id: str) -> None:
        self._avoided = {id_: until for id_, until in self._avoided.items() if self.avoids(id_)}
        self._avoided[prefill_id] = time.monotonic() + _AVOID_SECONDS

    def avoids(self, prefill_id: str) -> bool:
        return self._avoided.get(prefill_id, 0) > time.monotonic()

    def add_streams(self, count: int, context: int) -> None:
        self._streams += count
        self._context += count * context
        self.last_used = time.monotonic()

    def remove_streams(self, count: int, context: int) -> None:
        self._streams -= count
        self._context -= count * context
        # A client that answers at once would otherwise find its own last turn still running.
        self.reported.streams = max(self.reported.streams - count, 0)

    def add_prompt(self, seconds: float) -> None:
        self.last_used = time.monotonic()
        self._busy_until = max(self._busy_until if self._prompts else 0, self.last_used) + seconds
        self._prompts += 1

    def remove_prompt(self, seconds: float, computed: bool) -> None:
        if not computed:
            self._busy_until -= seconds
        self._prompts -= 1
        self.reported.prompts = max(self.reported.prompts - 1, 0)
        self.reported.prompt_seconds = max(self.reported.prompt_seconds - seconds, 0)
