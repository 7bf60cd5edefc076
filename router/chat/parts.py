"""The parts that a reply is split into as it streams. Frozen ones would cost each token more."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import cast

from .conversation import Call, Message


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
    """More of the latest call's."""

    index: int
    text: str


Part = Reasoning | Content | CallStart | Arguments


class Joined:
    """Keeps only the parts' strings. The garbage collector would walk over an object a token."""

    def __init__(self) -> None:
        self._reasoning: list[str] = []
        self.content: list[str] = []
        self._calls: list[tuple[CallStart, list[str]]] = []

    def add(self, parts: Iterable[Part]) -> None:
        for part in parts:
            if isinstance(part, Content):
                self.content.append(part.text)
            elif isinstance(part, Reasoning):
                self._reasoning.append(part.text)
            elif isinstance(part, Arguments):
                self._calls[part.index][1].append(part.text)
            else:
                self._calls.append((part, []))

    def message(self) -> Message:
        calls = (Call(start.id, start.name, "".join(pieces)) for start, pieces in self._calls)
        return Message("assistant", "".join(self.content), "".join(self._reasoning), tuple(calls))


def join_parts(parts: Iterable[Part]) -> Message:
    joined = Joined()
    joined.add(parts)
    return joined.message()


def append_parts(parts: list[Part], more: Iterable[Part]) -> None:
    """A part that goes on from the one before becomes one with it."""
    for part in more:
        if parts and type(part) is type(parts[-1]) and not isinstance(part, CallStart):
            parts[-1] = replace(part, text=cast(Content, parts[-1]).text + part.text)
        else:
            parts.append(part)
