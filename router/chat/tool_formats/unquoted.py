"""Grammars for arguments that are not JSON, where llguidance cannot read the schema for us."""

from collections.abc import Collection
from typing import Any

from ..conversation import Schema
from ..json_schema import (
    Json,
    constants,
    is_supported_pattern,
    properties_of,
    unenforceable,
)
from ..lark import literal, one_of, regex

# The keywords that restrict a value and that these grammars do not enforce.
_GENERAL = {"not", "if", "allOf", "$ref"}
_OF_OBJECTS = {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
_OF_OBJECTS |= {"dependentRequired", "dependentSchemas", "unevaluatedProperties"}


def check_keywords(schema: Json, root: Schema, unenforced: Collection[str]) -> None:
    if root.strict and (found := sorted(k for k in {*_GENERAL, *unenforced} if schema.get(k))):
        raise unenforceable(root, f"this model's tool format cannot be held to '{found[0]}'")


def members_of(schema: Json, root: Schema) -> tuple[list[tuple[str, Any, bool]], bool]:
    """Each key of an object with its schema and whether it is required, and if any key will do."""
    check_keywords(schema, root, _OF_OBJECTS)
    given = schema.get("required")
    required = [key for key in given if isinstance(key, str)] if isinstance(given, list) else []
    others = schema.get("additionalProperties", True)
    properties = properties_of(schema)
    properties = properties | {key: others for key in required if key not in properties}
    needed = set(required)
    members = [(k, value, k in needed) for k, value in properties.items() if value is not False]
    is_open = not properties and others is not False
    if is_open and others is not True:
        check_keywords(schema, root, ["additionalProperties"])
    return members, is_open


def string_terminal(schema: Json, root: Schema) -> str:
    """The terminal for a string that is written as it is. Empty if no string fits."""
    check_keywords(schema, root, ["format"])
    if (values := constants(schema)) is not None:
        texts = [literal(value) for value in values if isinstance(value, str)]
        return one_of(texts) if texts else ""
    limits = []
    if isinstance(pattern := schema.get("pattern"), str):
        if is_supported_pattern(pattern):
            # A pattern matches anywhere in a string, unless it may be anchored.
            before, after = "^" in pattern.replace("[^", ""), "$" in pattern
            limits.append(f"({'' if before else 'ANY'} {regex(pattern)} {'' if after else 'ANY'})")
        else:
            check_keywords(schema, root, ["pattern"])
    least, most = (count_of(schema, key) for key in ("minLength", "maxLength"))
    if least or most is not None:
        limits.append(f"/(?s:.{{{least or 0},{'' if most is None else most}}})/")
    return f"({' & '.join(limits)})" if limits else "ANY"


def count_of(schema: Json, key: str) -> int | None:
    value = schema.get(key)
    return value if type(value) is int and value >= 0 else None
