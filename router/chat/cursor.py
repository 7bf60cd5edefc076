"""A cursor over text that is still arriving, for streaming parsers.

A reader is a generator that yields when it needs more text. It never sees where one piece ended
and the next began, so its result cannot depend on that.
"""

import io
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Emit = Callable[[str], None]

WINDOW = 256  # a search copies this many characters at a time, however many are unread


class Cursor:
    """Appending is O(1), and each reader takes time in proportion to the text that it passes."""

    def __init__(self) -> None:
        self._text = io.StringIO(newline="")
        self.length = self.position = 0
        self.ended = False
        self.cut = False  # the text ended at the token limit

    def append(self, text: str) -> None:
        self._text.seek(self.length)
        self.length += self._text.write(text)

    def at(self, start: int, count: int) -> str:
        self._text.seek(start)
        return self._text.read(count)

    def since(self, start: int) -> str:
        return self.at(start, self.position - start)

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.position == self.length and not self.ended:
            yield
        return self.at(self.position, 1)

    def skip_space(self) -> Reading[None]:
        while (yield from self.peek()).isspace():
            self.position += 1

    def take(self, literal: str) -> Reading[bool]:
        """Moves past any space and `literal`, if that comes next."""
        start = self.position
        yield from self.skip_space()
        while (coming := self.at(self.position, len(literal))) != literal:
            if self.ended or not literal.startswith(coming):
                self.position = start
                return False
            yield
        self.position += len(literal)
        return True

    def take_words(self, frame: str) -> Reading[bool]:
        """Moves past `frame` if that comes next, with any space or none where it has some."""
        start = self.position
        for word in frame.split():
            if not (yield from self.take(word)):
                self.position = start
                return False
        return True

    def comes_next(self, frame: str) -> Reading[bool]:
        start = self.position
        comes = yield from self.take_words(frame)
        self.position = start
        return comes

    def after_space(self) -> Reading[str]:
        """The next character that is not space, or nothing at the end. The cursor stays."""
        start = self.position
        yield from self.skip_space()
        character, self.position = self.at(self.position, 1), start
        return character

    def word(self) -> Reading[str]:
        start = self.position
        while (next_ := (yield from self.peek())) and (next_.isalnum() or next_ in "_-.:/"):
            self.position += 1
        return self.since(start)

    def rest(self) -> str:
        """Consumes all the text that has arrived."""
        return self.advance_to(self.length)

    def until(self, markers: Sequence[str], emit: Emit) -> Reading[tuple[bool, str]]:
        """Emits the text before a marker. Returns whether one came, and what was not emitted:
        the marker with the space before it, or at the end what might have become that.
        """
        size = WINDOW + max(map(len, markers))
        scan = self.position  # there is only space between the position and here
        while True:
            window = self.at(scan, size)
            is_last = scan + len(window) == self.length
            found = [(start, start + len(m)) for m in markers if (start := window.find(m)) >= 0]
            start, end = min(found or [(_possible_start(window, m), len(window)) for m in markers])
            if certain := len(window[:start].rstrip()):
                emit(self.advance_to(scan + certain))
            if found or (is_last and self.ended):
                return bool(found), self.advance_to(scan + end)
            scan += start
            if is_last:
                yield

    def advance_to(self, position: int) -> str:
        start, self.position = self.position, position
        return self.since(start)


def ignore(text: str) -> None:
    """The `Emit` for text that is skipped."""


def _possible_start(text: str, marker: str) -> int:
    """Where the longest end of `text` that could grow into `marker` begins."""
    start = max(len(text) - len(marker) + 1, 0)
    while (start := text.find(marker[0], start)) >= 0:
        if marker.startswith(text[start:]):
            return start
        start += 1
    return len(text)
