"""One request on a decode worker, from its prompt's KV to the last token of every choice."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from ..engine.request import Event, Failed, Progress, Request, Reserved, Revoked, State
from ..kvtransfer.agent import TransferError
from ..wire import worker_pb2 as pb
from ..wire.errors import RequestError
from ..wire.pages import root_hash
from ..worker.worker import Worker

log = logging.getLogger(__name__)


class Generation:
    """Choice 0 obtains the prompt's KV. The others start after it, and find that in the cache."""

    def __init__(self, worker: Worker, start: pb.Start, send: Callable[[pb.Output], None]) -> None:
        sampling = start.sampling
        worker.check_admissible(start.prompt, sampling.max_tokens)
        if max([0, *sampling.logit_bias, *sampling.stop_token_ids]) >= worker.engine.vocabulary:
            raise RequestError("logit_bias or stop_token_ids has a token outside the vocabulary")
        self._worker, self._start, self._send = worker, start, send
        self._prompt = list(start.prompt)
        self._root = root_hash(worker.engine.format, start.cache_salt)
        self._choices: dict[int, Request] = {}
        self._prompt_done = False
        self._pull: asyncio.Task[None] | None = None
        self._remote = False
        # Logprobs of the prompt need its logits, which only this worker makes.
        remote = bool(start.prefill_address) and not sampling.prompt_logprobs
        self._first = self._add(0, sampling, remote)

    @property
    def done(self) -> bool:
        return not self._choices

    def cancel(self, choice: int | None = None) -> None:
        """Stop one choice, or all."""
        for index in list(self._choices) if choice is None else [choice]:
            if request := self._choices.pop(index, None):
                if request is self._first:
                    self._stop_pull()
                self._worker.steps.close(request)

    def _add(self, choice: int, sampling: pb.Sampling, remote: bool = False) -> Request:
        request = Request(self._prompt, self._root, sampling, choice=choice, remote=remote)
        self._choices[choice] = request
        self._worker.steps.add(request, partial(self._on_event, request))
        return request

    def _on_event(self, request: Request, event: Event) -> None:
        match event:
            case Reserved():
                self._pull = asyncio.create_task(self._prefill_remotely(request))
            case Revoked():
                self._stop_pull()
            case Progress():
                self._on_progress(request, event)
            case Failed(message):
                self.cancel()
                failure = pb.Failure(status=500, code="engine_error", message=message)
                self._send(pb.Output(request=self._start.request, failure=failure))

    def _on_progress(self, request: Request, progress: Progress) -> None:
        output = pb.Output(
            request=self._start.request,
            choice=request.choice,
            tokens=progress.tokens,
            logprobs=progress.scores,
            finish=progress.finish,
            cached_tokens=self._first.cached_tokens,
            remote=self._remote,
        )
        if not self._prompt_done:
            self._prompt_done = True
            output.prompt_logprobs.extend(request.prompt_scores)
            sampling = pb.Sampling()
            sampling.CopyFrom(self._start.sampling)
            sampling.prompt_logprobs = False
            for choice in range(1, self._start.choices):
                self._add(choice, sampling)
        if progress.finish:
            self.cancel(request.choice)
        self._send(output)

    async def _prefill_remotely(self, request: Request) -> None:
        # The last token is left for this worker: its logits give the first generated token.
        address, computed = self._start.prefill_address, len(request.prompt) - 1
        try:
            cached = await self._worker.puller.pull(
                address, request, computed, self._start.cache_salt
            )
        except Exception as error:  # a transfer is only an optimisation
            unexpected = not isinstance(error, TransferError)
            log.warning(
                "prefill on %s failed, computing here: %s", address, error, exc_info=unexpected
            )
            computed = request.computed
        else:
            self._remote, request.cached_tokens = True, cached
        if request.state is State.RESERVED:  # gRPC can turn a cancellation into an error
            self._worker.steps.resume(request, computed)

    def _stop_pull(self) -> None:
        if self._pull is not None:
            self._pull.cancel()
