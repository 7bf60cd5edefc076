"""The most that one request may ask for, and checks of it. docs/api.md lists every limit."""

from collections.abc import Iterable
from typing import Any

from ..common.errors import RequestError

MAX_BODY_BYTES = 32 << 20
MAX_BODY_SECONDS = 60
MAX_BODY_DEPTH = 128
# Parsing JSON holds the GIL, for a time that depends on these two counts and not on its length.
MAX_JSON_VALUES = 1 << 20
MAX_JSON_CONTAINERS = 1 << 18

MAX_MESSAGES = 16384
MAX_CALLS = 1024  # in one message
MAX_TEXT_CHARACTERS = 8 << 20
MAX_PROMPTS = 1024
MAX_REQUEST_TOKENS = 1 << 20
MAX_ECHO_CHARACTERS = 16 << 20

MAX_TOOLS = 512
MAX_TOOLS_BYTES = 4 << 20
MAX_SCHEMA_BYTES = 512 << 10
MAX_SCHEMA_DEPTH = 64
MAX_GRAMMAR_BYTES = 8 << 20  # written for one request; reading its schemas counts too

MAX_ANSWER_SIZE = 1 << 22  # tokens and their alternatives
MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_TOKENS = 1024
MAX_BIASES = 16384
MAX_BATCH_BIASES = 1 << 20  # each prompt has its own copy
MAX_BATCH_GRAMMAR_BYTES = 16 << 20  # and of a constraint
MAX_METADATA = 16
MAX_SHORT_STRING = 4096

CONTEXT_CODE, _CONTEXT_WORDS = "context_length_exceeded", "This model's maximum context length is"


def over_limit(param: str | None, limit: int, unit: str) -> RequestError:
    """The error for a field over its limit, or with no `param` for the body as a whole."""
    message = f"{repr(param) if param else 'the body'} exceeds the limit of {limit:,} {unit}"
    return RequestError(message, param=param, code="limit_exceeded")


def check_answer_size(size: int) -> None:
    if size > MAX_ANSWER_SIZE:
        raise RequestError(
            f"the answer exceeds the limit of {MAX_ANSWER_SIZE:,} tokens and their alternatives: "
            "ask for fewer choices, tokens or logprobs, or stream it without 'echo'",
            code="limit_exceeded",
        )


class ContextOverflow(RequestError):
    """Agents match this error's code or its first words, and then shorten their history."""

    def __init__(self, param: str, limit: int, tokens: int | None = None, room: int = 1) -> None:
        """`tokens` is None for a prompt that is refused before it is all counted."""
        self.limit, self.tokens = limit, tokens and tokens + room
        has = f"more than {limit}" if tokens is None else f"{tokens}"
        super().__init__(
            f"{_CONTEXT_WORDS} {limit} tokens. However, '{param}' has {has} tokens, and the answer "
            f"needs room for {room}.",
            param=param,
            code=CONTEXT_CODE,
        )


def check_text(characters: int, param: str) -> None:
    if characters > MAX_TEXT_CHARACTERS:
        limit = f"the limit of {MAX_TEXT_CHARACTERS:,} characters"
        problem = f"{_CONTEXT_WORDS} exceeded: '{param}' exceeds {limit}"
        raise RequestError(problem, param=param, code=CONTEXT_CODE)


_SLICE_BYTES = 1 << 16  # other threads run between slices


def check_value_counts(texts: Iterable[bytes], param: str | None) -> None:
    """Counts the values in JSON texts without parsing them."""
    values = containers = 0
    for text in texts:
        for structure in _outside_strings(text):
            opened = structure.count(b"[") + structure.count(b"{")
            containers += opened
            values += opened + structure.count(b",") + structure.count(b":")
            if containers > MAX_JSON_CONTAINERS:
                raise over_limit(param, MAX_JSON_CONTAINERS, "JSON objects and arrays")
            if values > MAX_JSON_VALUES:
                raise over_limit(param, MAX_JSON_VALUES, "JSON keys and values")


def deeper_than(limit: int, value: Any) -> bool:
    level = [value]
    for _ in range(limit + 1):
        nested = [item for item in level if isinstance(item, (dict, list))]
        if not nested:
            return False
        level = [x for item in nested for x in (item.values() if isinstance(item, dict) else item)]
    return True


def _outside_strings(text: bytes) -> Iterable[bytes]:
    in_string = escaped = False
    for start in range(0, len(text), _SLICE_BYTES):
        piece = text[start + escaped : start + _SLICE_BYTES].replace(b"\\\\", b"")
        escaped = piece.endswith(b"\\")
        parts = piece.replace(b'\\"', b"").split(b'"')
        yield b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
