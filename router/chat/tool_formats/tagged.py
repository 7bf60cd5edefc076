"""Formats that put each argument between tags. Strings are not quoted, so types need the schema."""

from collections.abc import Container, Sequence
from typing import Any

from ..conversation import Schema
from ..cursor import Cursor, Emit, Reading
from ..json_schema import Json, is_enforced
from ..lark import LarkWriter, literal, one_of, regex
from ..reply_stream import ReplyStream
from .alternatives import Alternatives
from .base import as_object, to_json
from .framed import FramedCalls, ReadArguments
from .json_values import escaped, read_json
from .unquoted import members_of, refuse_empty, string_terminal
from .value_types import ALL_TYPES, Parameters, ValueTypes

_PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}


class TaggedCalls(FramedCalls):
    """An argument is: `before_key`, its name, `after_key`, its value, `after_value`."""

    before_key: str
    after_key: str
    after_value: str

    @property
    def syntax(self) -> Sequence[str]:
        return *super().syntax, self.before_key, self.after_key, self.after_value

    def write_arguments(self, arguments: Any) -> str:
        return "".join(
            self.before_key
            + key
            + self.after_key
            + (value if isinstance(value, str) else to_json(value))
            + self.after_value
            for key, value in as_object(arguments).items()
        )

    def arguments_follow(self, cursor: Cursor) -> Reading[bool]:
        return (yield from cursor.comes_next(self.before_key)) or (
            yield from cursor.comes_next(self.after_arguments)
        )

    def arguments_reader(self, reply: ReplyStream) -> ReadArguments:
        return _ArgumentsReader(self, reply, self._boundaries()).read

    def arguments_grammar(self, lark: LarkWriter, schema: Schema) -> str:
        return _ArgumentsGrammar(self, lark, schema).arguments()


class _ArgumentsReader:
    """Reads the arguments of one reply's calls. `boundaries` are the tags that can follow them."""

    def __init__(self, format: TaggedCalls, reply: ReplyStream, boundaries: list[str]) -> None:
        self._format, self._reply, self._cursor = format, reply, reply.cursor
        self._boundaries = boundaries
        self._parameters: dict[str, Parameters] = {}  # by the name of a tool
        # Of the call that is being read:
        self._given: set[str] = set()
        self._declared: Container[str] = ()
        self._is_enforced = False

    def read(self, name: str) -> Reading[bool]:
        """A string streams as it comes. Any other value waits until it is whole."""
        format, cursor, emit = self._format, self._cursor, self._reply.add_arguments
        tool = self._reply.tools.get(name)
        if name not in self._parameters:
            self._parameters[name] = Parameters(tool.parameters if tool else {})
        parameters = self._parameters[name]
        self._given, self._declared = set(), parameters.declared
        self._is_enforced = bool(tool and is_enforced(tool, self._reply.rules))
        key_end = format.after_key.split()[0]
        emit("{")
        while (yield from cursor.take_words(format.before_key)):
            pieces: list[str] = []
            found, _ = yield from cursor.until([key_end], pieces.append)
            cursor.position -= len(key_end) if found else 0
            if not (found and (yield from cursor.take_words(format.after_key))):
                return False
            key, pieces = "".join(pieces).strip(), []
            emit(f"{', ' if self._given else ''}{to_json(key)}: ")
            self._given.add(key)
            expected = parameters.types_of(key)
            if expected.types == {"string"}:
                emit('"')
                is_whole = yield from self._read_value(lambda text: emit(escaped(text)))
                emit('"' * is_whole)
            else:
                if tool and tool.strict and "string" not in expected.types:
                    yield from read_json(cursor, pieces.append)  # its strings may hold any tag
                is_whole = yield from self._read_value(pieces.append)
                emit(expected.to_json("".join(pieces)) * is_whole)
            if not is_whole:
                return False
        emit("" if cursor.cut else "}")
        return not cursor.cut

    def _read_value(self, emit: Emit) -> Reading[bool]:
        """A tag ends a value only if the rest of a call follows: code may have one."""
        format, cursor = self._format, self._cursor
        closer = format.after_value.strip()
        tags = [closer]
        if not self._is_enforced:  # under a grammar, the model cannot leave the closer out
            tags += [format.before_key, format.after_arguments, *format.closing.split()]
        padding = "\n" if format.after_key.endswith("\n") else ""
        if padding and (yield from cursor.peek()) == padding:
            cursor.position += 1
        while True:
            found, withheld = yield from cursor.until(tags, emit)
            if not found:
                return False
            tag, position = withheld.strip(), cursor.position
            if tag == closer:
                follow = [format.before_key, *self._boundaries]
                if (yield from _ends_or_has(cursor, follow)) or cursor.cut:
                    emit(withheld.removesuffix(tag).removesuffix(padding))
                    return True
            elif (yield from self._closer_is_missing(tag)):
                cursor.position = position - len(tag)
                emit(withheld.removesuffix(tag).removesuffix("\n"))
                return True
            cursor.position = position
            emit(withheld)

    def _closer_is_missing(self, tag: str) -> Reading[bool]:
        """Whether a tag in a value begins the next argument or ends the call. Moves the cursor."""
        format, cursor = self._format, self._cursor
        if tag == format.before_key:
            key = yield from cursor.word()
            is_awaited = key in self._declared and key not in self._given
            return is_awaited and (yield from cursor.comes_next(format.after_key))
        if format.closing and tag == format.after_arguments:
            return (yield from _ends_or_has(cursor, [format.closing, format.before_name]))
        return (yield from _ends_or_has(cursor, format.markers))


