"""Reads one JSON value as it arrives, mending the slips that models make inside strings."""

import re
from collections.abc import Sequence

from ..cursor import WINDOW, Cursor, Emit, Reading
from .base import to_json

_STRUCTURE, _IN_STRING = re.compile(r'[][{}",<]'), re.compile(r'["\\\x00-\x1f]')
_ESCAPES, _HEX = '"\\/bfnrt', "0123456789abcdefABCDEF"
_AFTER_STRING = ("", ",", ":", "}", "]", "<")


def escaped(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return to_json(text)[1:-1]


def read_json(cursor: Cursor, emit: Emit, breaks: Sequence[str] = ()) -> Reading[bool]:
    """Emits a value, and returns whether it was whole. Valid JSON is emitted as it is written.

    Outside strings only brackets are checked: the rest is for the client to tell the model. A
    string that proves to be broken ends at the first of the `breaks` in it, such as the marker of
    the next call, and the cursor is left there.
    """
    depth = 0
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
        if sign == '"' and not (yield from _read_string(cursor, emit, depth > 0, breaks)):
            return False
        if sign and not depth:
            return True
    return False


def _read_string(cursor: Cursor, emit: Emit, nested: bool, breaks: Sequence[str]) -> Reading[bool]:
    unsearched = cursor.position
    while True:
        character = yield from _copy_plain(cursor, emit)
        cursor.position += len(character)
        if character == "\\":
            emit((yield from _read_escape(cursor)))
        elif character not in ('"', ""):
            emit(escaped(character))
        elif character and (not nested or (yield from cursor.after_space()) in _AFTER_STRING):
            emit('"')
            return True
        else:  # a stray quote, or the end
            passed = cursor.since(unsearched)
            if found := [at for marker in breaks if (at := passed.find(marker)) >= 0]:
                cursor.position = unsearched + min(found)
            if found or not character:
                return False
            emit('\\"')
            unsearched = cursor.position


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


def _copy_plain(cursor: Cursor, emit: Emit) -> Reading[str]:
    """Emits the text before the next special character, and returns that, or nothing at the end."""
    while (yield from cursor.peek()):
        window = cursor.at(cursor.position, WINDOW)
        found = _IN_STRING.search(window)
        emit(cursor.advance_to(cursor.position + (found.start() if found else len(window))))
        if found:
            return found[0]
    return ""
