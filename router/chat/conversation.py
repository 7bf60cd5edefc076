"""A conversation, in the one form that every route reduces it to, and the parts of a reply."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

from ..limits import MAX_SCHEMA_DEPTH, deeper_than

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    name: str
    arguments: str  # JSON, unless the call was cut short or the model erred

    def parsed_arguments(self) -> Any:
        """The arguments as a value, or as their text if a template could not write that as JSON."""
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
    param: str = field(default="", compare=False)  # its path in the request


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool
    param: str  # the path of `parameters` in the request, for errors
    enforced: dict[str, Any] | None = None  # a narrower schema for the grammar, which is not shown


@dataclass(frozen=True)
class Conversation:
    """All that decides a prompt. `tool_choice` is absent, so changing it costs no cache."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    template_variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    cache_salt: str = ""
    prefill: Message | None = None  # the start of the reply, which the model continues


@dataclass(frozen=True)
class Schema:
    value: dict[str, Any]
    param: str
    strict: bool = True  # what cannot be enforced is an error, and is not left out


@dataclass(frozen=True)
class TextConstraint:
    """Structured output that is not JSON."""

    kind: Literal["regex", "choice", "grammar"]
    texts: Sequence[str]  # only a choice has several
    param: str


@dataclass(frozen=True)
class ReplyRules:
    """What a reply may be, from `tools`, `tool_choice` and the response format."""

    offered: Sequence[Tool] = ()  # all that the model has been shown
    allowed: Sequence[Tool] = ()  # those that may be called
    must_call: bool = False
    parallel: bool = True
    answer: Schema | TextConstraint | None = None  # a reply that is no call must fit this
    aliases: Mapping[str, str] = field(default_factory=dict)  # tools' names, by shorter ones

    @property
    def allows_prose(self) -> bool:
        return not (self.must_call or self.answer)


# Where the prompt leaves the model: free to think, in a thought, past one, or in a prefill.
ReplyStart = Literal["free", "thinking", "answering", "continuing"]


# The parts that a reply is split into as it streams. They are not frozen, which is slower to build.
@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Content:
    text: str


@dataclass(slots=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(slots=True)
class Arguments:
    """More of the JSON arguments of the latest call."""

    index: int
    text: str


Part = Reasoning | Content | CallStart | Arguments


class MessageBuilder:
    """Joins parts, in linear time. It keeps mostly strings, which the GC need not walk."""

    def __init__(self) -> None:
        self._runs: list[tuple[Part, list[str]]] = []  # the first part of each, and its texts
        self._kind: type[Part] = CallStart  # of the last run

    def add(self, parts: Iterable[Part]) -> None:
        for part in parts:
            if isinstance(part, CallStart):
                self._runs.append((part, []))
            elif type(part) is self._kind:
                self._runs[-1][1].append(part.text)
            else:
                self._runs.append((part, [part.text]))
            self._kind = type(part)

    def parts(self) -> list[Part]:
        """The parts so far, with neighbours of one kind merged."""
        return [
            part if isinstance(part, CallStart) else replace(part, text="".join(texts))
            for part, texts in self._runs
        ]

    def message(self) -> Message:
        content: list[str] = []
        reasoning: list[str] = []
        calls: list[tuple[CallStart, list[str]]] = []
        for part, texts in self._runs:
            if isinstance(part, CallStart):
                calls.append((part, []))
            elif isinstance(part, Arguments):
                calls[part.index][1].extend(texts)
            else:
                (content if isinstance(part, Content) else reasoning).extend(texts)
        made = tuple(Call(start.id, start.name, "".join(pieces)) for start, pieces in calls)
        return Message("assistant", "".join(content), "".join(reasoning), made)


def join_parts(parts: Iterable[Part]) -> Message:
    joined = MessageBuilder()
    joined.add(parts)
    return joined.message()


def merge_parts(parts: Iterable[Part]) -> list[Part]:
    merged = MessageBuilder()
    merged.add(parts)
    return merged.parts()


def append_parts(parts: list[Part], more: Iterable[Part]) -> None:
    """Extends `parts`, merging each part into the one before it if they are of one kind."""
    for part in more:
        if parts and type(part) is type(parts[-1]) and not isinstance(part, CallStart):
            parts[-1] = replace(part, text=cast(Content, parts[-1]).text + part.text)
        else:
            parts.append(part)
