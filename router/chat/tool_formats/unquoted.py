"""Grammars for arguments that are not JSON, where llguidance cannot read the schema for us."""

import re
from typing import Any

from ..json_schema import Json, is_supported_pattern, properties_of, unenforceable
from ..lark import literal, one_of, regex
from .alternatives import Alternatives, required_of

_OF_OBJECTS = {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
_ESCAPE_OR_CLASS = re.compile(r"\\[^Az]|\[(?:\\.|[^\]\\])*\]")


def members_of(
    schema: Json, alternatives: Alternatives
) -> tuple[list[tuple[str, Any, bool]], bool]:
    """Each key of an object with its schema and whether it is required, and if any key will do."""
    alternatives.refuse(_OF_OBJECTS & schema.keys())
    required = dict.fromkeys(required_of(schema))
    others = schema.get("additionalProperties", True)
    properties = properties_of(schema)
    properties = properties | {key: others for key in required if key not in properties}
    members = [
        (key, value, key in required)
        for key, value in properties.items()
        if alternatives.of(value) or key in required
    ]
    is_open = not properties and others is not False
    if is_open and others not in (True, {}):
        alternatives.refuse(["additionalProperties"])
    return members, is_open


def string_terminal(schema: Json, alternatives: Alternatives, closer: str) -> str:
    """The terminal for a string that is written as it is, before `closer`. Empty if none fits."""
    alternatives.refuse(schema.keys() & {"format"})
    if "enum" in schema:
        alternatives.charge(text="".join(schema["enum"]))
        texts = [literal(value) for value in schema["enum"] if closer.strip() not in value]
        return one_of(texts) if texts else ""
    limits = []
    if isinstance(pattern := schema.get("pattern"), str):
        alternatives.charge(text=pattern)
        if is_supported_pattern(pattern):
            # A pattern matches anywhere in a string, unless it may be anchored.
            signs = _ESCAPE_OR_CLASS.sub("", pattern)
            before = "" if "^" in signs or r"\A" in signs else "ANY"
            after = "" if "$" in signs or r"\z" in signs else "ANY"
            limits.append(f"({before} {regex(pattern)} {after})")
        else:
            alternatives.refuse(["pattern"])
    least, most = (count_of(schema, key) for key in ("minLength", "maxLength"))
    if least or most is not None:
        limits.append(f"/(?s:.{{{least or 0},{'' if most is None else most}}})/")
    return f"({' & '.join(limits)})" if limits else "ANY"


def refuse_empty(alternatives: Alternatives) -> None:
    """For a value that cannot be written at all. Unless it is strict, any value will do."""
    if alternatives.root.strict:
        raise unenforceable(alternatives.root, "no value that this model can write fits it")


def count_of(schema: Json, key: str) -> int | None:
    value: Any = schema.get(key)
    return int(value) if type(value) in (int, float) and value >= 0 else None
