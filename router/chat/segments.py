"""A rendered prompt, in pieces that remember where they came from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class TemplateText:
    text: str


@dataclass(frozen=True, slots=True)
class UserText:
    """Text that the client sent, in any role."""

    text: str


@dataclass(frozen=True, slots=True)
class StoredIds:
    """A reply as it was sampled."""

    tokens: Sequence[int]


Segment = TemplateText | UserText | StoredIds


async def encode_segments(
    segments: Sequence[Segment], tokenizer: Tokenizer, end_tokens: Collection[int]
) -> list[int]:
    """Text is tokenized in the longest runs possible, since a token may span two segments."""
    runs: list[list[str]] = [[]]
    replies = []
    for segment in segments:
        if isinstance(segment, StoredIds):
            replies.append(segment.tokens)
            runs.append([])
        else:
            runs[-1].append(segment.text)
    # The template writes the special tokens itself.
    tokens, *later = await tokenizer.encode_each(list(map("".join, runs)), add_special_tokens=False)
    for reply, following in zip(replies, later, strict=True):
        # The template decides whether a turn has an end token, and the model which one.
        if reply and reply[-1] in end_tokens:
            if following and following[0] in end_tokens:
                following = following[1:]
            else:
                reply = reply[:-1]
        tokens += [*reply, *following]
    return tokens
