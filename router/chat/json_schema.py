"""Reads clients' JSON schemas: what of one can be enforced, and which kinds of value it allows."""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from ...common.errors import RequestError
from .conversation import ReplyRules, Schema, Tool

Json = dict[str, Any]

TYPES = "string", "integer", "number", "boolean", "null", "array", "object"
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
_DEFINITIONS = {"$defs", "definitions"}
_OF_DOCUMENTS = {"$schema", "$id", *_DEFINITIONS}
_PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_HOLD_SCHEMAS = {"items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_NAME_SCHEMAS = {"properties", "patternProperties", *_DEFINITIONS}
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


def is_enforced(tool: Tool, rules: ReplyRules) -> bool:
    """Whether a grammar holds a tool's arguments to their schema."""
    return bool(tool.strict or tool.enforced or rules.must_call)


def arguments_schema(tool: Tool, rules: ReplyRules) -> Schema:
    """What a grammar holds a tool's arguments to.

    Arguments that a plain schema does not name are forbidden, though JSON Schema allows them.
    """
    value: Json = {"type": "object"}
    if is_enforced(tool, rules):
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
        node = {key: value for key, value in node.items() if key not in _ANNOTATIONS}
        if not schema.strict:
            return _relaxed(node)
        if (number := _inexact([node.get("const"), node.get("enum")])) is not None:
            raise unenforceable(schema, f"{number} has too many digits")
        return node

    result: Json = _rewrite(schema.value, check)
    # The root keeps its title, so schemas of different names are compiled and cached apart.
    return result | {key: schema.value[key] for key in schema.value.keys() & {"title"}}


def standalone(part: Json, root: Schema, on_visit: Callable[[], None]) -> Schema:
    """A part of `root` as a schema of its own, with all that it refers to under `$defs`."""
    targets: list[Any] = []
    places: dict[int, int] = {}

    def relink(node: Json) -> Json:
        on_visit()
        node = {key: value for key, value in node.items() if key not in _OF_DOCUMENTS}
        if "$ref" in node:
            if (target := resolve(node.pop("$ref"), root.value)) is not None:
                if places.setdefault(id(target), len(targets)) == len(targets):
                    targets.append(target)
                node["$ref"] = f"#/$defs/{places[id(target)]}"
            elif root.strict:
                raise unenforceable(root, "a '$ref' is no pointer into this schema")
        return node

    value = _rewrite(part, relink)
    # `targets` grows while this loop runs.
    definitions = {str(place): _rewrite(target, relink) for place, target in enumerate(targets)}
    return Schema(value | ({"$defs": definitions} if targets else {}), root.param, root.strict)


def unenforceable(schema: Schema, problem: str) -> RequestError:
    message = f"'{schema.param}': the schema cannot be enforced: {problem}"
    return RequestError(message, param=schema.param, code="unsupported_schema")


def is_supported_pattern(pattern: str) -> bool:
    return not any(found[1] for found in _PATTERN_PIECE.finditer(pattern))


def constants(schema: Json, kind: str | None = None) -> list[Any] | None:
    """The values that its `const` and `enum` allow, if it has either; with `kind`, of that type."""
    values = schema["enum"] if isinstance(schema.get("enum"), list) else None
    if "const" in schema:
        values = [schema["const"]] if values is None or schema["const"] in values else []
    return values and [value for value in values if kind is None or kind in types_of_value(value)]


def named_types(schema: Json) -> set[str]:
    """The types that its `type` allows. A number may be an integer."""
    given = schema.get("type")
    names = given if isinstance(given, list) else [given]
    kinds = {kind for kind in TYPES if kind in names} or set(TYPES)
    return kinds | {"integer"} if "number" in kinds else kinds


def types_of_value(value: Any) -> tuple[str, ...]:
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    return ("integer", "number") if is_whole else (_TYPES[type(value)],)


def properties_of(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def resolve(reference: Any, root: Json) -> Any:
    """The schema that a `$ref` points to in `root`, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list) and re.fullmatch("[0-9]{1,9}", step):
            target = target[int(step)] if int(step) < len(target) else None
        else:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target.get(name) if isinstance(target, dict) else None
    return target if isinstance(target, dict | bool) else None


def unions(schema: Json, root: Json) -> Iterator[tuple[str, list[Any]]]:
    """Lists of other schemas, each with its keyword. A value must fit a schema of every list."""
    if (target := resolve(schema.get("$ref"), root)) is not None:
        yield "$ref", [target]
    for key in ("allOf", "anyOf", "oneOf"):
        if isinstance(given := schema.get(key), list) and given:
            yield from ((key, [each]) for each in given) if key == "allOf" else [(key, given)]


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
