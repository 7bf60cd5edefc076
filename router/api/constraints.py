"""Reads vLLM's `structured_outputs`, and the other spellings of its constraints."""

from typing import Any

import orjson

from ..chat.conversation import Schema, TextConstraint
from ..limits import MAX_SCHEMA_BYTES
from .bodies import SamplingBody, check_bytes, check_json, invalid, unsupported

Constraint = Schema | TextConstraint

_KINDS = {"guided_json": "json", "guided_regex": "regex", "guided_choice": "choice"}
_KINDS |= {"guided_grammar": "grammar", "json_schema": "json", "grammar": "grammar"}
_OPTIONS = "disable_any_whitespace", "disable_fallback"  # that is how it works anyway


def read_constraint(body: SamplingBody, format: Schema | None) -> Constraint | None:
    """The one constraint on an answer, if any. `format` is from the API's own field."""
    given = [(kind, getattr(body, name), name) for name, kind in _KINDS.items()]
    given += [
        (kind, value, f"structured_outputs.{kind[:40]}")
        for kind, value in body.structured_outputs.items()
        if kind not in _OPTIONS
    ]
    # llama.cpp's clients send an empty grammar for none. An empty regex matches an empty answer.
    asked = [
        (kind, value, param)
        for kind, value, param in given
        if not (value is None or value is False or (value == "" and kind != "regex"))
    ]
    found = [*filter(None, [format]), *(_read(*each) for each in asked)]
    if len(found) > 1:
        raise invalid(found[1].param, f"it cannot be combined with '{found[0].param}'")
    return found[0] if found else None


def _read(kind: str, value: Any, param: str) -> Constraint:
    check_bytes(value, param, MAX_SCHEMA_BYTES)
    match kind, value:
        case "json", str():
            try:
                return _read(kind, orjson.loads(value), param)
            except (orjson.JSONDecodeError, orjson.JSONEncodeError) as error:
                raise invalid(param, f"it is not valid JSON: {error}") from error
        case "json", dict():
            check_json(value, param)
            return Schema(value, param, strict=False)
        case "json_object", True:
            return Schema({"type": "object"}, param)
        case "regex", str():
            return TextConstraint("regex", [value], param)
        case "grammar", str():
            return TextConstraint("grammar", [value], param)
        case "choice", [_, *_] if all(isinstance(choice, str) for choice in value):
            return TextConstraint("choice", value, param)
        case "json" | "json_object" | "regex" | "grammar" | "choice", _:
            wanted = {"json": "a schema", "json_object": "true", "choice": "a list of strings"}
            raise invalid(param, f"expected {wanted.get(kind, 'a string')}")
    raise unsupported(param, "this option; use json, json_object, regex, choice or grammar")
