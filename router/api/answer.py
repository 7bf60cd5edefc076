"""Gathers a whole answer, and writes JSON of any size without ever holding all of it.

An answer may have millions of logprobs. As Python objects they would take gigabytes, and building,
walking or freeing them would stop every stream. So they are kept packed, and become JSON a slice at
a time.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from ...wire import worker_pb2 as pb
from ..chat.conversation import MessageBuilder
from ..requests.prompt import Delta

_SLICE_ITEMS = 128
_PIECE_BYTES = 256 << 10
_HOLE = b"\0"  # JSON never has this byte


class WholeChoice:
    """Joins one choice's deltas, in time and memory linear in them."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._finish: str | None = None
        self._texts: list[str] = []
        self._parts = MessageBuilder()
        self._tokens, self._offsets = array("I"), array("Q")
        self._logprobs = pb.Output().logprobs

    def add(self, delta: Delta) -> None:
        self._texts.append(delta.text)
        self._tokens.extend(delta.tokens)
        self._offsets.extend(delta.offsets)
        self._logprobs.extend(delta.logprobs)
        self._finish = delta.finish
        self._parts.add(delta.parts)

    def joined(self) -> Delta:
        packed = self._tokens, self._offsets, self._logprobs
        return Delta(self._index, "".join(self._texts), self._parts.parts(), *packed, self._finish)


@dataclass(frozen=True)
class _LazyArray:
    item: Callable[[int], Any]
    length: int

    def pieces(self) -> Iterator[bytes]:
        for start in range(0, self.length, _SLICE_ITEMS):
            items = list(map(self.item, range(start, min(start + _SLICE_ITEMS, self.length))))
            yield (b"," if start else b"[") + orjson.dumps(items)[1:-1]
        yield b"]"


def json_array(item: Callable[[int], Any], length: int) -> Sequence[Any] | _LazyArray:
    """The array of `item(0)`, `item(1)`, ... for `json_pieces`. A long one is not built yet."""
    return list(map(item, range(length))) if length <= 8 else _LazyArray(item, length)


def json_pieces(body: Any) -> Iterator[bytes]:
    """`body` as JSON, in pieces that each take a bounded time to make."""
    arrays: list[_LazyArray] = []

    def leave_hole(lazy: _LazyArray) -> orjson.Fragment:
        arrays.append(lazy)
        return orjson.Fragment(_HOLE)

    text = orjson.dumps(body, leave_hole, orjson.OPT_PASSTHROUGH_DATACLASS)
    if not arrays:
        yield text
        return
    first, *rest = text.split(_HOLE)
    pending = bytearray(first)
    for lazy, after in zip(arrays, rest, strict=True):
        for piece in lazy.pieces():
            pending += piece
            if len(pending) >= _PIECE_BYTES:
                yield bytes(pending)
                pending.clear()
        pending += after
    yield bytes(pending)
