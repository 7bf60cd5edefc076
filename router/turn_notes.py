"""Notes left on decode workers, by which routers learn where each other's turns ended.

Reports of cached pages come too late for a client that answers at once, and do not tell a
conversation from a shared prefix.
"""

import struct
import time
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from ..wire import worker_pb2 as pb
from ..wire.pages import PAGE_TOKENS
from .link import Link
from .pool import Pool
from .records import recall

_KEY = b"turn end 1 "  # then the hash of the turn's full pages
_HEAD = struct.Struct("<QB")  # when it was written, in ns, and how many tokens follow those pages
_MOST_ASKED = 8
# The pages of a turn this recent may be unreported. Those of an older one may be evicted.
_RECENT_NS = 2 * 10**9


class TurnNotes:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        # A turn is continued once. Further prompts that start with it only share a prefix.
        self._used: OrderedDict[bytes, None] = OrderedDict()

    def write(self, chain: Sequence[bytes], tokens: Sequence[int]) -> pb.Record:
        page, rest = divmod(len(tokens), PAGE_TOKENS)
        note = _HEAD.pack(time.time_ns(), rest) + _packed(tokens[page * PAGE_TOKENS :])
        self._use(note)
        return pb.Record(key=_KEY + chain[page], value=note)

    async def find(
        self, chain: Sequence[bytes], prompt: Sequence[int], decoders: Pool
    ) -> tuple[int, str] | None:
        """The length and worker of the longest turn of another router that `prompt` extends."""
        held = np.atleast_1d(decoders.held(lambda link: chain))
        places = np.argsort(-held, kind="stable")[:_MOST_ASKED]
        asked, first = [decoders.links[p] for p in places], int(held[places[0]]) // PAGE_TOKENS
        pages = {_KEY + chain[page]: page for page in range(first, len(chain))}
        found: list[tuple[int, int, Link, bytes]] = []
        for link, record in await recall(asked, list(pages)):
            written, rest = _HEAD.unpack_from(record.value)
            start = pages[record.key] * PAGE_TOKENS
            matches = record.value[_HEAD.size :] == _packed(prompt[start : start + rest])
            if matches and start + rest < len(prompt) and record.value not in self._used:
                found.append((start + rest, written, link, record.value))
        if not found:
            return None
        length, written, link, note = max(found, key=lambda entry: entry[:2])
        self._use(note)
        if abs(time.time_ns() - written) < _RECENT_NS:
            link.cache.expect(chain[: length // PAGE_TOKENS + 1]).computed()
        return length, link.report.id

    def _use(self, note: bytes) -> None:
        self._used[note] = None
        if len(self._used) > self._capacity:
            self._used.popitem(last=False)


def _packed(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)
