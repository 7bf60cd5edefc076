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

_VERSION = "turn 2"  # routers of different releases share the workers' records


@dataclass(frozen=True)
class Memory:
    date: datetime
    replies: Mapping[int, StoredReply]  # by the message's index


class History:
    def __init__(self, model_identity: str, conversation: Conversation) -> None:
        self._messages = conversation.messages
        tools = [[tool.name, tool.description, tool.parameters] for tool in conversation.tools]
        context = [model_identity, conversation.cache_salt, tools, conversation.template_variables]
        self._exact, self._loose = (digest([_VERSION, kind, context]) for kind in ("is", "like"))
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
        if message.role == "assistant":
            calls = [[call.name, _meaning(call)] for call in message.calls]
            meaning = digest([message.role, message.content.strip(), calls])
            details = [message.content, message.reasoning, [call.id for call in message.calls]]
        else:
            meaning, details = digest([message.role, message.content, message.name]), []
        exact = digest([self._exact.hex(), meaning.hex(), details, message.call_id])
        return exact, digest([self._loose.hex(), meaning.hex()])


def digest(value: Any) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()


def _entry(index: int, message: Message, stored: StoredReply) -> bytes:
    return orjson.dumps([index, _reasoning_digest(message), stored.lead, stored.tokens])


def _reasoning_digest(message: Message) -> str:
    return digest(message.reasoning.strip()).hex()


def _meaning(call: Call) -> Any:
    """JavaScript clients send 1.0 back as 1."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    return json.loads(json.dumps(call.parsed_arguments()), parse_float=number)
