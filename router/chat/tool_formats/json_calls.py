"""Formats in which a call is a JSON object with a name and arguments."""

import re
from collections.abc import Sequence

import orjson

from ..conversation import ReplyRules, Tool
from ..cursor import Reading, ignore
from ..json_schema import arguments_schema, properties_of
from ..lark import LarkWriter, literal, one_of
from ..reply_stream import ReplyStream
from .base import NamedCall, names_of, to_json
from .json_values import JsonReader, read_json
from .marked import MarkedCalls, ReadCalls

# Models use either key, whichever they were trained on.
ARGUMENT_KEYS = ("arguments", "parameters")
_FIRST_KEY = re.compile(r'\{\s*"([^"]*)"')
_ID = "/[A-Za-z0-9]{9}/"
_FREE_REREAD = 1 << 16  # characters


class JsonCalls(MarkedCalls):
    """A subclass sets these fields, which drive writing, reading and the grammar, and `detect`."""

    closer = ""  # ends each call, or their list if they are `grouped`
    gap = ""  # between the JSON and the marker or closer
    separator = ", "  # between calls
    arguments_key = "arguments"
    arguments_marker = ""  # if set, a call is the marker, the name, this, and the JSON arguments
    id_marker = ""  # in that form, this and an id may follow the name
    has_id = False  # an "id" may follow the arguments in a call's object

    @property
    def syntax(self) -> Sequence[str]:
        return *self.markers, self.closer, self.arguments_marker, self.id_marker

    def write(self, calls: Sequence[NamedCall]) -> str:
        marker = "" if self.marker_optional else self.markers[0]
        objects = [{"name": name, self.arguments_key: arguments} for name, arguments in calls]
        return self.separator.join(
            marker + self.gap + to_json(value) + self.gap + self.closer
            for value in ([objects] if self.grouped else objects)
        )

    def call_reader(self, reply: ReplyStream) -> ReadCalls:
        return _CallReader(reply, self).read

    def calls_grammar(self, lark: LarkWriter, rules: ReplyRules) -> str:
        call = lark.rule(one_of(self._call_grammar(lark, tool, rules) for tool in rules.allowed))
        gap, closer = lark.text(self.gap), lark.text(self.gap + self.closer)
        between = lark.text(self.separator)
        if not self.grouped and (self.arguments_marker or self.closer):
            between = f"{closer} {between} {lark.text(self.markers[0])} {gap}"
        calls = f"{call} ({between} {call})*" if rules.parallel else call
        return rf'/[ \n]/? "[" {calls} "]" {closer}' if self.grouped else f"{gap} {calls} {closer}"

    def bare_pattern(self, rules: ReplyRules) -> str:
        if self.grouped:
            return super().bare_pattern(rules)

        def quoted(*strings: str) -> str:
            return one_of(literal(to_json(string)) for string in strings)

        names = [*(tool.name for tool in rules.offered), *rules.aliases]
        named = f'{quoted("name")} SPACE ":" SPACE {quoted(*names)}'
        typed = f'{quoted("type")} SPACE ":" SPACE {quoted("function")}'
        return f'SPACE "{{" SPACE ({named} | {typed} | {quoted(*ARGUMENT_KEYS)}) ANY'

    def _call_grammar(self, lark: LarkWriter, tool: Tool, rules: ReplyRules) -> str:
        arguments = lark.json(arguments_schema(tool, rules))
        names = names_of(tool, rules)
        if self.arguments_marker:
            id_ = f"({lark.text(self.id_marker)} {_ID})?"
            marker = lark.text(self.arguments_marker)
            return f"{one_of(map(literal, names))} {id_} {marker} {arguments}"
        openings = []
        for name in names:
            pieces = ["{", '"name"', ": ", to_json(name), ", ", to_json(self.arguments_key), ": "]
            # The lexer takes the longest match and never goes back. So a call with no marker must
            # be cut up as a JSON answer is, to compete with one, but be one piece to outlast prose.
            openings.append(" ".join(map(literal, pieces if rules.answer else ["".join(pieces)])))
        id_ = rf'(", \"id\": \"" {_ID} "\"")?' if self.has_id else ""
        return f'{one_of(openings)} {arguments} {id_} "}}"'


