"""Builds the content blocks of a Messages answer, and the stream events that carry them."""

from typing import Any

import orjson

from ...chat.conversation import Arguments, CallStart, Content, Part, Reasoning
from ...chat.tool_formats.base import to_json
from ..content import seal
from ..job import Json, named_event

_INVALID = "INVALID_JSON"
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class ContentBlocks:
    """Turns a reply's parts into blocks. They come one after another, so only the last is open."""

    def __init__(self, hides_thinking: bool) -> None:
        """A hidden thought travels in its block's signature, so that it still comes back."""
        self.blocks: list[Json] = []
        self._hides_thinking = hides_thinking
        self._kind = ""  # the type of the open block
        self._pieces: list[str] = []  # its text
        self._frame = b""  # the JSON before the text of its delta events; empty if it has none

    def add(self, part: Part) -> bytes:
        """Returns the events for it."""
        if isinstance(part, CallStart):
            return self._open({"type": "tool_use", "id": part.id, "name": part.name, "input": {}})
        events = b""
        if isinstance(part, Content) and self._kind != "text":
            events = self._open({"type": "text", "text": ""})
        elif isinstance(part, Reasoning) and self._kind != "thinking":
            events = self._open({"type": "thinking", "thinking": "", "signature": ""})
        elif isinstance(part, Arguments) and not (self._pieces or part.text.startswith("{")):
            self._frame = b""  # it is no object, and will be sent inside one
        self._pieces.append(part.text)
        return events + self._frame + orjson.dumps(part.text) + b"}}\n\n" if self._frame else events

    def close(self) -> bytes:
        if not self._kind:
            return b""
        block, text, events = self.blocks[-1], "".join(self._pieces), b""
        if self._kind == "tool_use":
            block["input"] = orjson.Fragment(written := _write_input(text))
            events = b"" if self._frame else self._delta("input_json_delta", partial_json=written)
        elif self._kind == "thinking":
            block["thinking"], hidden = ("", text) if self._hides_thinking else (text, "")
            block["signature"] = seal(hidden)
            events = self._delta("signature_delta", signature=block["signature"])
        else:
            block["text"] = text
        self._kind, self._pieces = "", []
        return events + named_event({"type": "content_block_stop", "index": len(self.blocks) - 1})

    def _open(self, block: Json) -> bytes:
        events = self.close()
        self._kind = block["type"]
        self.blocks.append(block)
        kind, key = _DELTAS[self._kind]
        is_hidden = self._kind == "thinking" and self._hides_thinking
        self._frame = b"" if is_hidden else self._delta(kind, **{key: ""}).removesuffix(b'""}}\n\n')
        start = {"type": "content_block_start", "index": len(self.blocks) - 1}
        return events + named_event(start | {"content_block": block})

    def _delta(self, kind: str, **fields: str) -> bytes:
        place = {"type": "content_block_delta", "index": len(self.blocks) - 1}
        return named_event(place | {"delta": {"type": kind, **fields}})


def _write_input(arguments: str) -> str:
    """`input` must be an object. What is not one is wrapped, so that the client can report it."""
    try:
        if isinstance(orjson.loads(arguments), dict):
            return arguments
    except orjson.JSONDecodeError:
        pass
    return orjson.dumps({_INVALID: arguments}).decode()


def read_input(value: Any) -> str:
    """A call's arguments as the model wrote them, from the `input` that a client sends back."""
    is_wrapped = isinstance(value, dict) and len(value) == 1
    return text if is_wrapped and isinstance(text := value.get(_INVALID), str) else to_json(value)
