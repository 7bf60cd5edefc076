"""Lookahead slots: room for a decoding request to gain several tokens from one scheduler output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from ...common.costs import Work, step_seconds
from ..kv_cache.manager import KVCacheManager
from ..step import MULTI_STEP_SECONDS, Chunk, ChunkOutput, SchedulerOutput
from .request import Request

if TYPE_CHECKING:
    from ...wire import worker_pb2 as pb

_MOST_STEPS = 8


class Proposer:
    """Proposes draft tokens for speculative decoding. This default proposes none."""

    def propose(
        self, decoding: Sequence[Request], work: Work, rows: int
    ) -> dict[Request, list[int]]:
        """At most `rows` tokens in all. `work` is the whole step's without them."""
        return {}


class Lookahead:
    """Adds draft tokens to a step or, failing that, makes a decode-only step multi-step.

    The slots take only free or cached pages, so they preempt nothing and break no pin, and those
    left unfilled go back after the step. It does not work with async scheduling: each step must be
    updated before the next is scheduled.
    """

    def __init__(self, kv_cache: KVCacheManager, costs: pb.Costs, proposer: Proposer) -> None:
        self.draft_tokens = self.accepted_draft_tokens = 0
        self._kv_cache, self._costs, self._proposer = kv_cache, costs, proposer
        self._extended: set[Request] = set()  # those with slots in the step that is running

    def extend(self, scheduled: SchedulerOutput, indices: Mapping[Request, int]) -> None:
        """Extend an otherwise complete step. A first token is never held up for later ones."""
        decoding = [r for r in indices if r.generated and r.num_computed == len(r.tokens) - 1]
        if not decoding:
            return
        work = scheduled.work()
        spare_rows = self._costs.max_step_tokens - work.tokens
        for request, drafts in self._proposer.propose(decoding, work, spare_rows).items():
            drafts = _before_stop(request, drafts)
            if drafts := drafts[: self._take_slots(request, len(drafts))]:
                scheduled.chunks[indices[request]] = request.add_draft_tokens(drafts)
        if not self._extended and len(decoding) == len(scheduled.chunks) and not scheduled.copies:
            fitting = MULTI_STEP_SECONDS / (step_seconds(self._costs, work) or MULTI_STEP_SECONDS)
            if (steps := min(round(fitting), _MOST_STEPS)) > 1:
                scheduled.steps = 1 + min([self._take_slots(r, steps - 1) for r in decoding])

    def update_from_output(self, request: Request, chunk: Chunk, output: ChunkOutput) -> None:
        """The step has ended: give back the request's slots that no token filled."""
        if request in self._extended:
            self._extended.remove(request)
            gained = max(len(output.tokens), 1)
            self._kv_cache.shrink(request.kv, chunk.start + gained)
            if chunk.draft_tokens:
                self.draft_tokens += len(chunk.draft_tokens)
                self.accepted_draft_tokens += gained - 1

    def _take_slots(self, request: Request, wanted: int) -> int:
        """Take up to `wanted` slots beyond the request's last token. Returns how many."""
        room = self._kv_cache.room(request.kv) - len(request.tokens)
        if count := min(wanted, room, request.remaining_tokens - 1):
            length = len(request.tokens)
            self._kv_cache.grow(request.kv, length + count)
            self._kv_cache.prepare(request.kv, length, length + count, undoable=True)
            self._extended.add(request)
        return count


def _before_stop(request: Request, drafts: list[int]) -> list[int]:
    stops = request.sampling.stop_token_ids if request.sampling else ()
    return list(takewhile(lambda token: token not in stops, drafts))
