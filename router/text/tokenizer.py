"""The checkpoint's tokenizer.json, run by the `tokenizers` library exactly as it is written."""

import json
import re
import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import tokenizers

from ...common.checkpoint import Checkpoint
from ...common.errors import StartupError
from .literal import LiteralEncoder
from .markers import MarkerSet, looks_like_a_marker

# A text of over this many characters for each token allowed, or in all, is first counted in slices.
_SUSPECT_CHARACTERS, _MOST_UNCOUNTED = 6, 1 << 20
_SLICE_CHARACTERS = 1 << 15
_CUT_TOKENS = 32  # far more tokens than a cut between two slices adds
_LONG_DECODE = 4096  # tokens
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PIECE_CACHE_BYTES = 64 << 20  # about five million tokens
_ENTRY_BYTES, _SPAN_BYTES, _TOKEN_BYTES = 500, 130, 8  # what Python's objects take


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the rest from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {
        chr(256 + index): byte for index, byte in enumerate(others)
    }


_BYTE_OF = _byte_alphabet()


def _cuts(added: Collection[tokenizers.AddedToken], markers: Collection[str]) -> frozenset[str]:
    """The markers at whose start the library always splits a text, before it does anything else."""
    if any(token.single_word for token in added):  # matching it looks at the text across a cut
        return frozenset()
    # A marker is no safe cut if the end of another added token could overlap its start.
    ends = {token.content[at:] for token in added for at in range(1, len(token.content))}
    firsts = {marker[0] for marker in markers}
    overlapping = tuple(end for end in ends if end[0] in firsts)
    return frozenset(
        token.content
        for token in added
        if not (token.lstrip or token.normalized or token.content[0].isspace())
        and not token.content.startswith(overlapping)
        and not any(end.startswith(token.content) for end in overlapping)
    ).intersection(markers)


class _WholeTexts(dict[int, str]):
    """What each token adds after any whole character, or nothing if that depends on its neighbours.

    It is filled as tokens come, and only for a decoder that does nothing but join bytes.
    """

    def __init__(self, inner: tokenizers.Tokenizer | None) -> None:
        self._inner = inner

    def __missing__(self, token: int) -> str:
        text = self._inner.decode([token], skip_special_tokens=False) if self._inner else ""
        self[token] = "" if "\N{REPLACEMENT CHARACTER}" in text else text
        return self[token]


class Piece(NamedTuple):
    """A stretch of a prompt that can be tokenized alone. `typed` are the spans from the client.

    The salt is part of it because a cache hit shows in the time to the first token.
    """

    cache_salt: str
    text: str
    typed: tuple[tuple[int, int], ...]


class PieceCache:
    """An LRU cache of pieces' ids, so that a later turn tokenizes only what is new. Thread-safe."""

    def __init__(self, most_bytes: int = _PIECE_CACHE_BYTES) -> None:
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


class Tokenizer:
    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        # Some checkpoints were saved with the truncation and padding of their training.
        inner.no_truncation()
        inner.no_padding()
        self._inner = inner
        self.size: int = inner.get_vocab_size()
        added = inner.get_added_tokens_decoder()
        self._added = {id_: token.content for id_, token in added.items()}
        self.added: dict[str, int] = {token.content: id_ for id_, token in added.items()}
        self.special: frozenset[int] = frozenset(i for i, token in added.items() if token.special)
        markers = {
            i: t.content for i, t in added.items() if t.special or looks_like_a_marker(t.content)
        }
        self.markers, self._marker_ids = MarkerSet(markers.values()), frozenset(markers)
        self.marker_ids: dict[str, int] = {text: id_ for id_, text in markers.items()}
        self._literal = LiteralEncoder(inner, self._marker_ids)
        self._cuts = _cuts(added.values(), markers.values())
        self.pieces = PieceCache()
        decoder = json.loads(inner.decoder.__getstate__()) if inner.decoder else {}
        kinds = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self._byte_level, self._byte_fallback = "ByteLevel" in kinds, "ByteFallback" in kinds
        self.whole_texts = _WholeTexts(inner if kinds == {"ByteLevel"} else None)

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "Tokenizer":
        path = checkpoint.folder / "tokenizer.json"
        if not path.is_file():
            advice = ""
            if "istral" in str(checkpoint.config.get("model_type")):
                advice = (
                    ", and Mistral's tekken.json is not read. Put this model's tokenizer.json, "
                    "tokenizer_config.json and chat template, from a release of it for "
                    "transformers, in a folder with its weights, and serve that folder"
                )
            raise StartupError(f"{checkpoint.name} has no tokenizer.json{advice}")
        try:
            return cls(tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig")))
        except Exception as error:  # the library raises nothing more specific
            raise StartupError(f"cannot read {path}: {error}") from error

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Of the ways to encode, this one releases the GIL and skips the offsets.
        encodings = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encodings[0].ids)

    def encode_template(self, text: str, typed: Sequence[tuple[int, int]]) -> list[int]:
        """Encodes rendered text. A marker in any of the sorted `typed` spans stays text."""
        counted: list[tuple[int, int]] = []
        any_typed = False
        for start, end in self.markers.find(text):
            if text[start:end] not in self.added or (counted and start < counted[-1][1]):
                continue
            after = bisect_right(typed, start, key=lambda span: span[1])
            if after < len(typed) and typed[after][0] < end:
                any_typed = True
            else:
                counted.append((start, end))
        if not any_typed:
            tokens = self.encode(text)
            # A normalizer can make a marker out of other characters.
            if sum(token in self._marker_ids for token in tokens) <= len(counted):
                return tokens
        return self._literal.encode(text, counted)

    def cuts_in(self, text: str) -> Iterator[int]:
        """The places at which `text` can be split without changing its tokens."""
        return (start for start, end in self.markers.find(text) if text[start:end] in self._cuts)

    def is_far_over(self, most: int, text: str) -> bool:
        """Cheaply detects a text of far more than `most` tokens. False does not mean it fits."""
        if len(text) <= min(_SUSPECT_CHARACTERS * most, _MOST_UNCOUNTED):
            return False
        # An added token that is cut falls apart, into its bytes at worst.
        count, cut = 0, _CUT_TOKENS + max((len(token.encode()) for token in self.added), default=0)
        for start in range(0, len(text), _SLICE_CHARACTERS):
            count += len(self.encode(text[start : start + _SLICE_CHARACTERS])) - cut
            if count > most:
                return True
        return False

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        if len(tokens) < _LONG_DECODE:
            return str(self._inner.decode(tokens, skip_special_tokens=skip_special_tokens))
        # Unlike `decode`, `decode_batch` releases the GIL.
        return str(self._inner.decode_batch([tokens], skip_special_tokens=skip_special_tokens)[0])

    def id_of(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(token)
        return found

    def piece(self, token: int) -> str:
        """The vocabulary's own spelling. Models pad their vocabulary with ids that have none."""
        return self._inner.id_to_token(token) or ""

    def bytes_of(self, token: int) -> bytes:
        """What the token adds to a text, which need not be whole characters."""
        if token in self._added:
            return str(self._added[token]).encode()
        piece = self.piece(token)
        if self._byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
