"""Runs one API request on the workers, and yields its choices' text as it comes."""

import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import TracebackType

from ..wire import worker_pb2 as pb
from ..wire.errors import RequestError
from ..wire.outbox import Outbox
from .choice import Choice, Delta
from .placement import Placement
from .placer import Placer
from .records import Records
from .session import Session

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TurnEnd:
    """What the decode worker is told when a choice ends."""

    tools: Sequence[str] = ()  # that were called; its KV is then pinned
    records: Mapping[bytes, bytes] = field(default_factory=dict)  # for `Records.fetch`


@dataclass
class Prompt:
    """One prompt of a request. /v1/completions may have several."""

    tokens: list[int]
    start: pb.Start
    choices: list[Choice]
    follows_a_reply: bool
    # Called when a choice has finished, before its last delta is yielded.
    end_turn: Callable[[Choice], TurnEnd] = lambda choice: TurnEnd()
    # From the worker:
    logprobs: list[pb.Logprobs] = field(default_factory=list)
    cached_tokens: int = 0

    @property
    def finished(self) -> bool:
        return all(choice.finish for choice in self.choices)


@dataclass(frozen=True)
class _Running:
    prompt: Prompt
    placement: Placement
    session: Session


class Generation:
    """Leaving the `with` block stops whatever is still running."""

    def __init__(
        self, request_id: str, placer: Placer, records: Records, prompts: list[Prompt]
    ) -> None:
        self.prompts = prompts
        self.route = self.decode_worker = ""  # of the prompt that answered first
        self._id, self._placer, self._records = request_id, placer, records
        self._running: list[_Running] = []
        self._inbox: Outbox[tuple[_Running, pb.Output]] = Outbox()
        self._started = time.monotonic()

    def __enter__(self) -> "Generation":
        try:
            for prompt in self.prompts:
                placement = self._placer.place(prompt.start, prompt.follows_a_reply)
                running = _Running(prompt, placement, placement.route.decode.session())
                running.session.start(prompt.start, partial(self._receive, running))
                self._running.append(running)
        except Exception as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        for running in self._running:
            running.session.close(running.prompt.start.request, running.prompt.finished)
            running.placement.release()
        finished = all(prompt.finished for prompt in self.prompts)
        log.info(
            "%s %s: %s on %s, %d prompt tokens (%d reused), %d generated, %.2f s; %s",
            self._id,
            "finished" if finished else "failed" if isinstance(error, Exception) else "abandoned",
            self.route or "no route",
            self.decode_worker or "no worker",
            self.prompt_tokens,
            self.cached_tokens,
            self.completion_tokens,
            time.monotonic() - self._started,
            self._explanation(),
        )

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.tokens) for prompt in self.prompts)

    @property
    def cached_tokens(self) -> int:
        return sum(prompt.cached_tokens for prompt in self.prompts)

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.tokens) for prompt in self.prompts for choice in prompt.choices)

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """Yields all that has arrived each time. Raises RequestError if a worker fails it."""
        while not all(prompt.finished for prompt in self.prompts):
            deltas: list[Delta] = []
            for running, output in await self._inbox.take():
                if running.prompt.finished:
                    continue
                if output.HasField("failure"):
                    if deltas:
                        yield deltas
                    failure = output.failure
                    raise RequestError(
                        failure.message, status=failure.status, code=failure.code or None
                    )
                if delta := self._accept(running, output):
                    deltas.append(delta)
            if deltas:
                yield deltas

    def _explanation(self) -> str:
        if not self._running or not self.route:
            return "nothing was generated"
        first = self._running[0]
        return first.placement.explain(first.prompt.cached_tokens)

    def _receive(self, running: _Running, output: pb.Output) -> None:
        running.placement.prompt_computed(output.pull_failed)
        self._inbox.put((running, output))

    def _accept(self, running: _Running, output: pb.Output) -> Delta | None:
        prompt, choice = running.prompt, running.prompt.choices[output.choice]
        if choice.finish:  # a stop string ended it, and the worker had not heard yet
            return None
        if not self.route:
            self.route = "remote" if output.remote else "local"
            self.decode_worker = running.session.worker_id
        prompt.logprobs += output.prompt_logprobs
        prompt.cached_tokens = output.cached_tokens
        delta = choice.add(output.tokens, output.logprobs, output.finish)
        if delta.finish:
            running.placement.finish(prompt.tokens, choice.tokens)
            end = prompt.end_turn(choice)
            close = pb.Close(
                request=output.request,
                choice=output.choice,
                accepted=len(choice.tokens),
                tools=end.tools,
                records=self._records.keep(end.records),
            )
            running.session.close_choice(close)
        return delta
