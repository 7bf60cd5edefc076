"""Reads one JSON value as it arrives, mending the slips that models make inside strings."""

import re
from collections.abc import Sequence

from ..cursor import WINDOW, Cursor, Emit, Reading
from .base import to_json

_STRUCTURE = re.compile(r'[][{}",<]')
_ESCAPES, _HEX = '"\\/bfnrt', "0123456789abcdefABCDEF"
_AFTER_STRING = ("", ",", ":", "}", "]", "<")


def escaped(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return to_json(text)[1:-1]


class JsonReader:
    """Reads the JSON values of one reply. Valid JSON is emitted as it is written.

    Outside strings only brackets are checked: the rest is for the client to tell the model. A
    string that proves to be broken ends at the first of the `breaks` in it, such as the marker of
    the next call, and the cursor is left there. So text is withheld from a break to the next quote.
    """

    def __init__(self, cursor: Cursor, breaks: Sequence[str] = ()) -> None:
        self._cursor, self._breaks = cursor, breaks
        starts = re.escape("".join(marker[0] for marker in breaks))
        self._special = re.compile(rf'["\\\x00-\x1f{starts}]')
        self._unclosed = 0  # no string closes between the last break and this position

    def read(self, emit: Emit) -> Reading[bool]:
        """Emits a value, and returns whether it was whole."""
        cursor, depth = self._cursor, 0
        while (yield from cursor.peek()):
            start, window = cursor.position, cursor.at(cursor.position, WINDOW)
            sign, end = "", len(window)
            for found in _STRUCTURE.finditer(window):
                if found[0] == "<" or (not depth and found[0] in ",}]"):
                    emit(cursor.advance_to(start + found.start()))
                    return not depth
                depth += (found[0] in "{[") - (found[0] in "}]")
                if found[0] == '"' or not depth:
                    sign, end = found[0], found.end()
                    break
            emit(cursor.advance_to(start + end))
            if sign == '"' and not (yield from self._read_string(emit, depth > 0)):
                return False
            if sign and not depth:
                return True
        return False

    def _read_string(self, emit: Emit, nested: bool) -> Reading[bool]:
        cursor, write = self._cursor, emit
        first_break: int | None = None
        withheld: list[str] = []
        while True:
            character = yield from self._copy_plain(write)
            if character and first_break is None and (yield from self._is_at_break(character)):
                if cursor.position < self._unclosed:
                    return False
                first_break, write = cursor.position, withheld.append
            cursor.position += len(character)
            if character == "\\":
                write((yield from _read_escape(cursor)))
            elif character not in ('"', ""):
                write(escaped(character))
            elif character and (not nested or (yield from cursor.after_space()) in _AFTER_STRING):
                emit("".join(withheld) + '"')
                return True
            elif first_break is not None:
                self._unclosed, cursor.position = cursor.position, first_break
                return False
            elif character:  # a stray quote
                emit('\\"')
            else:
                return False

    def _is_at_break(self, character: str) -> Reading[bool]:
        for marker in self._breaks:
            if marker[0] == character and (yield from self._cursor.comes_next(marker)):
                return True
        return False

    def _copy_plain(self, emit: Emit) -> Reading[str]:
        """Emits the text before the next special character. Returns that, or nothing at the end."""
        cursor = self._cursor
        while (yield from cursor.peek()):
            window = cursor.at(cursor.position, WINDOW)
            found = self._special.search(window)
            emit(cursor.advance_to(cursor.position + (found.start() if found else len(window))))
            if found:
                return found[0]
        return ""


def read_json(cursor: Cursor, emit: Emit) -> Reading[bool]:
    """Reads a value that nothing breaks."""
    return JsonReader(cursor).read(emit)


def _read_escape(cursor: Cursor) -> Reading[str]:
    """The escape after a backslash. If there is none, the backslash stands for itself."""
    start, kind = cursor.position, (yield from cursor.peek())
    cursor.position += len(kind)
    is_valid = kind in _ESCAPES or kind == "u"
    for _ in range(4 if kind == "u" else 0):
        if not (is_valid := (digit := (yield from cursor.peek())) in _HEX):
            break
        cursor.position += len(digit)
    if not is_valid:
        cursor.position = start
    return "\\" + (cursor.since(start) if is_valid else "\\")
