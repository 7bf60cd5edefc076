"""Moves KV pages from other workers' caches into this one's, on one transfer thread."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from ..wire import worker_pb2 as pb
from .agent import Agent, PendingRead, TransferError
from .pages import Pages

log = logging.getLogger(__name__)

READ_SECONDS = 10.0  # the deadline of one read
_POLL_SECONDS = 0.0002
_IDLE_POLL_SECONDS = 1.0
_IDLE_PEER_SECONDS = 300.0


class PageHolder(Protocol):
    """Keeps held pages from being reused. `KVCacheManager` is one."""

    def hold(self, pages: list[int]) -> None: ...
    def unhold(self, pages: list[int]) -> None: ...


@dataclass
class _Peer:
    """A worker that this one reads from. Only the transfer thread touches it."""

    source: pb.Source
    staging: Pages | None = None  # from the start of a read until it is scattered
    used_at: float = 0.0
    reading: tuple[PendingRead, Future[None]] | None = None
    # Pulls take turns, so at most one live read waits behind an abandoned one.
    next: tuple[Sequence[int], Future[None]] | None = None


@dataclass
class _PeerLock:
    """Makes the pulls from one peer take turns with its staging buffer."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    count: int = 0  # of the pulls that have it or wait for it


class Transport:
    """Pulls pages with NIXL, whose reads cannot be cancelled and may never end.

    So no read goes straight into the KV cache. A pull is cut into parts, and for each part:
    1. NIXL reads it into a staging buffer that is lent to that peer.
    2. If the read ends in time and the pull is still wanted, the target pages are held, the buffer
       is scattered into them, and they and the buffer are released.

    `pull` and `serving` are called on the event loop. One transfer thread makes all calls to NIXL,
    and polls quickly only while a read or a lease is open.

    Invariants:
    - A stuck read strands one staging buffer. It never strands a page, or delays another peer.
    - A staging buffer has at most one read in flight, even one that was given up on.
    - A target page is written only while it is held, so a cancelled pull may free its pages at
      once.
    """

    def __init__(self, agent: Agent, pool: Pages, holder: PageHolder) -> None:
        self.source = agent.source
        self._agent, self._pool, self._holder = agent, pool, holder
        self._staging_pages = max(1, pool.staging_bytes // pool.page_bytes)
        self._locks: dict[str, _PeerLock] = {}
        self._peers: dict[str, _Peer] = {}
        self._spare_staging: list[Pages] = []
        self._serving = 0
        # Not a SimpleQueue: on Python 3.11 its `get` can miss a short timeout and wait for ever.
        self._jobs: queue.Queue[tuple[Callable[[Future[None]], None], Future[None]] | None]
        self._jobs = queue.Queue()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="transfer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._jobs.put(None)
        self._thread.join()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """A context in which peers' reads are served promptly. Enter it for each lease."""
        self._serving += 1
        self._jobs.put(None)
        try:
            yield
        finally:
            self._serving -= 1

    async def pull(self, source: pb.Source, pages: Sequence[int], targets: list[int]) -> None:
        """Copy the source's `pages` to the pages `targets`. Raises TransferError."""
        users = self._locks.setdefault(source.agent, _PeerLock())
        users.count += 1
        try:
            for start in range(0, len(targets), self._staging_pages):
                part = slice(start, start + self._staging_pages)
                async with users.lock:
                    await self._read(source, pages[part])
                    await self._scatter(source, targets[part])
        finally:
            users.count -= 1
            if users.count == 0:
                del self._locks[source.agent]

    async def _read(self, source: pb.Source, pages: Sequence[int]) -> None:
        try:
            async with asyncio.timeout(READ_SECONDS):
                await self._submit(lambda done: self._start_read(source, pages, done))
        except TimeoutError as error:
            raise TransferError(f"a read took over {READ_SECONDS:g} s") from error

    async def _scatter(self, source: pb.Source, targets: list[int]) -> None:
        def copy(done: Future[None]) -> None:
            peer = self._peers[source.agent]
            assert peer.staging is not None
            self._pool.scatter(peer.staging, targets)
            self._release_staging(peer)
            done.set_result(None)

        self._holder.hold(targets)
        copying = self._submit(copy)
        copying.add_done_callback(lambda _: self._holder.unhold(targets))
        await asyncio.shield(copying)

    def _submit(self, job: Callable[[Future[None]], None]) -> asyncio.Future[None]:
        done: Future[None] = Future()
        self._jobs.put((job, done))
        return asyncio.wrap_future(done)

    # What follows runs on the transfer thread.

    def _work(self) -> None:
        self._pool.attach()
        while not self._closed:
            recent = time.monotonic() - READ_SECONDS  # a stuck read is not worth a busy core
            busy = self._serving or any(
                peer.reading and peer.used_at > recent for peer in self._peers.values()
            )
            with contextlib.suppress(queue.Empty):
                item = self._jobs.get(timeout=_POLL_SECONDS if busy else _IDLE_POLL_SECONDS)
                if item is not None and item[1].set_running_or_notify_cancel():
                    job, done = item
                    with _failing(done):
                        job(done)
            try:
                self._agent.progress()
            except Exception as error:
                log.debug("NIXL progress failed: %s", error)
            for peer in list(self._peers.values()):
                self._tend(peer)

    def _start_read(self, source: pb.Source, pages: Sequence[int], done: Future[None]) -> None:
        peer = self._peers.get(source.agent) or self._connect(source)
        # A read that was given up on may still be writing to the staging buffer.
        if peer.reading:
            if time.monotonic() - peer.used_at > READ_SECONDS:
                raise TransferError("an earlier read from this worker has not ended")
            peer.next = (pages, done)
            return
        peer.used_at = time.monotonic()
        try:
            if peer.staging is None:
                peer.staging = self._take_staging()
            peer.reading = (self._agent.start_read(source, pages, peer.staging), done)
        except Exception:
            self._disconnect(peer)
            raise

    def _tend(self, peer: _Peer) -> None:
        """Finish the peer's read if it has ended and start its next, or drop an idle peer."""
        if peer.reading is None:
            if time.monotonic() - peer.used_at > _IDLE_PEER_SECONDS:
                self._disconnect(peer)
            return
        read, done = peer.reading
        with _failing(done):
            try:
                if not self._agent.is_done(read):
                    return
            except Exception:
                self._disconnect(peer)
                raise
            done.set_result(None)
        peer.reading = None
        if waiting := peer.next:
            peer.next = None
            with _failing(waiting[1]):
                self._start_read(peer.source, *waiting)

    def _take_staging(self) -> Pages:
        if self._spare_staging:
            return self._spare_staging.pop()
        staging = self._pool.staging(self._staging_pages)
        self._agent.register(staging)
        return staging

    def _release_staging(self, peer: _Peer) -> None:
        if peer.staging is not None:
            self._spare_staging.append(peer.staging)
            peer.staging = None

    def _connect(self, source: pb.Source) -> _Peer:
        self._agent.connect(source)
        peer = self._peers[source.agent] = _Peer(source)
        return peer

    def _disconnect(self, peer: _Peer) -> None:
        del self._peers[peer.source.agent]
        self._release_staging(peer)
        with contextlib.suppress(Exception):  # NIXL has already forgotten a peer that died
            self._agent.disconnect(peer.source)


@contextlib.contextmanager
def _failing(done: Future[None]) -> Iterator[None]:
    """A context that turns any error into a TransferError on `done`."""
    try:
        yield
    except Exception as error:  # NIXL's errors share no base class
        done.set_exception(TransferError(str(error)))
