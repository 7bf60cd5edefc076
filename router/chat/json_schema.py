"""Reads clients' JSON schemas: what of one can be enforced, and which kinds of value it allows."""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from ...common.errors import RequestError
from .conversation import ReplyRules, Schema, Tool

Json = dict[str, Any]

ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
DEFINITIONS = {"$defs", "definitions"}
_PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_HOLD_SCHEMAS = {"items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_NAME_SCHEMAS = {"properties", "patternProperties", *DEFINITIONS}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_LARGEST_BOUND = 2**63 - 1024  # the largest double that llguidance can make an int64 of
_SMALLEST_MULTIPLE = 1e-9
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_TYPES |= {dict: "object", type(None): "null"}
# Group 1 is what llguidance's regular expressions lack: look-around, back references, word
# boundaries, anchors in the middle, an empty class, and a brace that is no repetition.
_PATTERN_PIECE = re.compile(
    r"\\[pPxu]\{\w*\}|\{\d+(?:,\d*)?\}|\[(?!\^?\])(?:\\.|[^\]\\])*\]?"
    r"|(\(\?<?[=!]|\\[bBk0-9]|[{[]|(?<=[^|(:)])\^|\$(?=[^|)]))|\\."
)


def arguments_schema(tool: Tool, rules: ReplyRules) -> Schema:
    """What a grammar holds a tool's arguments to.

    Arguments that a plain schema does not name are forbidden, though JSON Schema allows them.
    """
    value: Json = {"type": "object"}
    if tool.strict or tool.enforced or rules.must_call:
        given = tool.enforced or tool.parameters
        properties, required = given.get("properties"), given.get("required", [])
        is_plain = (
            given.keys() <= _PLAIN_OBJECT_KEYS
            and isinstance(properties, dict)
            and isinstance(required, list)
            and all(isinstance(name, str) and name in properties for name in required)
        )
        value |= given | ({"additionalProperties": False} if is_plain else {})
    return Schema(value, tool.param, tool.strict)


def enforceable(schema: Schema) -> Json:
    """The schema for llguidance, whose lenient mode skips only keywords, not their values."""

    def check(node: Json) -> Json:
        if (number := _inexact([node.get("const"), node.get("enum")])) is not None:
            raise unenforceable(schema, f"{number} has too many digits")
        return node

    result: Json = _rewrite(schema.value, check if schema.strict else _relaxed)
    return result


def unenforceable(schema: Schema, problem: str) -> RequestError:
    message = f"'{schema.param}': the schema cannot be enforced: {problem}"
    return RequestError(message, param=schema.param, code="unsupported_schema")


def is_supported_pattern(pattern: str) -> bool:
    return not any(found[1] for found in _PATTERN_PIECE.finditer(pattern))


def alternatives(schema: Any, root: Json) -> Iterator[Json]:
    """Schemas of at most one `type` each, whose union allows at least all that `schema` does.

    References and unions are followed. What a union's parent demands is added to each branch.
    """
    waiting: list[tuple[Any, Json]] = [(schema, {})]
    seen = set()
    while waiting:
        node, inherited = waiting.pop()
        if not isinstance(node, dict):
            yield from [inherited] if node is not False else []
        elif id(node) not in seen:
            seen.add(id(node))
            key, branches = _branches(node, root)
            merged = inherited | {name: value for name, value in node.items() if name != key}
            waiting += [(branch, merged) for branch in reversed(branches)]
            if not key:
                kinds = merged["type"] if isinstance(merged.get("type"), list) else []
                yield from [merged | {"type": kind} for kind in kinds[: len(_TYPES)]] or [merged]


def constants(schema: Json) -> list[Any] | None:
    """The values of its `const` or `enum` that are of its `type`, if it has either."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return None
    kind = schema.get("type")
    return [value for value in values if kind is None or kind in types_of_value(value)]


def types_of(schema: Any, root: Json) -> set[str]:
    """The JSON types that a schema names or whose values it lists. Empty if it allows any."""
    kinds: set[str] = set()
    for each in alternatives(schema, root):
        if isinstance(kind := each.get("type"), str):
            kinds.add(kind)
        elif values := constants(each):
            kinds |= {_TYPES[type(value)] for value in values}
        else:
            return set()
    return kinds


def types_of_value(value: Any) -> tuple[str, ...]:
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    return ("integer", "number") if is_whole else (_TYPES[type(value)],)


def properties_of(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _branches(node: Json, root: Json) -> tuple[str, list[Any]]:
    """The keyword by which a schema stands for other schemas, if any, and those."""
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        target: Any = root
        for step in unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target.get(name) if isinstance(target, dict) else None
        if target is not None:
            return "$ref", [target]
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(given := node.get(key), list) and (key != "allOf" or len(given) == 1):
            return key, given
    return "", []


def _rewrite(node: Any, change: Callable[[Json], Json]) -> Any:
    """Applies `change` to a schema and to each schema in it."""
    if isinstance(node, list):
        return [_rewrite(item, change) for item in node]
    if not isinstance(node, dict):
        return node
    result = dict(change(node))
    for key in result.keys() & _HOLD_SCHEMAS:
        result[key] = _rewrite(result[key], change)
    for key in result.keys() & _NAME_SCHEMAS:
        if isinstance(result[key], dict):
            result[key] = {name: _rewrite(inner, change) for name, inner in result[key].items()}
    return result


def _relaxed(node: Json) -> Json:
    kept: Json = {}
    for key, value in node.items():
        is_number = type(value) in (int, float)
        if key in _BOUNDS and is_number:
            kept[key] = max(-_LARGEST_BOUND, min(value, _LARGEST_BOUND))
        elif not (
            (key == "pattern" and isinstance(value, str) and not is_supported_pattern(value))
            or (key == "multipleOf" and is_number and value < _SMALLEST_MULTIPLE)
            or (key in ("const", "enum") and _inexact(value) is not None)
        ):
            kept[key] = value
    # llguidance takes several patterns only if it can prove that no name matches two.
    if isinstance(patterns := kept.get("patternProperties"), dict) and (
        len(patterns) > 1 or not all(map(is_supported_pattern, patterns))
    ):
        del kept["patternProperties"]
        kept.pop("additionalProperties", None)
    return kept


def _inexact(value: Any) -> int | None:
    """An integer in a constant that llguidance, which reads a double, would change."""
    if isinstance(value, dict | list):
        inner = map(_inexact, value.values() if isinstance(value, dict) else value)
        return next(filter(None, inner), None)
    return value if isinstance(value, int) and float(value) != value else None
