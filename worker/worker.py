"""The state of a running worker, whichever service it offers."""

import os
import secrets
from collections.abc import Sequence

from ..kvtransfer.agent import Agent
from ..kvtransfer.transport import Transport
from ..wire import worker_pb2 as pb
from ..wire.errors import RequestError
from .loading import Engine
from .pulls import Puller
from .step_loop import StepLoop

_MAX_WAITING = 8192


class Worker:
    def __init__(self, role: str, engine: Engine, loopback: bool) -> None:
        # NIXL refuses a restarted peer under its old name, and its pages are gone anyway.
        self.id = f"{role}-{secrets.token_hex(4)}"
        self.role = role
        self.engine = engine
        self.steps = StepLoop(engine.runner.execute, len(engine.pages), engine.settings)
        self.transport = Transport(Agent(self.id, engine.pages, loopback), engine.pages, self.steps)
        self.puller = Puller(self.transport, engine.format)

    def check_admissible(self, prompt: Sequence[int], new_tokens: int) -> None:
        """Refuse what could never run, or would have to wait behind too much."""
        if not prompt or max(prompt) >= self.engine.vocabulary:
            raise RequestError("the prompt is empty or has a token outside the model's vocabulary")
        if len(prompt) + new_tokens > self.engine.max_model_len:
            raise RequestError(
                f"{len(prompt) + new_tokens} tokens exceed the {self.engine.max_model_len} that "
                f"{self.id} holds",
                code="context_length_exceeded",
            )
        if len(self.steps.scheduler.waiting) >= _MAX_WAITING:
            raise RequestError(f"{self.id} has a full queue", status=429, code="overloaded")

    def report(self) -> pb.Report:
        scheduler = self.steps.scheduler
        return pb.Report(
            id=self.id,
            role=self.role,
            pid=os.getpid(),
            backend=self.engine.kernels.name,
            config_digest=self.engine.config_digest,
            format=self.engine.format,
            max_model_len=self.engine.max_model_len,
            kv=scheduler.pool.usage(),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            tokens_computed=scheduler.tokens_computed,
            tokens_pulled=self.puller.tokens_pulled,
            preemptions=scheduler.preemptions,
        )
