"""Builds a response's output items from a reply's parts, with the events that announce them."""

import secrets
from typing import Any

from ...chat.parts import CallStart, Content, Part, Reasoning
from ..job import Json
from .events import Events, Frame, delta_frame

# For each type of item: the prefix of its id, and the name of the events that carry its text.
_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}


class Output:
    """Items come one after another, so only the last can be open."""

    def __init__(self, events: Events) -> None:
        self.items: list[Json] = []
        self._events, self._announce = events, events.announce
        self._kind = ""  # of the open item
        self._pieces: list[str] = []
        self._frame: Frame = b"", b""  # the same for each of its tokens

    def add(self, part: Part) -> None:
        if isinstance(part, Content):
            if self._kind != "message":
                self._open("message", role="assistant", content=[])
        elif isinstance(part, CallStart):
            self._open("function_call", call_id=part.id, name=part.name, arguments="")
            return
        elif isinstance(part, Reasoning) and self._kind != "reasoning":
            self._open("reasoning", summary=[], content=[])
        self._pieces.append(part.text)
        self._events.announce_delta(self._frame, part.text)

    def finish(self, status: str) -> None:
        # An empty reply is still a turn, which a client must be able to send back.
        if not self.items:
            self._open("message", role="assistant", content=[])
        self.close(status)

    def close(self, status: str) -> None:
        if not self._kind:
            return
        item, text = self.items[-1], "".join(self._pieces)
        if self._kind == "function_call":
            item["arguments"] = text
            self._announce(*self._text_event("done", name=item["name"], arguments=text))
        else:
            item["content"] = [self._part(text)]
            self._announce(*self._text_event("done", text=text))
            self._announce("content_part.done", self._place() | {"part": item["content"][0]})
        item["status"] = status
        self._announce("output_item.done", {"output_index": len(self.items) - 1, "item": item})
        self._kind, self._pieces = "", []

    def _open(self, kind: str, **fields: Any) -> None:
        self.close("completed")
        item_id = f"{_KINDS[kind][0]}_{secrets.token_hex(12)}"
        item = {"id": item_id, "type": kind, "status": "in_progress", **fields}
        self._kind = kind
        self.items.append(item)
        self._frame = delta_frame(*self._text_event("delta"))
        self._announce("output_item.added", {"output_index": len(self.items) - 1, "item": item})
        if kind != "function_call":
            self._announce("content_part.added", self._place() | {"part": self._part("")})

    def _part(self, text: str) -> Json:
        extra: Json = {"annotations": [], "logprobs": []} if self._kind == "message" else {}
        return {"type": _KINDS[self._kind][1], "text": text, **extra}

    def _place(self) -> Json:
        place = {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}
        return place if self._kind == "function_call" else place | {"content_index": 0}

    def _text_event(self, stage: str, **fields: Any) -> tuple[str, Json]:
        extra: Json = {"logprobs": []} if self._kind == "message" else {}
        return f"{_KINDS[self._kind][1]}.{stage}", self._place() | fields | extra
