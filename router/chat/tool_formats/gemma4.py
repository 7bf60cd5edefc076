"""Gemma 4: `<|tool_call>call:f{k:<|"|>v<|"|>,n:1}<tool_call|>` for each call.

Arguments are like JSON with no space, bare keys in sorted order, and a token for a quote.
"""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from ...limits import MAX_SCHEMA_DEPTH
from ..conversation import Schema
from ..cursor import Cursor, Reading
from ..json_schema import Json
from ..lark import LarkWriter, one_of
from ..reply_stream import ReplyStream
from .alternatives import Alternatives
from .base import as_object, to_json
from .framed import FramedCalls, ReadArguments
from .json_values import escaped, read_json
from .unquoted import count_of, members_of, refuse_empty, string_terminal

_QUOTE = '<|"|>'
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}
# Any other key is quoted, or the reader would take a part of it for syntax.
_BARE_KEY = re.compile(r'[^\s"\[\]{}<:,](?:[^}<:,]*[^\s}<:,])?')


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

    def arguments_reader(self, reply: ReplyStream) -> ReadArguments:
        return partial(self._read_arguments, reply)

    def _read_arguments(self, reply: ReplyStream, name: str) -> Reading[bool]:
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
        return _ValueGrammar(lark, schema).arguments()


def _write(value: Any) -> str:
    if isinstance(value, dict):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{_write_key(key)}:{_write(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write, value)) + "]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else to_json(value)


def _write_key(key: str) -> str:
    return key if _BARE_KEY.fullmatch(key) else _write(key)


def _read_scalar(reply: ReplyStream, is_key: bool) -> Reading[bool]:
    cursor, emit = reply.cursor, reply.add_arguments
    if (yield from cursor.take(_QUOTE)):
        emit('"')
        found, withheld = yield from cursor.until([_QUOTE], lambda text: emit(escaped(text)))
        emit(escaped(withheld.removesuffix(_QUOTE)) + '"' if found else "")
        return found
    if (yield from cursor.peek()) == '"':
        return (yield from read_json(cursor, emit))
    start, ends = cursor.position, ":,}<" if is_key else ",}]<"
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
        self._alternatives = Alternatives(lark, root)
        self._rules: dict[int, tuple[list[Json], str]] = {}  # by the id of a list, which is kept

    def arguments(self) -> str:
        objects = [s for s in self._alternatives.of(self._root.value) if s["type"] == "object"]
        if not objects:
            refuse_empty(self._alternatives)
        return self._union(objects or [{"type": "object"}], 0)

    def _value(self, schema: Any, depth: int) -> str:
        found, anything = self._alternatives.of(schema), self._alternatives.of(True)
        if depth > MAX_SCHEMA_DEPTH and found is not anything and id(found) not in self._rules:
            self._alternatives.refuse(["$ref"])
            found = anything
        return self._union(found, depth)

    def _union(self, found: list[Json], depth: int) -> str:
        if id(found) not in self._rules:
            self._rules[id(found)] = found, (name := self._lark.declare())
            ways = [self._lark.rule(way) for each in found if (way := self._way(each, depth))]
            if not ways:
                refuse_empty(self._alternatives)
            self._lark.complete(name, one_of(ways) if ways else self._value(True, depth))
        return self._rules[id(found)][1]

    def _way(self, schema: Json, depth: int) -> str:
        lark, kind = self._lark, schema["type"]
        if kind == "string":
            allowed = string_terminal(schema, self._alternatives, _QUOTE)
            return allowed and f"{lark.text(_QUOTE)} {lark.until(_QUOTE, allowed)}"
        if "enum" in schema:
            return one_of(lark.text(_write(value)) for value in schema["enum"])
        if kind == "array":
            return self._array(schema, depth)
        if kind == "object":
            return self._object(schema, depth)
        # Some templates print null as None.
        return lark.json_part(schema, self._root) + (' | "None"' if kind == "null" else "")

    def _array(self, schema: Json, depth: int) -> str:
        self._alternatives.refuse(schema.keys() & {"uniqueItems", "prefixItems", "contains"})
        if isinstance(items := schema.get("items", True), list):
            self._alternatives.refuse(["items"])
        items = True if "prefixItems" in schema else items
        least, most = count_of(schema, "minItems") or 0, count_of(schema, "maxItems")
        if most == 0 or not (least or self._alternatives.of(items)):
            return '"[" "]"'
        item = self._value(items, depth + 1)
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more if most != 1 else ""}){"" if least else "?"} "]"'

    def _object(self, schema: Json, depth: int) -> str:
        members, is_open = members_of(schema, self._alternatives)
        if is_open:
            pair = rf'/[^\s\x1c-\x1f"<>{{}}\[\]:,]+:/ {self._value(True, depth + 1)}'
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        # From the last key back: the rest of the object, as its first key and after an earlier one.
        first = rest = '""'
        for key, value, is_required in sorted(members, key=lambda m: m[0].lower(), reverse=True):
            if _QUOTE in key:
                self._alternatives.refuse(["properties"])
            pair = f"{self._lark.text(_write_key(key) + ':')} {self._value(value, depth + 1)}"
            first = self._lark.rule(f"{pair} {rest}" + ("" if is_required else f" | {first}"))
            rest = self._lark.rule(f'("," {pair}){"" if is_required else "?"} {rest}')
        return f'"{{" {first} "}}"'
