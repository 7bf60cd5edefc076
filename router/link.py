"""The router's connection to one worker address, across restarts of the worker there."""

import asyncio
import contextlib
import logging
from typing import Literal, NoReturn

from ..wire import rpc
from ..wire import worker_pb2 as pb
from .session import Session

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_RETRY_SECONDS = 0.1
_ANSWER_SECONDS = 10.0

State = Literal["ready", "unreachable", "incompatible"]


class Link:
    def __init__(self, role: str, address: str, config_digest: str) -> None:
        self.role = role
        self.address = address
        self.state: State = "unreachable"
        self.problem = ""
        self.report = pb.Report()
        self._config_digest = config_digest
        self._client = rpc.WorkerClient(address)
        self._session: Session | None = None

    @property
    def ready(self) -> bool:
        return self.state == "ready"

    def session(self) -> Session:
        if self._session is None or self._session.ended:
            self._session = Session(self._client.generate(), self.report.id, self._on_lost)
        return self._session

    async def watch(self) -> NoReturn:
        retry = _RETRY_SECONDS
        while True:
            try:
                await self.refresh(_ANSWER_SECONDS)
            except rpc.CALL_ERRORS as error:
                self._on_lost(rpc.describe_error(error))
            retry = _RETRY_SECONDS if self.ready else min(2 * retry, _POLL_SECONDS)
            await asyncio.sleep(_POLL_SECONDS if self.ready else retry)

    async def refresh(self, seconds: float) -> None:
        self.report = report = await self._client.describe(seconds)
        if report.role != self.role:
            self._become("incompatible", f"it is a {report.role} worker")
        elif report.config_digest != self._config_digest:
            self._become("incompatible", "its model's config.json differs from the router's")
        else:
            self._become("ready", "")

    async def close(self) -> None:
        if self._session is not None:
            self._session.end("the router is stopping")
        with contextlib.suppress(*rpc.CALL_ERRORS):
            await self._client.close()

    def _on_lost(self, problem: str) -> None:
        self._become("unreachable", problem)

    def _become(self, state: State, problem: str) -> None:
        if state != self.state or (problem and not self.problem):
            level, cause = (logging.WARNING, f": {problem}") if problem else (logging.DEBUG, "")
            log.log(level, "the %s worker at %s is %s%s", self.role, self.address, state, cause)
        self.state, self.problem = state, problem
        if not self.ready and self._session is not None:
            self._session.end(problem)