def _ends_or_has(cursor: Cursor, tags: Sequence[str]) -> Reading[bool]:
    """Whether the reply ends here, or one of the tags comes next."""
    for tag in tags:
        if (yield from cursor.comes_next(tag)):
            return True
    return not (yield from cursor.after_space())


class _ArgumentsGrammar:
    """Allows a value's text only if the reader makes of it a value that fits the schema."""

    def __init__(self, format: TaggedCalls, lark: LarkWriter, root: Schema) -> None:
        self._format, self._lark, self._root = format, lark, root
        self._alternatives, self._parameters = Alternatives(lark, root), Parameters(root.value)
        # By the id of a list of alternatives, which is kept.
        self._rules: dict[tuple[int, ValueTypes], tuple[list[Json], str]] = {}

    def arguments(self) -> str:
        objects = [s for s in self._alternatives.of(self._root.value) if s["type"] == "object"]
        if not objects:
            refuse_empty(self._alternatives)
        return self._lark.rule(one_of(map(self._object, objects or [{}])))

    def _object(self, schema: Json) -> str:
        format, lark = self._format, self._lark
        self._alternatives.refuse(schema.keys() & {"enum"})
        members, is_open = members_of(schema, self._alternatives)
        before, after = lark.text(format.before_key), lark.text(format.after_key)
        if is_open:
            return lark.rule(rf'({before} /[^<>"\n]+/ {after} {lark.until(format.after_value)})*')
        arguments = []
        for key, value, is_required in members:
            if key != key.strip() or format.after_key.split()[0] in key:
                self._alternatives.refuse(["properties"])
            argument = lark.rule(f"{before} {literal(key)} {after} {self._value(key, value)}")
            arguments.append((argument, is_required))
        return lark.any_order(arguments)

    def _value(self, key: str, schema: Any) -> str:
        """The expression for a value and `after_value`."""
        steps = self._parameters.steps
        found, expected = self._alternatives.of(schema), self._parameters.types_of(key)
        self._lark.charge(steps=self._parameters.steps - steps)
        if (id(found), expected) not in self._rules:
            self._rules[id(found), expected] = found, self._lark.rule(self._union(found, expected))
        return self._rules[id(found), expected][1]

    def _union(self, found: list[Json], expected: ValueTypes) -> str:
        lark, closer = self._lark, self._format.after_value
        lark.charge(steps=len(found))
        strings = [s for s in found if s["type"] == "string" and "string" in expected.types]
        if "number" not in expected.types:  # another branch of the schema allows only integers
            found = [s | {"type": "integer"} if s["type"] == "number" else s for s in found]
        others = [s for s in found if s["type"] in expected.types and s["type"] != "string"]
        texts = [(s, string_terminal(s, self._alternatives, closer)) for s in strings]
        free = [text for each, text in texts if "enum" not in each]
        plain = {each["type"] for each in others if len(each) == 1}
        plain |= {"integer"} if "number" in plain else set()
        if "ANY" in free and (not self._root.strict or expected.types <= {"string", *plain}):
            return lark.until(closer)
        listed = {value for each in strings for value in each.get("enum", ())}
        if "ANY" not in free and not expected.strings <= listed:
            self._alternatives.refuse(["enum"])  # the reader would take text for a barred constant
        allowed = [text for each, text in texts if text and "enum" in each]
        if free and len(expected.types) > 1:
            # The lexer never goes back, so a string must also not go on where another value ends.
            unlike = f"{regex(expected.lookalikes)} ({literal(closer[0])} ANY)?"
            free = [f"({one_of(free)} & ~({unlike}))"]
        ways = [lark.until(closer, one_of(allowed + free))] if allowed or free else []
        if others:
            for each in others[1:]:  # they may share large parts, which are written out for each
                lark.charge(text=to_json(each))
            words = plain & _PYTHON_WORDS.keys() if expected.types != ALL_TYPES else ()
            value = lark.json_part(others[0] if len(others) == 1 else {"anyOf": others}, self._root)
            spellings = [value, *(_PYTHON_WORDS[kind] for kind in sorted(words))]
            ways.append(f"{one_of(spellings)} {lark.text(closer)}")
        if not ways:
            refuse_empty(self._alternatives)
        return one_of(ways) if ways else lark.until(closer)
