"""What each generating route implements: a validated request, and the shape of its answer."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...common.errors import RequestError
from ..chat.history import Fetch
from ..model import Model
from ..requests.prompt import Delta, Prompt
from .answer import json_pieces
from .intake import BodyThreads

Json = dict[str, Any]


@dataclass(frozen=True)
class JobContext:
    """What a route needs to turn a request's body into a `Job`."""

    model: Model
    fetch: Fetch
    limit: int  # the most tokens in a prompt and its reply
    threads: BodyThreads
    headers: Mapping[str, str] = field(default_factory=dict)


class Job(ABC):
    def __init__(self, id: str, prompts: list[Prompt], stream: bool) -> None:
        self.id, self.prompts, self.stream = id, prompts, stream
        # An answer's size counts its tokens and their alternatives.
        self.token_size, self.echo_size = 1, 0
        self.created = int(time.time())

    @abstractmethod
    def whole(self, choices: list[Delta]) -> Json:
        """The answer of a request that does not stream, from each choice's joined deltas."""

    @abstractmethod
    def events(self, deltas: list[Delta]) -> bytes:
        """The server-sent events for these deltas."""

    @abstractmethod
    def last_events(self) -> bytes:
        """The events that end a stream whose choices have all finished."""

    @abstractmethod
    def failure_events(self, error: RequestError) -> bytes:
        """The events that end a stream that has begun and cannot go on."""

    def keep_alive(self) -> bytes:
        """What a stream gets while it has nothing else, so that its client goes on waiting."""
        return b": keep-alive\n\n"


class StreamedError(RequestError):
    """A refusal that a client understands only as a stream, with these events."""

    def __init__(self, error: RequestError, events: bytes) -> None:
        super().__init__(error.message, status=error.status, param=error.param, code=error.code)
        self.events = events


def named_event(body: Json) -> bytes:
    return f"event: {body['type']}\n".encode() + server_sent_event(body)


def server_sent_event(body: Json) -> bytes:
    return b"".join([b"data: ", *json_pieces(body), b"\n\n"])
