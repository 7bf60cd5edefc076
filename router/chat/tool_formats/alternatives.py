"""Rewrites a schema as a union of simple ones, for grammars whose values are not JSON.

An alternative has one `type`, only the keywords that restrict that type, an `enum` in place of a
`const`, and no `$ref`, `anyOf`, `oneOf` or `allOf` at its top. A value fits a schema if and only if
it fits one of the schema's alternatives. Where that cannot be arranged, a strict schema is refused
and any other is widened.
"""

import json
import operator
from collections.abc import Callable, Collection
from typing import Any

from ...limits import MAX_SCHEMA_DEPTH
from ..conversation import Schema
from ..json_schema import (
    TYPES,
    Json,
    constants,
    named_types,
    properties_of,
    resolve,
    unenforceable,
    unions,
)
from ..lark import LarkWriter

_OF_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "integer": _OF_NUMBERS,
    "number": _OF_NUMBERS,
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"propertyNames", "minProperties", "maxProperties"},
}
_UNENFORCED = {"not", "if", "$dynamicRef", "$recursiveRef", "unevaluatedItems"}
_UNENFORCED |= {"unevaluatedProperties", "dependencies", "dependentRequired", "dependentSchemas"}
_NO_DEMANDS = {"uniqueItems": False, "minProperties": 0, "additionalProperties": True}
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}
# How a number, or the length of any other value, compares with a bound that it keeps.
_LOWER = dict.fromkeys(["minimum", *(f"min{size}" for size in _SIZES.values())], operator.ge)
_UPPER = dict.fromkeys(["maximum", *(f"max{size}" for size in _SIZES.values())], operator.le)
_LOWER["exclusiveMinimum"], _UPPER["exclusiveMaximum"] = operator.gt, operator.lt
_BOUNDS: dict[str, Callable[[Any, Any], Any]] = _LOWER | _UPPER
_ANY: list[Json] = [{"type": kind} for kind in TYPES if kind != "integer"]


