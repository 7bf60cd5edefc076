"""Decides the type of a value that is written without quotes, from its tool's schema."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from ...limits import MAX_SCHEMA_DEPTH
from ..json_schema import TYPES, Json, constants, named_types, properties_of, types_of_value, unions
from .base import to_json

ALL_TYPES = frozenset(TYPES)
_LONGEST_PYTHON = 8192  # characters; Python's parser is not safe on much more
_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_LOOKS = {"integer": _NUMBER, "number": _NUMBER, "array": r"\[(?s:.*)", "object": r"\{(?s:.*)"}
_LOOKS |= {"boolean": "[Tt]rue|[Ff]alse", "null": "null|None"}


@dataclass(frozen=True)
class ValueTypes:
    """What the reader knows of one parameter. A grammar allows only text that this reads right."""

    types: frozenset[str]
    strings: frozenset[str] = frozenset()  # string constants that look like another type

    @property
    def lookalikes(self) -> str:
        """The pattern of all text that may be read as no string, though a string is allowed."""
        looks = sorted({_LOOKS[kind] for kind in self.types - {"string"}})
        return rf"[ \t\r\n]*(?:{'|'.join(looks)})[ \t\r\n]*"

    def to_json(self, text: str) -> str:
        """A value as JSON: of one of the types if it reads as one, and otherwise a string."""
        may_be_string = "string" in self.types
        if text in self.strings or (may_be_string and not re.fullmatch(self.lookalikes, text)):
            return to_json(text)
        try:
            value, written = orjson.loads(text), text.strip()
        except orjson.JSONDecodeError:
            value, written = (text, "") if self.types == ALL_TYPES else _from_python(text.strip())
        fits = not may_be_string or not self.types.isdisjoint(types_of_value(value))
        return written if fits and not isinstance(value, str) else to_json(text)


class Parameters:
    """A tool's parameters in all the branches of its schema. Building it takes linear time."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self.declared: dict[str, list[Any]] = {}  # each parameter's schemas
        self.steps = 0  # schemas and constants that have been visited
        self._types: dict[int, frozenset[str]] = {}  # by the id of a schema in `root`
        self._known: dict[str, ValueTypes] = {}
        for part in self._parts([root]):
            for key, schema in properties_of(part).items():
                self.declared.setdefault(key, []).append(schema)

    def types_of(self, key: str) -> ValueTypes:
        if key not in self._known:
            schemas = self.declared.get(key, [])
            typed = {self._types_of(schema, 0) for schema in schemas} - {ALL_TYPES}
            found = ValueTypes(frozenset().union(*typed) or ALL_TYPES)
            if "string" in found.types and len(found.types) > 1:
                texts = [s for part in self._parts(schemas) for s in constants(part) or ()]
                self.steps += len(texts)
                looks = re.compile(found.lookalikes).fullmatch
                strings = frozenset(s for s in texts if isinstance(s, str) and looks(s))
                found = ValueTypes(found.types, strings)
            self._known[key] = found
        return self._known[key]

    def _types_of(self, schema: Any, depth: int) -> frozenset[str]:
        if not isinstance(schema, dict) or depth > MAX_SCHEMA_DEPTH:
            return frozenset() if schema is False else ALL_TYPES
        if id(schema) not in self._types:
            self._types[id(schema)] = ALL_TYPES  # for a schema that is its own branch
            types = frozenset(named_types(schema))
            if (values := constants(schema)) is not None:
                types &= {types_of_value(value)[0] for value in values}
            for _, branches in unions(schema, self._root):
                types &= frozenset().union(*(self._types_of(b, depth + 1) for b in branches))
            self._types[id(schema)] = types
        return self._types[id(schema)]

    def _parts(self, schemas: list[Any]) -> Iterator[Json]:
        """The schemas, and all that their references and unions lead to, once each."""
        waiting, seen = list(schemas), set()
        while waiting:
            self.steps += 1
            if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
                seen.add(id(schema))
                waiting += [b for _, branches in unions(schema, self._root) for b in branches]
                yield schema


def _from_python(text: str) -> tuple[Any, str]:
    """A value and its JSON. Some templates print `True` and `{'a': None}`, so their models do."""
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text) if len(text) <= _LONGEST_PYTHON else text
        return orjson.loads(written := to_json(value)), written
    except (ValueError, SyntaxError, TypeError, OverflowError, MemoryError, RecursionError):
        return text, ""
