"""Gemma 4: `<|tool_call>call:f{k:<|"|>v<|"|>,n:1}<tool_call|>` for each call.

Arguments are like JSON with no space, bare keys in sorted order, and a token for a quote.
"""

import re
from collections.abc import Sequence
from typing import Any

from ...limits import MAX_SCHEMA_DEPTH
from ..conversation import Schema
from ..cursor import Cursor, Reading
from ..json_schema import Json, alternatives, constants
from ..lark import LarkWriter, literal, one_of
from ..reply_stream import ReplyStream
from .base import as_object, to_json
from .framed import FramedCalls
from .json_values import escaped, read_json
from .unquoted import check_keywords, count_of, members_of, string_terminal

_QUOTE = '<|"|>'
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}
_TYPES = "string", "number", "boolean", "null", "array", "object"


class Gemma4Calls(FramedCalls):
    name = "gemma4"
    markers, before_name, after_arguments = ("<|tool_call>",), "call:", "<tool_call|>"

    def detect(self, template: str) -> bool:
        return self.markers[0] in template

    @property
    def syntax(self) -> Sequence[str]:
        return *super().syntax, _QUOTE

    def write_arguments(self, arguments: Any) -> str:
        return _write(as_object(arguments))

    def arguments_follow(self, cursor: Cursor) -> Reading[bool]:
        return (yield from cursor.after_space()) == "{"

    def read_arguments(self, reply: ReplyStream, name: str) -> Reading[bool]:
        cursor, emit = reply.cursor, reply.add_arguments
        opened: list[str] = []
        previous = ""  # the last sign, or nothing after a value
        while True:
            yield from cursor.skip_space()
            sign = yield from cursor.peek()
            if previous == "," and sign not in "}],":
                emit(", ")
            if sign and sign in "{}[]:,":
                cursor.position += 1
                emit({":": ": ", ",": ""}.get(sign, sign))
                opened += [sign] if sign in "{[" else []
                if sign in "}]" and opened.pop() and not opened:
                    return True
            elif not (yield from _read_scalar(reply, opened[-1] == "{" and previous != ":")):
                return False
            previous = sign if sign in "{[:," else ""

    def arguments_grammar(self, lark: LarkWriter, schema: Schema) -> str:
        return _ValueGrammar(lark, schema).value(schema.value, 0)


def _write(value: Any) -> str:
    if isinstance(value, dict):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{key}:{_write(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write, value)) + "]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else to_json(value)


def _read_scalar(reply: ReplyStream, is_key: bool) -> Reading[bool]:
    cursor, emit = reply.cursor, reply.add_arguments
    if (yield from cursor.take(_QUOTE)):
        emit('"')
        found, withheld = yield from cursor.until([_QUOTE], lambda text: emit(escaped(text)))
        emit(escaped(withheld.removesuffix(_QUOTE)) + '"' if found else "")
        return found
    if (yield from cursor.peek()) == '"':
        return (yield from read_json(cursor, emit))
    start, ends = cursor.position, ":,}]<" if is_key else ",}]<"
    while (end := (yield from cursor.peek())) not in ends:
        cursor.position += 1
    if not (end and (word := cursor.since(start).strip())):
        return False
    value = _PYTHON_WORDS.get(word, word)
    emit(value if not is_key and _SCALAR.fullmatch(value) else to_json(word))
    return True


class _ValueGrammar:
    """Writes one rule for each schema that is reached, so references may be recursive."""

    def __init__(self, lark: LarkWriter, root: Schema) -> None:
        self._lark, self._root = lark, root
        self._rules: dict[int, str] = {}  # by the id of a schema, which `root` keeps alive

    def value(self, schema: Any, depth: int) -> str:
        if depth > MAX_SCHEMA_DEPTH and not self._root.strict:
            schema = True
        if id(schema) not in self._rules:
            if depth > MAX_SCHEMA_DEPTH + 1 and schema is not True:
                check_keywords({"$ref": True}, self._root, ())
            name = self._rules[id(schema)] = self._lark.declare()
            ways = [
                way for s in alternatives(schema, self._root.value) for way in self._ways(s, depth)
            ]
            self._lark.complete(name, one_of(ways) if ways else self.value(True, depth))
        return self._rules[id(schema)]

    def _ways(self, schema: Json, depth: int) -> list[str]:
        lark, root = self._lark, self._root
        if (values := constants(schema)) is not None:
            return [lark.text(_write(value)) for value in values]
        ways = []
        for kind in [schema["type"]] if "type" in schema else _TYPES:
            if kind == "string":
                ways.append(
                    f"{lark.text(_QUOTE)} {lark.until(_QUOTE, string_terminal(schema, root))}"
                )
            elif kind == "array":
                ways.append(self._array(schema, depth))
            elif kind == "object":
                ways.append(self._object(schema, depth))
            else:
                ways.append(lark.json(Schema(schema | {"type": kind}, root.param, root.strict)))
                ways += ['"None"'] if kind == "null" else []  # as some templates print it
        return ways

    def _array(self, schema: Json, depth: int) -> str:
        check_keywords(schema, self._root, ["uniqueItems", "prefixItems", "contains"])
        item = self.value(schema.get("items", True), depth + 1)
        least, most = count_of(schema, "minItems") or 0, count_of(schema, "maxItems")
        if most == 0:
            return '"[" "]"'
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more if most != 1 else ""}){"" if least else "?"} "]"'

    def _object(self, schema: Json, depth: int) -> str:
        members, is_open = members_of(schema, self._root)
        if is_open:
            pair = f"/[^\\s<>{{}}\\[\\]:,]+:/ {self.value(True, depth + 1)}"
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        # From the last key back: the rest of the object, as its first key and after an earlier one.
        first = rest = '""'
        for key, value, is_required in sorted(members, key=lambda m: m[0].lower(), reverse=True):
            pair = f"{literal(key + ':')} {self.value(value, depth + 1)}"
            first = self._lark.rule(f"{pair} {rest}" + ("" if is_required else f" | {first}"))
            rest = self._lark.rule(f'("," {pair}){"" if is_required else "?"} {rest}')
        return f'"{{" {first} "}}"'
