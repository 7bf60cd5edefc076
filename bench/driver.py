"""Plays a workload against a server once, and measures it."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .client import Client
from .conversation import Conversation
from .dialogue import Dialogue, Outcome, Request
from .distribution import Distribution
from .reply import Reply
from .result import Measurement, RequestRecord
from .settings import Settings
from .tally import Tally, parse_targets
from .words import Wording
from .workload import Workload

_PULSE_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class _Arrival:
    conversation: Conversation
    number: int
    scheduled: float
    queued: float  # seconds behind the concurrency cap
    background: bool


class Driver:
    def __init__(
        self,
        client: Client,
        workload: Workload,
        settings: Settings,
        salt: str,
        step: int,
        keep: Callable[[RequestRecord], None],
    ) -> None:
        self._client = client
        self._workload = workload
        self._settings = settings
        self._wording = Wording(salt)
        self._step = step
        self._keep = keep
        targets = parse_targets(settings.load.goodput)
        self.tally = Tally(targets)
        self._background = Tally(targets)
        self._loop_lag = Distribution()
        self._chunks = 0
        self._started = time.perf_counter()
        self._ended: float | None = None
        self._cpu_at_start = time.process_time()

    async def run(self) -> None:
        """Cancelling this ends the requests in flight; `measurement` still holds."""
        self._client.peak_streams = 0
        async with asyncio.TaskGroup() as helpers:
            pulse = helpers.create_task(self._watch_own_lag())
            # Background requests in flight are awaited: dropping them would drop the slowest.
            async with asyncio.TaskGroup() as background, asyncio.TaskGroup() as foreground:
                conversations = self._workload.conversations()
                # Opening a trace takes a moment, which is not the server's.
                first = list(itertools.islice(conversations, 1))
                self._started = time.perf_counter()
                self._cpu_at_start = time.process_time()
                main = foreground.create_task(self._offer(itertools.chain(first, conversations)))
                extra = foreground.create_task(self._offer_background(background))
                await main
                self._ended = time.perf_counter()
                extra.cancel()
            pulse.cancel()

    def measurement(self) -> Measurement:
        now = time.perf_counter()
        background = self._background.summary(now - self._started)
        return Measurement(
            **dict(self.tally.summary((self._ended or now) - self._started)),
            load=self._workload.describe_load(),
            background=background if self._settings.load.background_rate else None,
            loop_lag_ms=self._loop_lag.statistics(),
            client_cpu_s=time.process_time() - self._cpu_at_start,
            chunks=self._chunks,
            peak_streams=self._client.peak_streams,
            skipped=self._workload.skipped,
        )

    async def _offer(self, conversations: Iterator[Conversation]) -> None:
        # Holds the time at which each free place was freed. The next conversation is not read
        # until it has a place, so a backlog takes no memory, yet its clock is already running.
        places: asyncio.Queue[float] = asyncio.Queue()
        cap = self._workload.concurrency
        deadline = self._started + (self._settings.load.duration or math.inf)

        async def play(arrival: _Arrival) -> None:
            await self._play(arrival)
            if cap is not None:
                places.put_nowait(time.perf_counter())

        async with asyncio.TaskGroup() as group:
            for number, conversation in enumerate(conversations):
                freed = await places.get() if cap is not None and number >= cap else self._started
                if conversation.arrival is not None:
                    scheduled = self._started + conversation.arrival
                elif freed < deadline:
                    scheduled = freed
                else:
                    break
                await _sleep_until(scheduled)
                queued = max(0.0, freed - scheduled)
                group.create_task(play(_Arrival(conversation, number, scheduled, queued, False)))

    async def _offer_background(self, group: asyncio.TaskGroup) -> None:
        for number, conversation in enumerate(self._workload.background()):
            scheduled = self._started + (conversation.arrival or 0)
            await _sleep_until(scheduled)
            group.create_task(self._play(_Arrival(conversation, number, scheduled, 0.0, True)))

    async def _play(self, arrival: _Arrival) -> None:
        conversation = arrival.conversation
        tally = self._background if arrival.background else self.tally
        dialogue = Dialogue(conversation, self._wording, self._settings)
        scheduled = arrival.scheduled
        for index, turn in enumerate(conversation.turns):
            request = dialogue.ask(turn)
            if index:
                await _sleep_until(scheduled)
            reply, outcome = Reply(), Outcome(0.0)
            try:
                await self._client.send(request, reply)
                if reply.error is None:
                    outcome = dialogue.hear(turn, reply)
            finally:
                record = self._record(arrival, index, scheduled, request, reply, outcome)
                self._chunks += reply.chunks
                tally.add(record)
                self._keep(record)
            if reply.error is not None:
                tally.abandoned += len(conversation.turns) - index - 1
                return
            scheduled = reply.ended + outcome.pause * self._settings.workload.time_scale
        if conversation.whole:
            tally.conversation_seconds.add(reply.ended - arrival.scheduled)

    def _record(
        self,
        arrival: _Arrival,
        index: int,
        scheduled: float,
        request: Request,
        reply: Reply,
        outcome: Outcome,
    ) -> RequestRecord:
        turn = arrival.conversation.turns[index]
        queued = 0.0 if index else arrival.queued
        first, per_token = reply.first_token, reply.seconds_per_token
        output_tokens = reply.output_tokens or len(reply.times)
        return RequestRecord(
            step=self._step,
            background=arrival.background,
            conversation=arrival.number,
            turn=arrival.conversation.first_turn + index,
            scheduled_s=round(scheduled - self._started, 7),
            queue_ms=_milliseconds(queued),
            send_lag_ms=_milliseconds(reply.sent - scheduled - queued),
            error=reply.error,
            error_detail=reply.error_detail,
            ttft_ms=None if first is None else _milliseconds(first - scheduled),
            tpot_ms=None if per_token is None else _milliseconds(per_token),
            e2el_ms=_milliseconds(reply.ended - scheduled),
            itl_ms=[_milliseconds(b - a) for a, b in itertools.pairwise(reply.times)],
            prompt_tokens=reply.prompt_tokens or arrival.conversation.prompt_lengths()[index],
            cached_tokens=reply.cached_tokens if reply.prompt_tokens else None,
            output_tokens=output_tokens,
            max_tokens=turn.output_tokens,
            has_usage=bool(reply.output_tokens),
            short=self._client.forces_length(request)
            and 0 < (reply.output_tokens or 0) < (turn.output_tokens or 0),
            finish_reason=reply.finish_reason,
            route=reply.route,
            decode_worker=reply.decode_worker,
            tool=outcome.tool,
            missed_tool_call=outcome.missed_call,
        )

    async def _watch_own_lag(self) -> None:
        """A timer that fires late shows by how much chunks, too, were read late."""
        while True:
            due = time.perf_counter() + _PULSE_SECONDS
            await _sleep_until(due)
            self._loop_lag.add(_milliseconds(time.perf_counter() - due))


async def _sleep_until(moment: float) -> None:
    # Always yields once, so that a burst of arrivals does not stall the streams being timed.
    await asyncio.sleep(max(0.0, moment - time.perf_counter()))
    # uvloop rounds timers to milliseconds, and may wake early.
    while (left := moment - time.perf_counter()) > 0:  # noqa: ASYNC110
        await asyncio.sleep(max(left, 0.001))


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 3)
