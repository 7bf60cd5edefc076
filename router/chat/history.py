"""Remembers what a conversation's text does not say: the ids that were sampled, and its date.

Each turn leaves a record of all the replies so far. One record thus serves the next turn, and no
other conversation can change it. Its key is a hash of the messages. A second key, which leaves out
what clients often change, points to it.
"""

import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import orjson

from .conversation import Call, Conversation, Message
from .rendering import StoredReply

Fetch = Callable[[Sequence[bytes]], Awaitable[dict[bytes, bytes]]]

_VERSION = "turn 3"  # routers of different releases share the workers' records
_SORTED = json.JSONEncoder(sort_keys=True)


@dataclass(frozen=True)
class Memory:
    date: datetime
    replies: Mapping[int, StoredReply]  # by the message's index


class History:
    def __init__(self, model_identity: str, conversation: Conversation) -> None:
        self._messages = conversation.messages
        tools = [[tool.name, tool.description, tool.parameters] for tool in conversation.tools]
        context = [model_identity, conversation.cache_salt, tools, conversation.template_variables]
        start = digest([_VERSION, context])
        self._exact, self._loose = _hash(b"is" + start), _hash(b"like" + start)
        self._carried = b""
        self._replies: list[tuple[bytes, bytes]] = []  # the two keys of each
        for message in self._messages:
            self._exact, self._loose = self._keys_after(message)
            if message.role == "assistant":
                self._replies.append((self._exact, self._loose))

    async def recall(self, fetch: Fetch) -> Memory | None:
        """From the latest turn that is known and still has the same history."""
        if not self._replies or not (record := await self._find(fetch)):
            return None
        date, entries = orjson.loads(record)
        replies = {
            index: StoredReply(lead, tokens)
            for index, reasoning, lead, tokens in entries
            # The ids hold the reasoning, which a client may have left out on purpose.
            if reasoning == _reasoning_digest(self._messages[index])
        }
        return Memory(datetime.fromisoformat(date), replies)

    def carry(self, replies: Mapping[int, StoredReply]) -> None:
        """Writes out the earlier replies now, since `records` runs on the event loop."""
        entries = (
            _entry(index, self._messages[index], stored) for index, stored in replies.items()
        )
        self._carried = b",".join(entries)

    def records(
        self, reply: Message, stored: StoredReply | None, date: datetime
    ) -> dict[bytes, bytes]:
        latest = _entry(len(self._messages), reply, stored) if stored else b""
        entries = orjson.Fragment(b"[%b]" % b",".join(filter(None, [self._carried, latest])))
        exact, loose = self._keys_after(reply)
        return {exact: orjson.dumps([date.isoformat(), entries]), loose: exact}

    async def _find(self, fetch: Fetch) -> bytes | None:
        # Asked for alone, since the usual case then needs no word with any worker.
        latest = self._replies[-1][0]
        if record := (await fetch([latest])).get(latest):
            return record
        keys = [loose for _, loose in reversed(self._replies)]
        pointers = await fetch(keys)
        target = next((pointers[key] for key in keys if key in pointers), None)
        return (await fetch([target])).get(target) if target else None

    def _keys_after(self, message: Message) -> tuple[bytes, bytes]:
        """Every turn does this for every message, so a text is hashed once, and as it is."""
        content, about = message.content, message.name
        details: list[object] = [message.call_id]
        if message.role == "assistant":
            calls = [[call.name, _meaning(call)] for call in message.calls]
            about, content = digest(calls).hex() if calls else "", content.strip()
            start = len(message.content) - len(message.content.lstrip())
            space = message.content[:start], message.content[start + len(content) :]
            details += [space, message.reasoning, [call.id for call in message.calls]]
        meaning = _hash(orjson.dumps([message.role, about]) + content.encode())
        exact = _hash(self._exact + meaning + orjson.dumps(details))
        return exact, _hash(self._loose + meaning)


def digest(value: Any) -> bytes:
    return _hash(_SORTED.encode(value).encode())


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _entry(index: int, message: Message, stored: StoredReply) -> bytes:
    return orjson.dumps([index, _reasoning_digest(message), stored.lead, stored.tokens])


def _reasoning_digest(message: Message) -> str:
    return _hash(reasoning.encode()).hex() if (reasoning := message.reasoning.strip()) else ""


def _meaning(call: Call) -> Any:
    """JavaScript clients send 1.0 back as 1."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    return json.loads(json.dumps(call.parsed_arguments()), parse_float=number)
