"""Splits a reply into reasoning, content and tool calls, the same however its text arrives."""

from .call_reader import CallReader
from .conversation import Message, Rules
from .cursor import Cursor, Reading
from .formats import CallFormat, ThoughtFormat
from .parts import Content, Joined, Part, Reasoning

# At the token limit, this much of a marker is taken for a call: "<tool", but not "<t".
_TELLING_CHARACTERS = 5


class ReplyParser:
    def __init__(
        self, calls: CallFormat, rules: Rules, thoughts: ThoughtFormat | None, thinking: bool
    ) -> None:
        """The reply starts out `thinking` if the prompt has opened a thought."""
        self.thinking = thinking
        self._format, self._rules, self._thoughts = calls, rules, thoughts
        self._cursor = Cursor()
        self._parts: list[Part] = []  # not yet given
        self._given = Joined()
        self._calls = CallReader(self._cursor, calls, rules, self._parts.append)
        self._reading = self._read()
        self._is_plain = False  # all that is still to come is content
        self._awaited: set[str] = set()  # how a call could start, while content is being read

    @property
    def called(self) -> bool:
        """Whether the reply has calls, and all of them whole."""
        return bool(self._calls.count) and not self._calls.unfinished

    def add(self, text: str) -> list[Part]:
        if not self._is_plain:
            self._cursor.text += text
            # Nearly every token is prose in which no marker starts, and need not wake the reader.
            if not self._awaited or (prose := self._cursor.free_of(self._awaited)) is None:
                return self._advance()
            text = prose
        if not text:
            return []
        self._given.content.append(text)
        return [Content(text)]

    def finish(self, cut: bool) -> list[Part]:
        self._cursor.ended, self._cursor.cut = True, cut
        return self._advance()

    def message(self) -> Message:
        return self._given.message()

    def _advance(self) -> list[Part]:
        next(self._reading, None)
        parts = self._parts.copy()
        self._parts.clear()
        self._given.add(parts)
        return parts

    def _read(self) -> Reading[None]:
        if self._thoughts:
            yield from self._read_thought(self._thoughts)
        if self._rules.allowed:
            yield from self._read_content_and_calls()
        else:
            self._add_content(self._cursor.rest())
            self._is_plain = True

    def _read_thought(self, thoughts: ThoughtFormat) -> Reading[None]:
        cursor = self._cursor
        if (yield from cursor.take(thoughts.opener)) or self.thinking:
            self.thinking = True
            yield from cursor.skip_space()
            closed, held = yield from cursor.until([thoughts.closer], self._add_reasoning)
            self._add_reasoning("" if closed else held.rstrip())
            self.thinking = False
            yield from cursor.skip_space()

    def _read_content_and_calls(self) -> Reading[None]:
        cursor, start = self._cursor, self._cursor.position
        if self._format.bare and (yield from cursor.take(self._format.bare)):
            cursor.position = start
            yield from self._calls.read(marked=False)
        while True:
            self._awaited = {marker[0] for marker in self._format.markers}
            found, held = yield from cursor.until(self._format.markers, self._add_content)
            self._awaited = set()
            if not found:
                break
            if not (yield from self._calls.read(marked=True)):
                self._add_content(held)
        expected = self._rules.must_call or self._calls.count
        call_was_next = expected or len(held.strip()) >= _TELLING_CHARACTERS
        self._add_content("" if cursor.cut and call_was_next else held)

    def _add_content(self, text: str) -> None:
        if text:
            self._parts.append(Content(text))

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._parts.append(Reasoning(text))
