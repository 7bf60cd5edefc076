"""A conversation, in the one form that every route reduces its request to."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

from ..request_limits import MAX_SCHEMA_DEPTH
from ..text.json_size import deeper_than

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    name: str
    arguments: str  # JSON, unless the call was cut short or the model erred

    def parsed_arguments(self) -> Any:
        """The text itself if it is not JSON that a template could write out again."""
        try:
            value = json.loads(self.arguments.strip() or "{}")
            json.dumps(value, ensure_ascii=False).encode()  # fails on half a surrogate pair
        except (ValueError, RecursionError):
            return self.arguments
        return self.arguments if deeper_than(MAX_SCHEMA_DEPTH, value) else value


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    name: str | None = None
    call_id: str | None = None  # the call that a tool message answers


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool
    param: str  # where the request has `parameters`, for errors


@dataclass(frozen=True)
class Conversation:
    """All that decides a prompt. `tool_choice` is absent, so changing it costs no cache."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    template_variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    cache_salt: str = ""


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Clients may send results as they finish, but most templates show a result without its id."""
    ordered: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        calls = ordered[-1].calls if are_results and ordered else ()
        places: dict[str | None, int] = {call.id: place for place, call in enumerate(calls)}
        ordered += sorted(run, key=lambda message: places.get(message.call_id, len(places)))
    return ordered


@dataclass(frozen=True)
class Schema:
    value: dict[str, Any]
    param: str


@dataclass(frozen=True)
class Rules:
    """What a reply may be."""

    offered: Sequence[Tool] = ()
    allowed: Sequence[Tool] = ()
    must_call: bool = False
    parallel: bool = True
    answer: Schema | None = None