class Alternatives:
    """Expands the parts of one schema, each once, and charges the work to the grammar's budget."""

    def __init__(self, lark: LarkWriter, root: Schema) -> None:
        self.root, self.charge = root, lark.charge
        self._known: dict[int, tuple[Json, list[Json]]] = {}  # a kept schema's id is not reused

    def of(self, schema: Any, depth: int = 0) -> list[Json]:
        """All references to one schema give the same list, so a caller may cache by its id."""
        self.charge(steps=1)
        if not isinstance(schema, dict):
            return [] if schema is False else _ANY
        if id(schema) not in self._known:
            if depth > MAX_SCHEMA_DEPTH:  # a schema that is its own branch ends here too
                self.refuse(["$ref"])
                return _ANY
            self._known[id(schema)] = schema, self._expand(schema, depth)
        return self._known[id(schema)][1]

    def refuse(self, keywords: Collection[str]) -> None:
        """Takes note of keywords that will not be enforced, which is an error if strict."""
        if keywords and self.root.strict:
            problem = f"this model's tool format cannot be held to '{min(keywords)}'"
            raise unenforceable(self.root, problem)

    def _expand(self, schema: Json, depth: int) -> list[Json]:
        self.refuse(_UNENFORCED & schema.keys())
        if "$ref" in schema and resolve(schema["$ref"], self.root.value) is None:
            self.refuse(["$ref"])
        found = self._own(schema)
        for keyword, branches in unions(schema, self.root.value):
            groups = [self.of(branch, depth + 1) for branch in branches]
            union = groups[0]
            if len(groups) > 1:
                self.charge(steps=sum(map(len, groups)))
                union = list({id(each): each for group in groups for each in group}.values())
            if found is not _ANY:
                groups = [self._intersect(found, group) for group in groups]
                union = [each for group in groups for each in group]
            if keyword == "oneOf" and self.root.strict and self._may_overlap(groups):
                self.refuse([keyword])
            found = union
        return found

    def _own(self, schema: Json) -> list[Json]:
        """The alternatives of a schema without its references and unions."""
        found = []
        kinds = named_types(schema)
        for kind in TYPES:
            if kind in kinds and not (kind == "integer" and "number" in kinds):
                each: Json = {"type": kind}
                for key in sorted(schema.keys() & _KEYWORDS.get(kind, ())):
                    if key not in _NO_DEMANDS or schema[key] != _NO_DEMANDS[key]:
                        each[key] = schema[key]
                if (values := constants(schema, kind)) is not None:
                    each["enum"] = values
                found += self._narrow(each)
        return _ANY if found == _ANY else found

    def _intersect(self, first: list[Json], second: list[Json]) -> list[Json]:
        self.charge(steps=len(first) * len(second))
        return [each for a in first for b in second for each in self._merge(a, b)]

    def _merge(self, a: Json, b: Json) -> list[Json]:
        """The alternative that demands what both do, if a value can fit it."""
        kinds = {a["type"], b["type"]}
        if len(kinds) > 1 and kinds != {"integer", "number"}:
            return []
        merged = a | b | {"type": "integer" if len(kinds) > 1 else a["type"]}
        self._visit(a)
        self._visit(b)
        for key in sorted(a.keys() & b.keys() - {"type", "properties"}):
            x, y = a[key], b[key]
            if key in _BOUNDS and _is_number(x) and _is_number(y):
                merged[key] = max(x, y) if key in _LOWER else min(x, y)
            elif key == "required" and isinstance(x, list) and isinstance(y, list):
                merged[key] = list(dict.fromkeys(n for n in x + y if isinstance(n, str)))
            elif key == "enum":
                allowed = set(map(self._identity, y))
                merged[key] = [value for value in x if self._identity(value) in allowed]
            elif key in ("items", "additionalProperties"):
                merged[key] = self._both(x, y)
            elif x != y:
                self.refuse([key])
        if names := properties_of(a) | properties_of(b):
            self.refuse(merged.keys() & {"patternProperties"})
            merged["properties"] = {n: self._both(_member(a, n), _member(b, n)) for n in names}
        if "prefixItems" in merged and "items" in a.keys() | b.keys():
            self.refuse(["prefixItems"])
        if "enum" in merged:
            merged["enum"] = constants(merged, merged["type"])
        return self._narrow(merged)

    def _narrow(self, each: Json) -> list[Json]:
        """Applies an alternative's bounds to its constants. Nothing if no value can fit."""
        self._visit(each)
        bounds = {key: each[key] for key in _BOUNDS.keys() & each.keys() if _is_number(each[key])}
        if "enum" in each:
            self.refuse(each.keys() - {"type", "enum", *bounds})
            values = each["enum"]
            for key, bound in bounds.items():
                values = [v for v in values if _BOUNDS[key](v if _is_number(v) else len(v), bound)]
            return [{"type": each["type"], "enum": values}] if values else []
        for low in bounds.keys() & _LOWER.keys():
            for high in bounds.keys() & _UPPER.keys():
                if not (
                    _LOWER[low](bounds[high], bounds[low])
                    and _UPPER[high](bounds[low], bounds[high])
                ):
                    return []
        if any(_member(each, name) is False for name in required_of(each)):
            return []
        return [each]

    def _may_overlap(self, groups: list[list[Json]]) -> bool:
        """False if types, constants, or the constants of a required key tell the groups apart."""
        by_type: dict[str, list[tuple[int, Json]]] = {}
        for place, group in enumerate(groups):
            for each in group:
                self._visit(each)
                kind = "number" if each["type"] == "integer" else each["type"]
                by_type.setdefault(kind, []).append((place, each))
        return not all(
            len({place for place, _ in found}) == 1
            or self._have_own_constants(found)
            or any(self._have_own_constants(found, key) for key in required_of(found[0][1]))
            for found in by_type.values()
        )

    def _have_own_constants(self, found: list[tuple[int, Json]], key: str | None = None) -> bool:
        """Whether each alternative, or its `key`, has constants that no other group's has."""
        owners: dict[Any, int] = {}
        for place, each in found:
            self._visit(each)
            if key is not None:
                if key not in required_of(each) or not isinstance(_member(each, key), dict):
                    return False
                each = _member(each, key)
            if (values := constants(each)) is None:
                return False
            self.charge(steps=len(values))
            if any(owners.setdefault(self._identity(value), place) != place for value in values):
                return False
        return True

    def _both(self, a: Any, b: Any) -> Any:
        """A schema that demands what both do. It is flat, however often this is repeated."""
        if a is False or b is True or a is b:
            return a
        if b is False or a is True:
            return b
        parts: list[Any] = []
        for each in (a, b):
            is_list = isinstance(each, dict) and isinstance(each.get("allOf"), list)
            parts += each["allOf"] if is_list and len(each) == 1 else [each]
        self.charge(steps=len(parts))
        return {"allOf": parts}

    def _identity(self, value: Any) -> Any:
        """A hashable stand-in for a constant: 1 equals 1.0, but not true."""
        self.charge(text=(text := json.dumps(value, sort_keys=True)))
        return value if _is_number(value) else text

    def _visit(self, each: Json) -> None:
        self.charge(steps=1 + sum(len(v) for v in each.values() if type(v) in (dict, list)))


def required_of(schema: Json) -> list[str]:
    given = schema.get("required")
    return [key for key in given if isinstance(key, str)] if isinstance(given, list) else []


def _member(schema: Json, name: str) -> Any:
    others = "patternProperties" in schema or schema.get("additionalProperties", True)
    return properties_of(schema).get(name, others)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