class _CallReader:
    """Emits a call's name and then its arguments as they arrive, forgiving models' usual slips.

    Until a name has been emitted, the cursor can go back and the text is content after all. What
    has been emitted is never taken back. `marked` says that the format's marker announced a call.

    Going back makes the markers inside a failed call be tried too. Once more text has been read
    again than there is, they are taken for content, or nested ones would take quadratic time.
    """

    def __init__(self, reply: ReplyStream, format: JsonCalls) -> None:
        self._reply, self._cursor, self._format = reply, reply.cursor, format
        self._arguments = JsonReader(reply.cursor, format.markers)
        self._accounted = 0  # text before this position is part of a call
        self._likely = False  # unmarked text has begun to name a tool, or one of its parameters
        self._furthest = self._reread = 0

    def read(self, marker: str) -> Reading[bool]:
        """Reads a run of calls. False if the text is no call; the cursor is then where it was.

        Text that no marker announced is a call only if it names a tool and has arguments.
        """
        cursor, before, marked = self._cursor, self._reply.calls, bool(marker)
        if cursor.position < self._furthest and self._reread > self._furthest + _FREE_REREAD:
            return False
        self._accounted, self._likely = cursor.position, False
        listed = yield from cursor.take("[")
        expected = marked  # a call comes next, however malformed
        while True:
            start = cursor.position
            if not (yield from self._call(marked or self._reply.calls > before)):
                if not self._reply.calls:
                    break
                self._go_back(start)
                if not (yield from self._skip_malformed(expected, listed)):
                    break
            self._accounted, expected = cursor.position, listed
            if not (yield from self._another_follows()):
                break
        self._go_back(self._accounted)
        if self._reply.calls:
            if listed:
                yield from cursor.take("]")
            yield from cursor.take(self._format.closer)
            yield from cursor.skip_space()
        if cursor.cut and (
            marked or self._reply.rules.must_call or self._likely or self._reply.calls
        ):
            cursor.position = cursor.length
            return True
        return bool(self._reply.calls)

    def _go_back(self, position: int) -> None:
        self._furthest = max(self._furthest, self._cursor.position)
        self._reread += self._cursor.position - position
        self._cursor.position = position

    def _another_follows(self) -> Reading[bool]:
        """Skips a separator, forgiving a brace too many or a missing comma."""
        cursor = self._cursor
        while (yield from cursor.take("}")):
            self._accounted = cursor.position
        if (yield from cursor.take(",")) or (yield from cursor.take(";")):
            return True
        if follows := (yield from cursor.take("{")):
            cursor.position -= 1
        return follows

    def _skip_malformed(self, expected: bool, listed: bool) -> Reading[bool]:
        """Drops a broken call that follows a good one. False if the text does not look like one."""
        cursor, format = self._cursor, self._format
        yield from cursor.skip_space()
        is_object = (yield from cursor.peek()) == "{"
        if not (is_object or expected):
            return False
        if listed or (is_object and not format.closer):
            yield from read_json(cursor, ignore)
            cursor.position = max(cursor.position, self._accounted)
            return True
        cursor.position = max(cursor.position, self._accounted)
        ends = [*format.markers, *filter(None, [format.closer])]
        _, end = yield from cursor.until(ends, ignore)
        cursor.position -= len(end) if end.strip() in ends else 0
        return True

    def _call(self, marked: bool) -> Reading[bool]:
        if (yield from self._cursor.take("{")):
            return (yield from self._object(marked))
        return bool(self._format.arguments_marker) and (yield from self._named())

    def _object(self, marked: bool) -> Reading[bool]:
        cursor, before = self._cursor, self._reply.calls
        name, early_arguments = "", None
        others: dict[str, str] = {}  # keys that no format has
        while isinstance(key := _decode((yield from self._value())), str):
            if not (yield from cursor.take(":")):
                break
            if not marked and key not in ("name", "type", *ARGUMENT_KEYS):
                return False
            if key in ARGUMENT_KEYS and name and self._reply.calls == before:
                if not (yield from self._stream_call(name)):
                    return False
            elif (value := (yield from self._field(key))) is None:
                break
            elif key in ARGUMENT_KEYS:
                early_arguments = value
            elif key == "name" and self._reply.calls == before:
                given = _decode(value)
                if not isinstance(given, str) or not (marked or given in self._reply.tools):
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
        if name and marked and self._reply.calls == before:
            self._whole_call(name, _as_arguments(others))
        return self._reply.calls > before

    def _field(self, key: str) -> Reading[str | None]:
        """Reads a key's value, and notes whether it names a tool or a tool's parameter.

        With no marker, only that tells a call from a JSON answer when the token limit cuts it.
        """
        start = self._cursor.position
        value = yield from self._value()
        written = self._cursor.since(start).strip()
        if key == "name" and len(written) > 1:
            self._likely = any(to_json(name).startswith(written) for name in self._reply.tools)
        elif key in ARGUMENT_KEYS and (first := _FIRST_KEY.match(written)):
            offered = self._reply.rules.offered
            self._likely |= any(first[1] in properties_of(tool.parameters) for tool in offered)
        return value

    def _named(self) -> Reading[bool]:
        cursor = self._cursor
        yield from cursor.skip_space()
        name = yield from cursor.word()
        if (yield from cursor.take(self._format.id_marker)):
            yield from cursor.word()
        if not name or not (yield from cursor.take(self._format.arguments_marker)):
            return False
        return (yield from self._stream_call(name))

    def _stream_call(self, name: str) -> Reading[bool]:
        cursor = self._cursor
        yield from cursor.skip_space()
        if (yield from cursor.peek()) != "{":
            if (value := (yield from self._value())) is not None:
                self._whole_call(name, value)
            return value is not None
        self._reply.start_call(name)
        whole = yield from self._arguments.read(self._reply.add_arguments)
        self._accounted = cursor.position
        self._reply.unfinished += not whole
        return whole

    def _whole_call(self, name: str, arguments: str) -> None:
        self._reply.start_call(name)
        # Some models put the JSON in a string, as the API does.
        if isinstance(decoded := _decode(arguments), str):
            arguments = decoded
        self._reply.add_arguments("{}" if arguments.strip() in ("", "null") else arguments)
        self._accounted = self._cursor.position

    def _value(self) -> Reading[str | None]:
        """The next JSON value as it is written, if it is whole."""
        yield from self._cursor.skip_space()
        # Prose must not be read on in search of a value's end.
        if (yield from self._cursor.peek()) not in set('"{[-0123456789tfn'):
            return None
        pieces: list[str] = []
        return "".join(pieces) if (yield from read_json(self._cursor, pieces.append)) else None


def _as_arguments(others: dict[str, str]) -> str:
    """The arguments of a call in which the model misnamed their key, or left it out."""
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
