"""Builds the output items of a /v1/responses answer, and the stream events that announce them."""

import contextlib
from collections.abc import Mapping
from typing import Any

import orjson

from ...chat.conversation import CallStart, Content, Part, Reasoning
from ..content import seal
from ..job import Json, named_event
from .tools import Origin, custom_input

# For each type of item: the prefix of its id, and the name of the events that carry its text.
_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
    "tool_search_call": ("tsc", ""),
}
_STREAMED = "reasoning", "message", "function_call"  # the others' text must first be whole
_INDEX_DIGITS = 6


def response_of(item_id: str) -> str:
    """An item's id holds its response's, so that a reference needs no index to be found."""
    return "resp_" + item_id.partition("_")[2][:-_INDEX_DIGITS]


class ResponseItems:
    """Turns a reply's parts into items. They come one after another, so only the last is open."""

    def __init__(
        self, response_id: str, origins: Mapping[str, Origin], seals: bool, streams: bool
    ) -> None:
        """`seals` says that reasoning items also get `encrypted_content`."""
        self.items: list[Json] = []
        self._stem, self._origins, self._seals = response_id.removeprefix("resp_"), origins, seals
        self._streams, self._number = streams, 0  # the next event's `sequence_number`
        self._unsent: list[bytes] = []
        self._kind = ""  # the type of the open item
        self._pieces: list[str] = []  # its text
        # Its delta events differ only in their number and text. This is the JSON before each.
        self._frame: tuple[bytes, bytes] | None = None

    def announce(self, event: str, fields: Json) -> None:
        """Serializes an event at once, since the items in it change afterwards."""
        if self._streams:
            self._unsent.append(response_event(event, self._number, fields))
            self._number += 1

    def take_events(self) -> bytes:
        unsent = b"".join(self._unsent)
        self._unsent.clear()
        return unsent

    def add(self, part: Part) -> None:
        if isinstance(part, Content):
            if self._kind != "message":
                self._open("message", role="assistant", content=[])
        elif isinstance(part, CallStart):
            self._open_call(part)
            return
        elif isinstance(part, Reasoning) and self._kind != "reasoning":
            self._open("reasoning", summary=[], content=[])
        self._pieces.append(part.text)
        if self._frame:
            (start, middle), text = self._frame, orjson.dumps(part.text)
            self._unsent.append(b"%b%d%b%b}\n\n" % (start, self._number, middle, text))
            self._number += 1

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
            self.announce(*self._text_event("done", name=item["name"], arguments=text))
        elif self._kind == "custom_tool_call":
            item["input"] = custom_input(text)
            self.announce(*self._text_event("delta", delta=item["input"]))
            self.announce(*self._text_event("done", input=item["input"]))
        elif self._kind == "tool_search_call":
            item["arguments"] = text
            with contextlib.suppress(orjson.JSONDecodeError):
                orjson.loads(text)
                item["arguments"] = orjson.Fragment(text.replace("\n", " ").replace("\r", " "))
        else:
            item["content"] = [self._part(text)]
            if self._seals and self._kind == "reasoning":
                item["encrypted_content"] = seal(text)
            self.announce(*self._text_event("done", text=text))
            self.announce("content_part.done", self._place() | {"part": item["content"][0]})
        item["status"] = status
        self.announce("output_item.done", {"output_index": len(self.items) - 1, "item": item})
        self._kind, self._pieces = "", []

    def _open_call(self, call: CallStart) -> None:
        origin = self._origins.get(call.name) or Origin("function_call", call.name)
        named = {"name": origin.name} | (
            {"namespace": origin.namespace} if origin.namespace else {}
        )
        fields: dict[str, Json] = {
            "function_call": named | {"arguments": ""},
            "custom_tool_call": named | {"input": ""},
            "tool_search_call": {"execution": "client", "arguments": {}},
        }
        self._open(origin.item, call_id=call.id, **fields[origin.item])

    def _open(self, kind: str, **fields: Any) -> None:
        self.close("completed")
        item_id = f"{_KINDS[kind][0]}_{self._stem}{len(self.items):0{_INDEX_DIGITS}x}"
        item = {"id": item_id, "type": kind, "status": "in_progress", **fields}
        self._kind, self._frame = kind, None
        self.items.append(item)
        if self._streams and kind in _STREAMED:
            name, empty = self._text_event("delta")
            event = response_event(name, 0, empty | {"delta": ""})
            start, rest = event.split(b"0", 1)  # no name has a digit
            self._frame = start, rest.removesuffix(b'""}\n\n')
        self.announce("output_item.added", {"output_index": len(self.items) - 1, "item": item})
        if "content" in item:
            self.announce("content_part.added", self._place() | {"part": self._part("")})

    def _part(self, text: str) -> Json:
        extra: Json = {"annotations": [], "logprobs": []} if self._kind == "message" else {}
        return {"type": _KINDS[self._kind][1], "text": text, **extra}

    def _place(self) -> Json:
        place = {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}
        return place | {"content_index": 0} if "content" in self.items[-1] else place

    def _text_event(self, stage: str, **fields: Any) -> tuple[str, Json]:
        extra: Json = {"logprobs": []} if self._kind == "message" else {}
        return f"{_KINDS[self._kind][1]}.{stage}", self._place() | fields | extra


def response_event(event: str, number: int, fields: Json) -> bytes:
    return named_event({"type": f"response.{event}", "sequence_number": number, **fields})
