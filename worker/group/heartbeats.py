"""Carries each rank's state to the others, at once when it changes, and notices silence."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence

import grpc

from ...wire import group_pb2 as pb
from ...wire import rpc

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 0.5
_RETRY_SECONDS = 0.1
_CALL_SECONDS = 1.0
_REFUSALS = 2


class Heartbeats:
    def __init__(
        self,
        own: pb.Presence,
        seeds: Sequence[str],
        timeout: float,
        hear: Callable[[pb.Presence], None],
        lose: Callable[[str], None],
    ) -> None:
        self.own, self.timeout, self.hear, self.lose = own, timeout, hear, lose
        self._seeds = set(seeds) - {own.member.address}
        self._peers: dict[str, _Peer] = {}

    def follow(self, addresses: set[str]) -> None:
        """Seeds are always called, since a restarted rank 0 knows of nobody."""
        addresses = addresses | self._seeds
        for address in self._peers.keys() - addresses:
            self._peers.pop(address).task.cancel()
        for address in addresses - self._peers.keys():
            self._peers[address] = _Peer(address, self)

    def announce(self) -> None:
        self.own.sequence += 1
        for peer in self._peers.values():
            peer.news.set()

    def called_by(self, address: str, stranger: bool) -> None:
        if peer := self._peers.get(address):
            peer.silence = 0.0
            if stranger:
                peer.refusals = None


class _Peer:
    def __init__(self, address: str, heartbeats: Heartbeats) -> None:
        self.news = asyncio.Event()
        self.silence = 0.0
        self._address, self._heartbeats = address, heartbeats
        # Counted only once it has answered: until then our connection may just be backing off.
        self.refusals: int | None = None
        self._problem = ""
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        client = rpc.WorkerClient(self._address)
        try:
            while True:
                self.news.clear()
                started = time.monotonic()
                try:
                    other = await client.call(
                        "Meet", self._heartbeats.own, pb.Presence, _CALL_SECONDS
                    )
                except rpc.CALL_ERRORS as error:
                    await asyncio.sleep(_PERIOD_SECONDS if self._problem else _RETRY_SECONDS)
                    self._miss(error, time.monotonic() - started)
                    continue
                self.silence, self.refusals, self._problem = 0.0, 0, ""
                self._heartbeats.hear(other)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_PERIOD_SECONDS):
                        await self.news.wait()
        finally:
            await client.close()

    def _miss(self, error: BaseException, seconds: float) -> None:
        # A call that outlasted its own deadline shows that this process was the one stopped.
        self.silence += min(seconds, _CALL_SECONDS + _PERIOD_SECONDS)
        code = error.code() if isinstance(error, grpc.aio.AioRpcError) else None
        refused = code is not grpc.StatusCode.DEADLINE_EXCEEDED
        if self.refusals is not None:
            self.refusals = self.refusals + 1 if refused else 0
        if (self.refusals or 0) >= _REFUSALS or self.silence >= self._heartbeats.timeout:
            problem = rpc.describe_error(error) if refused else "no answer in time"
            if problem != self._problem:
                log.info("the rank at %s is not there: %s", self._address, problem)
            self._problem = problem
            self._heartbeats.lose(self._address)
