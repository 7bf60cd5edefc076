"""The parts that a reply is split into as it streams."""

from collections.abc import Iterable
from dataclasses import dataclass

from .conversation import Call, Message


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the latest call's."""

    index: int
    text: str


Part = Reasoning | Content | CallStart | Arguments


def join_parts(parts: Iterable[Part]) -> Message:
    reasoning, content = [], []
    calls: list[tuple[CallStart, list[str]]] = []
    for part in parts:
        match part:
            case Reasoning(text):
                reasoning.append(text)
            case Content(text):
                content.append(text)
            case CallStart():
                calls.append((part, []))
            case Arguments(index, text):
                calls[index][1].append(text)
    return Message(
        "assistant",
        "".join(content),
        "".join(reasoning),
        tuple(Call(start.id, start.name, "".join(arguments)) for start, arguments in calls),
    )
