"""Formats that put each argument between tags. Strings are not quoted, so types need the schema."""

import ast
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import orjson

from ..conversation import Schema
from ..cursor import Cursor, Emit, Reading
from ..json_schema import (
    DEFINITIONS,
    Json,
    alternatives,
    constants,
    properties_of,
    types_of,
    types_of_value,
)
from ..lark import LarkWriter, literal, one_of
from ..reply_stream import ReplyStream
from .base import as_object, to_json
from .framed import FramedCalls
from .json_values import escaped
from .unquoted import members_of, string_terminal

_LONGEST_PYTHON = 8192  # characters; Python's parser is not safe on much more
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

    def read_arguments(self, reply: ReplyStream, name: str) -> Reading[bool]:
        """A string streams as it comes. Any other value waits until it is whole."""
        cursor, emit, separator = reply.cursor, reply.add_arguments, ""
        schema = reply.tools[name].parameters if name in reply.tools else {}
        properties = {
            k: v for s in alternatives(schema, schema) for k, v in properties_of(s).items()
        }
        key_end = self.after_key.split()[0]
        emit("{")
        while (yield from cursor.take_words(self.before_key)):
            pieces: list[str] = []
            found, _ = yield from cursor.until([key_end], pieces.append)
            cursor.position -= len(key_end) if found else 0
            if not (found and (yield from cursor.take_words(self.after_key))):
                return False
            key, pieces = "".join(pieces).strip(), []
            emit(f"{separator}{to_json(key)}: ")
            separator, types = ", ", types_of(properties.get(key), schema)
            if types == {"string"}:
                emit('"')
                is_whole = yield from self._read_value(cursor, lambda text: emit(escaped(text)))
                emit('"' * is_whole)
            else:
                is_whole = yield from self._read_value(cursor, pieces.append)
                emit(_typed("".join(pieces), types) * is_whole)
            if not is_whole:
                return False
        emit("" if cursor.cut else "}")
        return not cursor.cut

    def arguments_grammar(self, lark: LarkWriter, schema: Schema) -> str:
        ways = []
        for each in alternatives(schema.value, schema.value):
            members, is_open = members_of(each, schema)
            arguments = [
                f"({lark.text(self.before_key)} {literal(key)} {lark.text(self.after_key)} "
                f"{self._value_grammar(lark, value, schema)}){'' if is_required else '?'}"
                for key, value, is_required in members
            ]
            if is_open:
                key = f'{lark.text(self.before_key)} /[^<>"\\n]+/ {lark.text(self.after_key)}'
                arguments.append(f"({key} {lark.until(self.after_value)})*")
            ways.append(" ".join(arguments) or '""')
        return lark.rule(one_of(ways))

    def _value_grammar(self, lark: LarkWriter, value: Any, root: Schema) -> str:
        """The expression for a value and `after_value`."""
        strings: list[str] = []
        others: list[str] = []
        definitions = {key: root.value[key] for key in DEFINITIONS & root.value.keys()}
        for each in alternatives(value, root.value):
            types = types_of(each, root.value)
            if not types or "string" in types:
                strings += filter(None, [string_terminal(each, root)])
            if types - {"string"}:
                if values := constants(each):  # its strings are written without quotes
                    each = {"enum": [value for value in values if not isinstance(value, str)]}
                others.append(
                    lark.json(Schema(_within(each, definitions), root.param, root.strict))
                )
                if not each.keys() & {"const", "enum"}:
                    others += [_PYTHON_WORDS[kind] for kind in types & _PYTHON_WORDS.keys()]
        if "ANY" in strings or not (strings or others):
            return lark.until(self.after_value)
        ways = [lark.until(self.after_value, one_of(strings))] if strings else []
        return one_of(ways + [f"{one_of(others)} {lark.text(self.after_value)}"] * bool(others))

    def _read_value(self, cursor: Cursor, emit: Emit) -> Reading[bool]:
        """A closing tag ends a value only if the rest of a call follows: code may have one."""
        closer, call_end = self.after_value.strip(), self.after_arguments.strip()
        padding = "\n" if self.after_key.endswith("\n") else ""
        if padding and (yield from cursor.peek()) == padding:
            cursor.position += 1
        while True:
            found, withheld = yield from cursor.until([closer, call_end], emit)
            if not found:
                return False
            tag = withheld.strip()
            if tag == closer:
                is_last = not (yield from cursor.after_space())
                ends = is_last or (yield from self.arguments_follow(cursor)) or cursor.cut
            else:  # the model left the closing tag out
                ends = bool(self.closing) and (yield from cursor.comes_next(self.closing))
                cursor.position -= len(tag) if ends else 0
            emit(withheld.removesuffix(tag).removesuffix(padding) if ends else withheld)
            if ends:
                return True


def _within(schema: Json, definitions: Json) -> Json:
    """A part of a schema, with the definitions if it needs them."""
    return definitions | schema if b'"$ref"' in orjson.dumps(schema) else schema


def _typed(text: str, types: Collection[str]) -> str:
    """A value as JSON: of one of these types if it reads as one, and otherwise a string."""
    try:
        value, written = orjson.loads(text), text.strip()
    except orjson.JSONDecodeError:
        value, written = _from_python(text.strip()) if types else (text, "")
    fits = "string" not in types or any(kind in types for kind in types_of_value(value))
    return written if fits and not isinstance(value, str) else to_json(text)


def _from_python(text: str) -> tuple[Any, str]:
    """A value and its JSON. Some templates print `True` and `{'a': None}`, so their models do."""
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text) if len(text) <= _LONGEST_PYTHON else text
        return orjson.loads(written := to_json(value)), written
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text, ""
