"""Splits a reply into reasoning, content and tool calls, the same however its text arrives."""

from ..text.stop_strings import StopStrings
from .conversation import MessageBuilder, Part, ReplyRules, ReplyStart, merge_parts
from .reasoning import ReasoningFormat
from .reply_stream import ReplyStream
from .tool_formats.base import ToolFormat


class ReplyParser:
    """Feeds text to a format's reader, which holds back whatever could still become a marker.

    So no part is ever taken back.
    """

    def __init__(
        self,
        format: ToolFormat,
        rules: ReplyRules,
        tags: ReasoningFormat | None,
        start: ReplyStart,
        stops: StopStrings,
    ) -> None:
        self.stream = ReplyStream(rules, tags, start, stops)
        self.given = MessageBuilder()  # all the parts that have been returned
        self._reading = format.read_reply(self.stream)

    @property
    def called(self) -> bool:
        """Whether the reply has a whole call."""
        return self.stream.calls > self.stream.unfinished

    def add(self, text: str) -> list[Part]:
        stream = self.stream
        if not stream.is_plain:
            cursor = stream.cursor
            # Nearly every token is prose in which no marker starts, and need not wake the reader.
            is_idle = stream.awaited and cursor.position == cursor.length
            if not (is_idle and stream.awaited.isdisjoint(text)) or text[-1:].isspace():
                cursor.append(text)
                next(self._reading, None)
                return self._take_parts()
        stream.bypassed += len(text)
        stream.add_content(text)
        return self._take_parts()

    def finish(self, cut: bool) -> list[Part]:
        cursor = self.stream.cursor
        cursor.ended, cursor.cut = True, cut
        next(self._reading, None)
        self.stream.end_content()
        return self._take_parts()

    def _take_parts(self) -> list[Part]:
        parts, self.stream.parts = self.stream.parts, []
        if len(parts) > 1:  # so that a token's text makes one chunk
            parts = merge_parts(parts)
        self.given.add(parts)
        return parts
