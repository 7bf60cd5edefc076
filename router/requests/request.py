"""Runs one API request on the workers, and gives its choices' text as it comes."""

import asyncio
import logging
import time
from collections import deque
from typing import Protocol

from ...common.log_fields import about
from ...wire import worker_pb2 as pb
from ..observability.logs import RequestInfo
from .prompt import Delta, Prompt, TokenUsage
from .prompt_run import PAUSED, PromptRun, RouterServices

log = logging.getLogger(__name__)

# A prompt is taken off its worker when its client is this many tokens behind, until it catches up.
_MOST_UNREAD = 2048
_SLICE_SECONDS = 0.005  # after this much work, a request lets the others run


class DeltaSink(Protocol):
    """Where a request's deltas go: to a client's stream, or into a whole answer."""

    def add(self, delta: Delta) -> bool:
        """Never waits. False asks for a `flush`, and a choice's last delta is held until one."""

    async def flush(self) -> None: ...


class ActiveRequest:
    """One request's life, as a context manager. Leaving it cancels whatever still runs.

    Each prompt has a `PromptRun`, which keeps it on a worker and appends its outputs to this
    request's inbox. Every token then takes one path, `_drain`: from the inbox through its `Choice`
    to the sink. The request's task does only what must wait: it closes a finished choice on its
    worker, flushes the sink, and resumes a prompt after a failure. While the task has nothing to
    wait for, the gRPC reader drains each output as it arrives, without waking it.

    Outputs are handled in order, so a slow client or a fault holds up no other request, and no
    token is lost or repeated by a resume. The last deltas are held back until the worker has the
    turn's records, since the client's next turn may reach another router a moment later.
    """

    _sink: DeltaSink

    def __init__(
        self, services: RouterServices, info: RequestInfo, answer_id: str, prompts: list[Prompt]
    ) -> None:
        # These describe the prompt that answered first, which is `_leader`'s.
        self.route = self.decode_worker = ""  # the worker is the one that gave its latest token
        self._moved_from: list[str] = []  # the workers that gave its earlier tokens, in order
        self._leader: PromptRun | None = None
        self._metrics, self._info, self._answer_id = services.metrics, info, answer_id
        self._prompts = prompts
        self._runs = [PromptRun(services, prompt, info.id, self._receive) for prompt in prompts]
        self._inbox: deque[tuple[PromptRun, pb.Output, float]] = deque()  # with arrival times
        self._unread = 0  # tokens that came while the task was busy, since the inbox was empty
        self._idle: asyncio.Future[None] | None = None  # set while the task has nothing to do
        self._ended: deque[tuple[PromptRun, int]] = deque()  # choices that are not yet closed
        self._unfinished = sum(len(prompt.choices) for prompt in prompts)
        self._answered: dict[PromptRun, bool] = {}  # with whether its outputs have logprobs
        self._ttft: float | None = None
        self._last_token_at: dict[int, float] = {}  # by choice

    def __enter__(self) -> "ActiveRequest":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for run in self._runs:
            run.stop(run.prompt.finished)
        if self._unfinished:
            self._log("failed" if isinstance(error, Exception) else "abandoned")
        else:
            self._metrics.latency.observe(max(self._last_token_at.values()) - self._info.at)
            self._log("finished")
        # The runs and the sink refer back to it, so its memory would wait for a full collection.
        vars(self).clear()

    async def run(self, sink: DeltaSink) -> None:
        """Returns once every choice has ended and the sink is flushed. Raises RequestError."""
        self._sink, inbox = sink, self._inbox
        for run in self._runs:
            await run.begin()
            if len(self._runs) > 1:
                await asyncio.sleep(0)  # hashing a whole batch would hold up other requests
        while self._unfinished:
            if not inbox:
                self._unread, self._idle = 0, asyncio.get_running_loop().create_future()
                await self._idle
                self._idle = None
            elif inbox[0][1].HasField("failure"):
                run, output, _ = inbox.popleft()
                if not run.prompt.finished:
                    await run.resume(output.failure)
                continue
            await self._catch_up()
            await sink.flush()

    def wake(self) -> None:
        """Has the sink flushed, though no output has come."""
        if self._idle and not self._idle.done():
            self._idle.set_result(None)

    def headers(self) -> dict[str, str]:
        """Where the request runs, and why it is cold. Before its first token, as it was placed."""
        run = self._leader or self._runs[0]
        route = run.placement.route
        cached = run.prompt.cached_tokens if self._leader else route.expected_hit
        headers = {
            "x-warmturn-route": self.route or ("remote" if route.prefill else "local"),
            "x-warmturn-decode": self.decode_worker or run.worker_id,
        }
        if (divergence := run.prompt.divergence) and divergence.cost(cached):
            headers["x-warmturn-cold"] = divergence.describe(cached)
        return headers

    async def _catch_up(self) -> None:
        """Handles a slice of the outputs that came while the task was busy."""
        slice_end = time.monotonic() + _SLICE_SECONDS
        self._drain(slice_end)
        while self._ended:
            run, index = self._ended.popleft()
            await run.close_choice(index)
            self._unfinished -= 1
        if not self._unfinished:
            for run in self._runs:
                await run.closes_confirmed()
        elif time.monotonic() > slice_end:
            await asyncio.sleep(0)

    def _receive(self, run: PromptRun, output: pb.Output) -> None:
        self._inbox.append((run, output, now := time.monotonic()))
        if (idle := self._idle) is None:
            self._unread += len(output.tokens)
            if self._unread > _MOST_UNREAD:
                run.interrupt(PAUSED)
        elif not idle.done():
            try:
                if not self._drain(now):
                    idle.set_result(None)
            except Exception as error:  # it is this request's, and not the reader's
                idle.set_exception(error)

    def _drain(self, until: float) -> bool:
        """Passes on outputs, up to a failure or that time. False if the task has work to do."""
        inbox, is_settled = self._inbox, True
        while inbox and not inbox[0][1].HasField("failure"):
            run, output, at = inbox.popleft()
            if delta := self._accept(run, output, at):
                is_settled &= self._sink.add(delta)
                if delta.finish:
                    self._ended.append((run, output.choice))
            if inbox and time.monotonic() > until:
                break
        return is_settled and not (inbox or self._ended)

    def _accept(self, run: PromptRun, output: pb.Output, at: float) -> Delta | None:
        prompt = run.prompt
        choice = prompt.choices[output.choice]
        if choice.finish:  # a stop string ended it, and the worker had not heard yet
            return None
        if run not in self._answered:
            self._on_first_output(run, output, at)
        elif run.worker_id != self.decode_worker and run is self._leader:
            self._moved_from.append(self.decode_worker)
            self.decode_worker = run.worker_id
        # After a resume, a token counts as cached only if neither worker computed it.
        if output.cached_tokens < prompt.cached_tokens:
            prompt.cached_tokens = output.cached_tokens
        # Slicing makes a list of a repeated field, which is slow to walk.
        logprobs = output.logprobs[:] if self._answered[run] else ()
        delta = choice.add(output.tokens[:], logprobs, output.finish)
        before = self._last_token_at.get(choice.index)
        self._metrics.tokens.add(len(delta.tokens), None if before is None else at - before)
        self._last_token_at[choice.index] = at
        return delta

    def _on_first_output(self, run: PromptRun, output: pb.Output, at: float) -> None:
        prompt, placement, metrics = run.prompt, run.placement, self._metrics
        self._answered[run] = prompt.sampling.HasField("logprobs")
        prompt.cached_tokens = min(output.cached_tokens, len(prompt.tokens))
        prompt.logprobs = output.prompt_logprobs
        route = "remote" if output.remote and placement.route.prefill else "local"
        if not self.route:
            self.route, self.decode_worker, self._ttft = route, run.worker_id, at - self._info.at
            self._leader = run
        labels = route, "later" if placement.turn.is_later else "first"
        metrics.first_token.labels(*labels).observe(at - self._info.at)
        metrics.prompt_tokens.labels(*labels).inc(len(prompt.tokens))
        metrics.reused_tokens.labels(*labels).inc(prompt.cached_tokens)
        if (divergence := prompt.divergence) and (cost := divergence.cost(prompt.cached_tokens)):
            metrics.cold_turns.add(self._info.id, divergence.part, divergence.cause, cost)
        # After a failed pull, the forecast was for another route than the one taken.
        as_placed = output.remote or not placement.route.prefill
        if as_placed and (forecast := placement.route.forecast.ttft) > 0:
            metrics.forecast.labels(route).observe((at - placement.at) / forecast)

    def _log(self, outcome: str) -> None:
        seconds, usage = time.monotonic() - self._info.at, TokenUsage.of(self._prompts)
        first, explanation = self._runs[0], "nothing was generated"
        cold = self.headers().get("x-warmturn-cold") if self.route else None
        if self.route:
            explanation = first.placement.explain(first.prompt.cached_tokens)
            explanation += f"; cold: {cold}" if cold else ""
        workers = ", moved to ".join([*self._moved_from, self.decode_worker])
        log.info(
            "%s %s: %s on %s, %d prompt tokens (%d reused), %d generated, %.2f s; %s",
            *(self._info.id, outcome, self.route or "no route", workers or "no worker"),
            *(usage.prompt, usage.cached, usage.completion, seconds, explanation),
            extra=about(
                self._info.id,
                answer_id=self._answer_id,
                outcome=outcome,
                route=self.route or None,
                worker=self.decode_worker or None,
                moved_from=self._moved_from or None,
                prompt_tokens=usage.prompt,
                reused_tokens=usage.cached,
                cold=cold,
                generated_tokens=usage.completion,
                ttft_seconds=self._ttft and round(self._ttft, 4),
                seconds=round(seconds, 4),
            ),
        )
