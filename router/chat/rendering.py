"""Renders a conversation into segments, with stored replies in place of their text.

A template is a program, so the only way to learn where it puts a message is to run it on marked
text. It is also run on the plain text, which proves that the marks changed nothing.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from .conversation import Call, Conversation, Message
from .dialect import Dialect
from .segments import Segment, StoredIds, TemplateText, UserText
from .tool_layout import Mark

_OPEN, _CLOSE, _REPLY = "o", "c", "r"


@dataclass(frozen=True, slots=True)
class StoredReply:
    # The template text that its prompt ended with. Many templates open a past reply otherwise
    # than a new one: with a space, or without an empty thought.
    lead: str
    tokens: Sequence[int]


@dataclass(frozen=True)
class Rendering:
    segments: list[Segment]
    restored: Mapping[int, StoredReply]  # by the message's index
    lead: str | None  # of the next reply; None if that could not be put back


def render(
    dialect: Dialect, conversation: Conversation, stored: Mapping[int, StoredReply], now: datetime
) -> Rendering:
    nonce = secrets.token_hex(12)  # no client can guess it, and no filter escapes it
    messages = list(conversation.messages)
    for index in stored:
        messages[index] = _stand_in(dialect, messages[index], nonce + _REPLY)
    with_stand_ins = replace(conversation, messages=messages)

    def run(mark: Mark) -> str:
        arranged, variables = dialect.layout.arrange(with_stand_ins, mark)
        return dialect.template.render(arranged, conversation.add_generation_prompt, variables, now)

    def mark(text: str) -> str:
        """Space stays outside, where a template can trim it."""
        if text == nonce + _REPLY:
            return text
        start = len(text) - len(text.lstrip())
        end = max(len(text.rstrip()), start)
        return f"{text[:start]}{nonce}{_OPEN}{text[start:end]}{nonce}{_CLOSE}{text[end:]}"

    plain, marked = run(str), run(mark)
    if marked.replace(nonce + _OPEN, "").replace(nonce + _CLOSE, "") == plain:
        replies = [(stored[index], bool(messages[index].calls)) for index in sorted(stored)]
        if segments := _split(dialect, marked.split(nonce), replies):
            last = segments[-1]
            assert isinstance(last, TemplateText)
            return Rendering(segments, stored, last.text)
    if stored:
        return render(dialect, conversation, {}, now)
    return Rendering([TemplateText(plain)], {}, None)


def _stand_in(dialect: Dialect, message: Message, anchor: str) -> Message:
    # A template that writes calls may also check that a result follows one.
    if message.calls and dialect.layout.writes_calls:
        return Message("assistant", calls=(Call(message.calls[0].id, anchor, "{}"),))
    return Message("assistant", anchor)


def _split(
    dialect: Dialect, pieces: list[str], replies: list[tuple[StoredReply, bool]]
) -> list[Segment] | None:
    """None if the template lost or repeated a mark."""
    kinds = "".join(piece[:1] for piece in pieces[1:])
    if kinds.replace(_OPEN + _CLOSE, "") != _REPLY * len(replies):
        return None
    segments: list[Segment] = [TemplateText(pieces[0])]
    waiting = iter(replies)
    for kind, text in ((piece[0], piece[1:]) for piece in pieces[1:]):
        if kind != _REPLY:
            segments.append(UserText(text) if kind == _OPEN else TemplateText(text))
            continue
        reply, is_call = next(waiting)
        end = min((at for token in dialect.end_tokens if (at := text.find(token)) >= 0), default=-1)
        if is_call and end < 0:
            return None
        # Before the end token is the rest of the stand-in's call, or padding.
        if is_call or (end > 0 and text[:end].isspace()):
            text = text[end:]
        segments[-1:] = [TemplateText(reply.lead), StoredIds(reply.tokens), TemplateText(text)]
    return segments
