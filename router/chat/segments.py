"""A rendered prompt, in pieces that remember where they came from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

from ..request_limits import check_text, far_over_context
from ..text.piece_cache import Piece
from ..text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class TemplateText:
    """What the template wrote. A client's string in it has its markers disguised."""

    text: str


@dataclass(frozen=True, slots=True)
class UserText:
    """Text that the client sent, in any role. No marker in it counts."""

    text: str


@dataclass(frozen=True, slots=True)
class StoredIds:
    """A reply as it was sampled."""

    tokens: Sequence[int]


Segment = TemplateText | UserText | StoredIds


class _Run:
    """The text between two stored replies, in pieces that can be tokenized apart."""

    def __init__(self, cache_salt: str) -> None:
        self._cache_salt, self._pieces = cache_salt, list[Piece]()
        self._texts: list[str] = []
        self._typed: list[tuple[int, int]] = []  # the spans that came from the client
        self._length = 0

    def add(self, text: str, typed: bool) -> None:
        if typed and text:
            self._typed.append((self._length, self._length + len(text)))
        self._texts.append(text)
        self._length += len(text)

    def cut(self) -> list[Piece]:
        """Ends a piece, and returns all so far."""
        if self._length:
            self._pieces.append(Piece(self._cache_salt, "".join(self._texts), tuple(self._typed)))
            self._texts, self._typed, self._length = [], [], 0
        return self._pieces


def encode_segments(
    segments: Sequence[Segment],
    tokenizer: Tokenizer,
    end_tokens: Collection[int],
    most: int,
    cache_salt: str,
) -> list[int]:
    """Text is cut only where no token can span the cut, and each piece is tokenized once.

    A prompt that is far over `most` tokens is refused before it is all tokenized.
    """
    runs = _runs(segments, tokenizer, cache_salt)
    check_text(sum(len(piece.text) for run in runs for piece in run), "messages")
    distinct = dict.fromkeys(piece for run in runs for piece in run)
    known = {piece: tokenizer.pieces.get(piece) for piece in distinct}
    new = [piece for piece, tokens in known.items() if tokens is None]
    if tokenizer.is_far_over(most, "".join(piece.text for piece in new)):
        raise far_over_context("messages", most)
    for piece in new:
        known[piece] = encoded = tokenizer.encode_template(piece.text, piece.typed)
        tokenizer.pieces.put(piece, encoded)
    replies = [segment.tokens for segment in segments if isinstance(segment, StoredIds)]
    tokens: list[int] = []
    for reply, run in zip([(), *replies], runs, strict=True):
        tokens += reply
        after_reply = len(tokens)
        for piece in run:
            tokens += known[piece] or ()
        # The template decides whether a turn has an end token, and the model which one.
        if reply and reply[-1] in end_tokens:
            has_own = len(tokens) > after_reply and tokens[after_reply] in end_tokens
            del tokens[after_reply if has_own else after_reply - 1]
    return tokens


def _runs(segments: Sequence[Segment], tokenizer: Tokenizer, cache_salt: str) -> list[list[Piece]]:
    runs = [_Run(cache_salt)]
    cuts_in = cache(lambda text: [*tokenizer.cuts_in(text)])  # a template repeats itself
    for segment in segments:
        if isinstance(segment, StoredIds):
            runs.append(_Run(cache_salt))
            continue
        for text, disguised in tokenizer.markers.reveal(segment.text):
            typed, done = disguised or isinstance(segment, UserText), 0
            for cut in () if typed else cuts_in(text):
                runs[-1].add(text[done:cut], typed)
                runs[-1].cut()
                done = cut
            runs[-1].add(text[done:], typed)
    return [run.cut() for run in runs]
