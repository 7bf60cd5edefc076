"""Turns a conversation into token ids, in three steps.

1. `disguise_markers` hides the special tokens that a client typed, so that they stay plain text.
2. `render` runs the chat template, and splits its output into template text, client text and
   stored replies. A template is a program, so the only way to learn where it puts a message is to
   run it on marked text. It is also run on the plain text, to prove that the marks change nothing.
3. `encode_segments` tokenizes the text, and puts in the stored replies' ids as they were sampled.
"""

import contextlib
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache

from ...common.errors import RequestError
from ..limits import ContextOverflow, check_text
from ..text.chat_template import OverBudget
from ..text.markers import MarkerSet
from ..text.tokenizer import Piece, Tokenizer
from .chat_format import ChatFormat
from .conversation import Call, Conversation, Message, Tool
from .layout import Mark, Marks, ToolLayout
from .reasoning import ReasoningFormat
from .tool_formats.base import to_json

_OPEN, _CLOSE, _REPLY = "o", "c", "r"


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


@dataclass(frozen=True, slots=True)
class StoredReply:
    # The template text that the reply's prompt ended with. Many templates open a past reply
    # differently from a new one: with a space, or without empty reasoning tags.
    lead: str
    tokens: Sequence[int]


@dataclass(frozen=True)
class Rendering:
    segments: list[Segment]
    restored: Mapping[int, StoredReply]  # by the message's index
    lead: str | None  # the next reply's `StoredReply.lead`; None if it could not be restored


def render(
    chat_format: ChatFormat,
    conversation: Conversation,
    stored: Mapping[int, StoredReply],
    now: datetime,
) -> Rendering:
    """If the template fails on tools or calls, they are written as text."""
    layout, end_texts = chat_format.layout, chat_format.end_texts
    try:
        return _render(layout, end_texts, conversation, stored, now)
    except RequestError as error:
        has_tools = conversation.tools or any(message.calls for message in conversation.messages)
        if has_tools and not isinstance(error.__cause__, OverBudget):
            for plainer in layout.fallbacks():
                with contextlib.suppress(RequestError):
                    return _render(plainer, end_texts, conversation, stored, now)
        raise


def _render(
    layout: ToolLayout,
    end_texts: Sequence[str],
    conversation: Conversation,
    stored: Mapping[int, StoredReply],
    now: datetime,
) -> Rendering:
    nonce = secrets.token_hex(12)  # no client can guess it, and no filter escapes it

    def run(mark: Mark) -> str:
        return layout.render(conversation, Marks(mark, nonce + _REPLY, stored), now)

    def mark(text: str) -> str:
        """Wraps a client's text in marks. Its outer space stays outside, for templates to trim."""
        start = len(text) - len(text.lstrip())
        end = max(len(text.rstrip()), start)
        return f"{text[:start]}{nonce}{_OPEN}{text[start:end]}{nonce}{_CLOSE}{text[end:]}"

    plain, marked = run(str), run(mark)
    if marked.replace(nonce + _OPEN, "").replace(nonce + _CLOSE, "") == plain:
        messages, writes_calls = conversation.messages, layout.writes_calls
        replies = [(stored[i], writes_calls and bool(messages[i].calls)) for i in sorted(stored)]
        if segments := _split(end_texts, marked.split(nonce), replies):
            last = segments[-1]
            assert isinstance(last, TemplateText)
            return Rendering(segments, stored, last.text)
    if stored:
        return _render(layout, end_texts, conversation, {}, now)
    return Rendering([TemplateText(plain)], {}, None)


