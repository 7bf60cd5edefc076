"""Remembers the ids of the pieces of prompts, so that a later turn tokenizes only what is new."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

MOST_BYTES = 64 << 20  # about five million tokens
_ENTRY_BYTES, _SPAN_BYTES, _TOKEN_BYTES = 500, 130, 8  # Python's own


class Piece(NamedTuple):
    """All that its ids depend on, and the salt: a hit shows in the time to the first token."""

    cache_salt: str
    text: str
    typed: tuple[tuple[int, int], ...]


class PieceCache:
    """Any thread may use it."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._room, self._largest = most_bytes, most_bytes // 8
        self._tokens: OrderedDict[Piece, tuple[int, ...]] = OrderedDict()  # least recent first
        self._ids: dict[int, int] = {}  # one object for each id, which all pieces share
        self._lock = threading.Lock()

    def get(self, piece: Piece) -> Sequence[int] | None:
        with self._lock:
            if (tokens := self._tokens.get(piece)) is not None:
                self._tokens.move_to_end(piece)
            return tokens

    def put(self, piece: Piece, tokens: Sequence[int]) -> None:
        if (size := _size(piece, tokens)) > self._largest:
            return
        shared = tuple(map(self._ids.setdefault, tokens, tokens))
        with self._lock:
            if piece not in self._tokens:
                self._tokens[piece] = shared
                self._room -= size
            while self._room < 0:
                self._room += _size(*self._tokens.popitem(last=False))


def _size(piece: Piece, tokens: Sequence[int]) -> int:
    texts = sum(len(text) * (1 if text.isascii() else 4) for text in (piece.cache_salt, piece.text))
    return _ENTRY_BYTES + texts + _SPAN_BYTES * len(piece.typed) + _TOKEN_BYTES * len(tokens)
