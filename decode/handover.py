"""Leaves a draining worker's records and pinned conversations with its peers.

Routers only name the peers. All else is decided here, so several routers may do so at once.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..common.record_store import MAX_RECORD_BYTES, MAX_STORE_BYTES, RecordStore
from ..wire import rpc
from ..wire import worker_pb2 as pb
from ..wire.worker_pb2 import Adoption, Peers
from ..worker.worker import WorkerCore
from .conversations import ConversationPinPolicy, ConversationTurn

log = logging.getLogger(__name__)

_OFFER_SECONDS = 5.0  # the wait for a connected router to name a peer
_OTHER_ROUTERS_SECONDS = 0.5  # the further wait, once one router has named no live peer
_DESCRIBE_SECONDS = 3.0
_ADOPT_SECONDS = 60.0
_REPORT_SECONDS = 0.2  # for routers to hear where the pages now are
_AT_ONCE = 8  # a peer reserves pages only between its steps


@dataclass
class _Peer:
    client: rpc.WorkerClient
    format: pb.KvFormat
    room: int  # tokens
    lost: bool = False


class Handover:
    def __init__(
        self, worker: WorkerCore, conversations: ConversationPinPolicy, store: RecordStore
    ) -> None:
        self._worker, self._conversations, self._store = worker, conversations, store
        self._records: deque[pb.Record] | None = None  # still to go, once the drain has begun
        self._tried: set[ConversationTurn] = set()
        self._round: asyncio.Task[None] | None = None
        self._give_up_at = math.inf

    def note(self, records: Iterable[pb.Record]) -> None:
        """A turn has just closed with these records, which a handover under way must send too."""
        if self._records is not None:
            self._records.extend(records)

    def outstanding(self) -> bool:
        """Whether the drain should go on waiting for the handover."""
        if self._round is not None and not self._round.done():
            return True
        if not (self._unsent() or self._untried()) or not self._worker.steps.watchers:
            return False
        self._give_up_within(_OFFER_SECONDS)
        return time.monotonic() < self._give_up_at

    async def offer(self, offered: Peers) -> pb.Empty:
        idle = self._round is None or self._round.done()
        if self._worker.drain.begun.is_set() and idle and (self._unsent() or self._untried()):
            self._round = asyncio.create_task(self._hand_over(offered))
        return pb.Empty()

    def _unsent(self) -> deque[pb.Record]:
        if self._records is None:
            # Half, so that a peer whose store is full keeps the newer half of its own.
            self._records = deque(self._store.newest(MAX_STORE_BYTES // 2))
        return self._records

    def _untried(self) -> list[ConversationTurn]:
        return [turn for turn in self._conversations.pinned() if turn not in self._tried]

    async def _hand_over(self, offered: Peers) -> None:
        clients = [self._worker.resources.connect(address) for address in offered.addresses]
        try:
            peers = [peer for peer in await asyncio.gather(*map(_meet, clients)) if peer]
            if not peers:
                self._give_up_within(_OTHER_ROUTERS_SECONDS)
                return
            records = await self._send_records(peers)
            # Pins favour old conversations, so these go first.
            turns = sorted(self._untried(), key=lambda turn: turn.born)
            self._tried.update(turns)
            alike = [peer for peer in peers if peer.format == self._worker.engine.format]
            queue = iter(turns)
            senders = (self._send_turns(queue, alike, offered.own_address) for _ in range(_AT_ONCE))
            sent = sum(await asyncio.gather(*senders))
            log.info("handed over %d of %d conversations and %d records", sent, len(turns), records)
            await asyncio.sleep(_REPORT_SECONDS)
            self._give_up_at = math.inf
        finally:
            await asyncio.gather(*(client.close() for client in clients))

    def _give_up_within(self, seconds: float) -> None:
        self._give_up_at = min(self._give_up_at, time.monotonic() + seconds)

    async def _send_records(self, peers: list[_Peer]) -> int:
        records, sent = self._unsent(), 0
        while records:
            batch, size = Adoption(), 0
            while records and size < MAX_RECORD_BYTES:
                size += records[0].ByteSize()
                batch.records.append(records.popleft())
            sent += len(batch.records) if await _send(batch, peers) else 0
            peers = [*peers[1:], peers[0]]
        return sent

    async def _send_turns(
        self, turns: Iterator[ConversationTurn], peers: list[_Peer], address: str
    ) -> int:
        sent = 0
        for turn in turns:
            if peers and (conversation := self._conversations.export(turn)):
                by_room = sorted(peers, key=lambda peer: -peer.room)
                by_room[0].room -= self._worker.kv_cache.size_of(len(conversation.tokens))
                sent += await _send(Adoption(conversation=conversation, address=address), by_room)
        return sent


async def _meet(client: rpc.WorkerClient) -> _Peer | None:
    try:
        report = await client.Describe(pb.Empty(), timeout=_DESCRIBE_SECONDS)
    except rpc.CALL_ERRORS:
        return None
    room = report.kv.free + report.kv.cached
    return _Peer(client, report.format, room) if report.phase == pb.READY else None


async def _send(adoption: Adoption, peers: list[_Peer]) -> bool:
    """Offers the adoption to each peer in turn. Returns whether one took it."""
    for peer in (peer for peer in peers if not peer.lost):
        try:
            refusal = (await peer.client.Adopt(adoption, timeout=_ADOPT_SECONDS)).refusal
        except rpc.CALL_ERRORS as error:
            peer.lost, refusal = True, rpc.describe_error(error)
        if not refusal:
            return True
        log.warning("a peer did not take part of the handover: %s", refusal)
    return False
