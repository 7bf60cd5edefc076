"""Reads the tool calls that follow a marker, and streams their arguments."""

import secrets
from collections.abc import Callable

import orjson

from .conversation import Rules
from .cursor import Cursor, Reading
from .formats import MISTRAL_ARGUMENTS, MISTRAL_CALL_ID, CallFormat, to_json
from .parts import Arguments, CallStart, Part

# Models mix these up, whichever they were trained on.
ARGUMENT_KEYS = ("arguments", "parameters")


class CallReader:
    def __init__(
        self, cursor: Cursor, format: CallFormat, rules: Rules, emit: Callable[[Part], None]
    ) -> None:
        self.count = 0
        self.unfinished = 0  # calls whose arguments never closed
        self._cursor, self._format, self._emit = cursor, format, emit
        self._names = {tool.name for tool in rules.offered}
        self._must_call = rules.must_call
        self._accounted = 0  # text before this position is part of a call
        self._likely = False  # that what is being read is a call

    def read(self, marked: bool) -> Reading[bool]:
        """False if the text is no call after all; the cursor is then where it was.

        Text that no marker announced is a call only if it names a tool and has arguments.
        """
        cursor, before = self._cursor, self.count
        self._accounted, self._likely = cursor.position, marked or self._must_call
        listed = yield from cursor.take("[")
        while (yield from self._call(marked or self.count > before)):
            self._accounted = cursor.position
            if not ((yield from cursor.take(",")) or (yield from cursor.take(";"))):
                break
        cursor.position = self._accounted
        if self.count > before:
            if listed:
                yield from cursor.take("]")
            yield from cursor.take(self._format.closer)
            yield from cursor.skip_space()
        if cursor.cut and self._likely:
            cursor.position = len(cursor.text)
            return True
        return self.count > before

    def _call(self, marked: bool) -> Reading[bool]:
        if (yield from self._cursor.take("{")):
            return (yield from self._object(marked))
        return bool(self._format.arguments_marker) and (yield from self._named())

    def _object(self, marked: bool) -> Reading[bool]:
        cursor, before = self._cursor, self.count
        name, early_arguments = "", None
        others: dict[str, str] = {}  # keys that no format has
        while isinstance(key := _decode((yield from self._value())), str):
            if not (yield from cursor.take(":")):
                break
            if not marked and key not in ("name", "type", *ARGUMENT_KEYS):
                return False
            self._likely = True
            if key in ARGUMENT_KEYS and name and self.count == before:
                if not (yield from self._stream_call(name)):
                    return False
            elif (value := (yield from self._value())) is None:
                break
            elif key in ARGUMENT_KEYS:
                early_arguments = value
            elif key == "name" and self.count == before:
                given = _decode(value)
                if not isinstance(given, str) or not (marked or given in self._names):
                    return False
                name = given
                if name and early_arguments is not None:
                    self._whole_call(name, early_arguments)
            elif key not in ("name", "type", "id"):
                others[key] = value
            if not (yield from cursor.take(",")):
                break
        if not (yield from cursor.take("}")):
            return False
        if name and marked and self.count == before:
            self._whole_call(name, _as_arguments(others))
        return self.count > before

    def _named(self) -> Reading[bool]:
        cursor = self._cursor
        yield from cursor.skip_space()
        name = yield from cursor.word()
        if (yield from cursor.take(MISTRAL_CALL_ID)):
            yield from cursor.word()
        if not name or not (yield from cursor.take(MISTRAL_ARGUMENTS)):
            return False
        return (yield from self._stream_call(name))

    def _stream_call(self, name: str) -> Reading[bool]:
        cursor = self._cursor
        yield from cursor.skip_space()
        if (yield from cursor.peek()) != "{":
            if (value := (yield from self._value())) is not None:
                self._whole_call(name, value)
            return value is not None
        self._start(name)
        whole = yield from cursor.json_value(self._add_arguments)
        self._accounted = cursor.position
        self.unfinished += not whole
        return whole

    def _whole_call(self, name: str, arguments: str) -> None:
        self._start(name)
        # Some models put the JSON in a string, as the API does.
        if isinstance(decoded := _decode(arguments), str):
            arguments = decoded
        self._add_arguments("{}" if arguments.strip() in ("", "null") else arguments)
        self._accounted = self._cursor.position

    def _start(self, name: str) -> None:
        self._emit(CallStart(self.count, f"call_{secrets.token_hex(12)}", name))
        self.count += 1

    def _add_arguments(self, text: str) -> None:
        if text:
            self._emit(Arguments(self.count - 1, text))

    def _value(self) -> Reading[str | None]:
        """The next JSON value as it is written, if it is whole."""
        yield from self._cursor.skip_space()
        # Prose must not be read on in search of a value's end.
        if (yield from self._cursor.peek()) not in set('"{[-0123456789tfn'):
            return None
        pieces: list[str] = []
        return "".join(pieces) if (yield from self._cursor.json_value(pieces.append)) else None


def _as_arguments(others: dict[str, str]) -> str:
    """A model that misnames the arguments' key, or leaves it out, still means them."""
    match list(others.items()):
        case [("args" | "input" | "params", value)] if value.startswith("{"):
            return value
        case pairs:
            return "{" + ", ".join(f"{to_json(key)}: {value}" for key, value in pairs) + "}"


def _decode(text: str | None) -> object:
    try:
        return orjson.loads(text or "")
    except orjson.JSONDecodeError:
        return None