def keep_as_rendered(
    chat_format: ChatFormat,
    conversation: Conversation,
    rendering: Rendering,
    indices: Collection[int],
    now: datetime,
) -> Rendering | None:
    """Makes stored replies of the text that `rendering` has for the replies at `indices`.

    Each is all lead and no ids. Its text is found by rendering again with a gap in its place.
    """
    gap = StoredReply(secrets.token_hex(12), ())
    stored = {**rendering.restored, **dict.fromkeys(indices, gap)}
    gapped = render(chat_format, conversation, stored, now)
    whole, rest = (
        "".join(s.text for s in each.segments if not isinstance(s, StoredIds))
        for each in (rendering, gapped)
    )
    first, *afters = rest.split(gap.lead)
    if len(afters) != len(indices) or not whole.startswith(first):
        return None
    start = len(first)
    for index, after in zip(sorted(indices), afters, strict=True):
        if (end := whole.find(after, start)) < 0:
            return None
        stored[index], start = StoredReply(whole[start:end], ()), end + len(after)
    return render(chat_format, conversation, stored, now)


def _split(
    end_texts: Sequence[str], pieces: list[str], replies: list[tuple[StoredReply, bool]]
) -> list[Segment] | None:
    """Makes segments of the text between marks. None if the template lost or repeated a mark."""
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
        end = min((at for token in end_texts if (at := text.find(token)) >= 0), default=-1)
        if is_call and end < 0:
            return None
        # Before the end token is the rest of the stand-in's call, or padding.
        if is_call or (end > 0 and text[:end].isspace()):
            text = text[end:]
        segments[-1:] = [TemplateText(reply.lead), StoredIds(reply.tokens), TemplateText(text)]
    return segments


class _PieceBuilder:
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
        raise ContextOverflow("messages", most)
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
        # The template decides which end token follows a reply, if any. That costs no reuse, since
        # a reply's last token was never computed.
        if reply and reply[-1] in end_tokens:
            del tokens[after_reply - 1]
    return tokens


def _runs(segments: Sequence[Segment], tokenizer: Tokenizer, cache_salt: str) -> list[list[Piece]]:
    runs = [_PieceBuilder(cache_salt)]
    cuts_in = cache(lambda text: [*tokenizer.cuts_in(text)])  # a template repeats itself
    for segment in segments:
        if isinstance(segment, StoredIds):
            runs.append(_PieceBuilder(cache_salt))
            continue
        for text, disguised in tokenizer.markers.reveal(segment.text):
            typed, done = disguised or isinstance(segment, UserText), 0
            for cut in () if typed else cuts_in(text):
                runs[-1].add(text[done:cut], typed)
                runs[-1].cut()
                done = cut
            runs[-1].add(text[done:], typed)
    return [run.cut() for run in runs]


def disguise_markers(
    conversation: Conversation, markers: MarkerSet, tags: ReasoningFormat | None
) -> Conversation:
    # Templates look for these tags in a past reply, to drop its reasoning.
    tags_kept = (tags.opener, tags.closer) if tags else ()
    return replace(
        conversation,
        messages=[_message(message, markers, tags_kept) for message in conversation.messages],
        prefill=conversation.prefill and _message(conversation.prefill, markers, tags_kept),
        tools=[_tool(tool, markers) for tool in conversation.tools],
        template_variables=markers.disguise_json(conversation.template_variables),
    )


def _message(message: Message, markers: MarkerSet, tags_kept: Collection[str]) -> Message:
    return Message(
        message.role,
        markers.disguise(message.content, but=tags_kept if message.role == "assistant" else ()),
        markers.disguise(message.reasoning),
        tuple(_call(call, markers) for call in message.calls),
        message.name and markers.disguise(message.name, is_label=True),
        message.call_id and markers.disguise(message.call_id),
    )


def _call(call: Call, markers: MarkerSet) -> Call:
    # Parsed first, since JSON can spell a marker with escapes.
    parsed = call.parsed_arguments()
    disguised = markers.disguise_json(parsed)
    arguments = call.arguments if disguised == parsed else to_json(disguised)
    return Call(markers.disguise(call.id), markers.disguise(call.name), arguments)


def _tool(tool: Tool, markers: MarkerSet) -> Tool:
    return replace(
        tool,
        name=markers.disguise(tool.name),
        description=markers.disguise(tool.description),
        parameters=markers.disguise_json(tool.parameters),
    )
