"""The router's connection to one worker address, across restarts of the worker there."""

import asyncio
import contextlib
import logging
from typing import Literal, NoReturn

from ..wire import rpc
from ..wire import worker_pb2 as pb
from .session import Session
from .worker_view import CacheView, LoadView

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.1, 1.0
_SILENCE_SECONDS = 10.0

State = Literal["ready", "unreachable", "incompatible"]


class Link:
    def __init__(self, role: str, address: str, config_digest: str) -> None:
        self.role = role
        self.address = address
        self.state: State = "unreachable"
        self.problem = ""
        self.report = pb.Report()
        self.cache, self.load = CacheView(), LoadView()
        self._config_digest = config_digest
        self.client = rpc.WorkerClient(address)
        self._session: Session | None = None
        # The ready ranks of its expert-parallel worker, itself included. The cluster keeps it.
        self.group: list[Link] = [self]

    @property
    def ready(self) -> bool:
        return self.state == "ready"

    def session(self) -> Session:
        if self._session is None or self._session.ended:
            self._session = Session(self.client.generate(), self.report.id, self._on_lost)
        return self._session

    async def watch(self) -> NoReturn:
        retry = _FIRST_RETRY_SECONDS
        while True:
            problem = await self._follow_updates()
            retry = _FIRST_RETRY_SECONDS if self.ready else min(2 * retry, _LONGEST_RETRY_SECONDS)
            self._on_lost(problem)
            await asyncio.sleep(retry)

    async def refresh(self, seconds: float) -> None:
        """Get a report now, not with the next update."""
        self._accept(await self.client.describe(seconds))

    async def _follow_updates(self) -> str:
        """Returns why they stopped."""
        call, cache = self.client.watch(), CacheView()
        try:
            while True:
                async with asyncio.timeout(_SILENCE_SECONDS):
                    update = await call.read()
                if not isinstance(update, pb.Update):
                    return "it stopped"
                self.cache = cache  # the call's first update lists every page
                cache.apply(update)
                self._accept(update.report)
        except rpc.CALL_ERRORS as error:
            return rpc.describe_error(error)
        finally:
            call.cancel()

    def _accept(self, report: pb.Report) -> None:
        self.report, self.load.reported = report, report.load
        if report.role != self.role:
            self._become("incompatible", f"it is a {report.role} worker")
        elif report.config_digest != self._config_digest:
            self._become("incompatible", "its model's config.json differs from the router's")
        else:
            self._become("ready", "")

    def fail_requests(self, problem: str) -> None:
        if self._session is not None:
            self._session.end(problem)

    async def close(self) -> None:
        with contextlib.suppress(*rpc.CALL_ERRORS):
            await self.client.close()

    def _on_lost(self, problem: str) -> None:
        self._become("unreachable", problem)

    def _become(self, state: State, problem: str) -> None:
        if state != self.state or (problem and not self.problem):
            level, cause = (logging.WARNING, f": {problem}") if problem else (logging.DEBUG, "")
            log.log(level, "the %s worker at %s is %s%s", self.role, self.address, state, cause)
        self.state, self.problem = state, problem
        if not self.ready:
            self.fail_requests(problem)
