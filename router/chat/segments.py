"""A rendered prompt, in pieces that remember where they came from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..request_limits import check_text, far_over_context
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
    """The text between two stored replies."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.typed: list[tuple[int, int]] = []  # the spans that came from the client
        self._length = 0

    def add(self, text: str, typed: bool) -> None:
        if typed and text:
            self.typed.append((self._length, self._length + len(text)))
        self.pieces.append(text)
        self._length += len(text)


def encode_segments(
    segments: Sequence[Segment], tokenizer: Tokenizer, end_tokens: Collection[int], most: int
) -> list[int]:
    """Text is tokenized in the longest runs possible, since a token may span two segments.

    A prompt that is far over `most` tokens is refused before it is all tokenized.
    """
    runs, replies = [_Run()], []
    for segment in segments:
        if isinstance(segment, StoredIds):
            replies.append(segment.tokens)
            runs.append(_Run())
        else:
            for text, disguised in tokenizer.markers.reveal(segment.text):
                runs[-1].add(text, disguised or isinstance(segment, UserText))
    texts = ["".join(run.pieces) for run in runs]
    check_text(sum(map(len, texts)), "messages")
    if tokenizer.is_far_over(most, "".join(texts)):
        raise far_over_context("messages", most)
    tokens, *later = map(tokenizer.encode_template, texts, (run.typed for run in runs))
    for reply, following in zip(replies, later, strict=True):
        # The template decides whether a turn has an end token, and the model which one.
        if reply and reply[-1] in end_tokens:
            if following and following[0] in end_tokens:
                following = following[1:]
            else:
                reply = reply[:-1]
        tokens += [*reply, *following]
    return tokens
