"""Remembers what a conversation's text does not say: the ids that were sampled, and its date."""

import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple

import orjson

from .conversation import Call, Conversation, Message
from .divergence import Divergence, Outline, find_divergence
from .json_schema import properties_of
from .reasoning import REASONING_VARIABLES
from .rendering import StoredReply
from .tool_formats.base import to_json

Fetch = Callable[[Sequence[bytes]], Awaitable[dict[bytes, bytes]]]

_VERSION = "turn 5"  # in every key, since routers of different releases share the records
_SORTED = json.JSONEncoder(sort_keys=True)
_DISTINCT_CHARACTERS = 80  # two conversations seldom share a reply this long
_CHANGE_OF_FOLDER = re.compile(r"\Acd [^&\n]+&& *")


@dataclass(frozen=True)
class FoundRecords:
    own: bytes | None = None  # of the latest known turn that has the same messages before it
    previous: bytes | None = None  # of the turn before this one, even if the client has changed it


class _Hashed(NamedTuple):
    """A message's own hash, and the exact and loose keys of the conversation up to its end."""

    meaning: bytes
    exact: bytes
    loose: bytes


class History:
    """Finds the record of a conversation's previous turn, and writes this turn's.

    Prefix caching needs equal token ids, but a reply's text often tokenizes differently from how
    it was sampled, and a template may print today's date. So each turn leaves a record with the
    date and the sampled ids of all the replies so far, and the next turn renders with those.

    A record has two keys, both hashes of the messages up to its reply. The exact key holds it. The
    loose key leaves out what clients often change (space, reasoning, call ids, default arguments),
    and points to the exact key. One record serves the whole next turn, and no other conversation
    can change it. A missing record only costs reuse: the text is then tokenized as it is.

    Two more keys point to it, and serve only to explain a cold turn: one made of the reply alone,
    which outlives a change before it, and one made of all before the reply.
    """

    def __init__(self, model_identity: str, conversation: Conversation) -> None:
        self.conversation, self._messages = conversation, conversation.messages
        tools, variables = conversation.tools, conversation.template_variables
        self._tools = {tool.name: tool for tool in tools}
        listed = [_short(orjson.dumps([t.name, t.description, t.parameters])) for t in tools]
        lasting = {name: x for name, x in variables.items() if name not in REASONING_VARIABLES}
        self._tenant = digest([_VERSION, model_identity, conversation.cache_salt])
        start = self._tenant + digest([listed, lasting])
        self._hashed = [_Hashed(b"", _hash(b"is" + start), _hash(b"like" + start))]
        for message in self._messages:
            self._hashed.append(self._hash_next(message))
        self._outline = Outline(
            digest(variables).hex(),
            listed,
            [each.meaning[:6].hex() for each in self._hashed[1:]],
            list(map(_reasoning_digest, self._messages)),
        )
        self._carried, self._prompt_hash = b"", ""

    async def find_records(self, fetch: Fetch) -> FoundRecords:
        replies = [i for i, message in enumerate(self._messages) if message.role == "assistant"]
        if not replies:
            return FoundRecords()
        # The exact key is asked for alone, since this router usually has it and calls no worker.
        last = replies[-1]
        before, latest = self._hashed[last : last + 2]
        if record := (await fetch([latest.exact])).get(latest.exact):
            return FoundRecords(record, record)
        own = [self._hashed[index + 1].loose for index in reversed(replies)]
        previous = [latest.loose, *self._explaining_keys(before, self._messages[last], latest)]
        pointers = await fetch([*own, *previous[1:]])
        targets = [
            next((pointers[k] for k in keys if k in pointers), b"") for keys in (own, previous)
        ]
        found = await fetch([*{*targets} - {b""}]) if any(targets) else {}
        return FoundRecords(*map(found.get, targets))

    def restore(self, record: bytes) -> tuple[datetime, dict[int, StoredReply]]:
        """The conversation's date, and its sampled replies by their index among the messages."""
        date, entries = orjson.loads(record.partition(b"\n")[2])
        replies = {
            index: StoredReply(lead, tokens)
            for index, reasoning, lead, tokens in entries
            # The ids hold the reasoning, which a client may have left out on purpose.
            if reasoning == self._outline.reasonings[index]
        }
        return datetime.fromisoformat(date), replies

    def compare(
        self, record: bytes, restored: Mapping[int, StoredReply], prompt: Sequence[int]
    ) -> Divergence | None:
        """None if the record's turn was another conversation's, or its tokens have not moved."""
        reusable, length, prompt_hash, *outline = orjson.loads(record.partition(b"\n")[0])
        old, new = Outline(*outline), self._outline
        found = find_divergence(old, new, self.conversation, restored, min(reusable, len(prompt)))
        if found and found.part == "template_variables":
            return None if _short(orjson.dumps(prompt[:length])) == prompt_hash else found
        return found if found and self._continues(old) else None

    def carry(self, prompt: Sequence[int], replies: Mapping[int, StoredReply]) -> None:
        """Does the slow part of this turn's record, as `records` runs on the loop."""
        reasonings = self._outline.reasonings
        self._carried = b",".join(_entry(i, reasonings[i], each) for i, each in replies.items())
        self._prompt_hash = _short(orjson.dumps(prompt))

    def records(
        self, reply: Message, stored: StoredReply | None, date: datetime, length: int, computed: int
    ) -> dict[bytes, bytes]:
        """A record is a line that explains a cold turn, and one with the date and the ids.

        `length` is the prompt's, and `computed` counts the reply's tokens that have KV.
        """
        old, hashed, reasoning = self._outline, self._hash_next(reply), _reasoning_digest(reply)
        messages = [*old.messages, hashed.meaning[:6].hex()]
        outline = [length + computed, length, self._prompt_hash]
        outline += [old.variables, old.tools, messages, [*old.reasonings, reasoning]]
        latest = _entry(len(self._messages), reasoning, stored) if stored else b""
        entries = orjson.Fragment(b"[%b]" % b",".join(filter(None, [self._carried, latest])))
        record = orjson.dumps(outline) + b"\n" + orjson.dumps([date.isoformat(), entries])
        pointers = [hashed.loose, *self._explaining_keys(self._hashed[-1], reply, hashed)]
        if (shortened := tuple(map(_without_change_of_folder, reply.calls))) != reply.calls:
            pointers.append(self._hash_next(replace(reply, calls=shortened)).loose)
        return {hashed.exact: record} | dict.fromkeys(pointers, hashed.exact)

    def _continues(self, old: Outline) -> bool:
        """Whether `old` is this conversation's, and not another's with the same short reply."""
        reply = next(m for m in reversed(self._messages) if m.role == "assistant")
        if reply.calls or len(reply.content) >= _DISTINCT_CHARACTERS:
            return True
        kept = {*self._outline.messages}
        shared = sum(hash_ in kept for hash_ in old.messages)
        return 2 * shared > len(old.messages) or kept.issuperset(old.messages[:-1])

    def _explaining_keys(self, before: _Hashed, reply: Message, hashed: _Hashed) -> list[bytes]:
        own = reply.calls[0].id.encode() if reply.calls else hashed.meaning
        return [_hash(b"reply" + self._tenant + own), _hash(b"before" + before.loose)]

    def _hash_next(self, message: Message) -> _Hashed:
        """Hashes a message that follows all those so far. Its text is hashed only once."""
        content, about, last = message.content, message.name, self._hashed[-1]
        details: list[object] = [message.call_id]
        if message.role == "assistant":
            calls = [[call.name, self._gist(call)] for call in message.calls]
            about, content = digest(calls).hex() if calls else "", content.strip()
            start = len(message.content) - len(message.content.lstrip())
            space = message.content[:start], message.content[start + len(content) :]
            details += [space, message.reasoning, [call.id for call in message.calls]]
        meaning = _hash(orjson.dumps([message.role, about]) + content.encode())
        exact = _hash(last.exact + meaning + orjson.dumps(details))
        return _Hashed(meaning, exact, _hash(last.loose + meaning))

    def _gist(self, call: Call) -> Any:
        """A call's arguments, less the defaults that a client may have filled in."""
        arguments, tool = call.parsed_arguments(), self._tools.get(call.name)
        if tool and isinstance(arguments, dict):
            schemas = properties_of(tool.parameters)
            arguments = {
                name: value
                for name, value in arguments.items()
                if not (isinstance(s := schemas.get(name), dict) and s.get("default", ...) == value)
            }
        return _plain(arguments)


def digest(value: Any) -> bytes:
    return _hash(_SORTED.encode(value).encode())


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _short(data: bytes) -> str:
    return _hash(data)[:8].hex()


def _entry(index: int, reasoning: str, stored: StoredReply) -> bytes:
    return orjson.dumps([index, reasoning, stored.lead, stored.tokens])


def _reasoning_digest(message: Message) -> str:
    return _short(reasoning.encode()) if (reasoning := message.reasoning.strip()) else ""


def _plain(value: Any) -> Any:
    """A value without what clients change in arguments before they send a call back.

    JavaScript writes 1.0 as 1. Claude Code makes 1 of "1", and strips the ends of lines.
    """
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, str):
        return "\n".join(map(str.rstrip, value.split("\n")))
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def _without_change_of_folder(call: Call) -> Call:
    """Claude Code drops `cd FOLDER &&` from a Bash command when it is in that folder already."""
    arguments = call.parsed_arguments() if call.name == "Bash" and "cd " in call.arguments else None
    if not (isinstance(arguments, dict) and isinstance(command := arguments.get("command"), str)):
        return call
    shortened = arguments | {"command": _CHANGE_OF_FOLDER.sub("", command)}
    return call if shortened == arguments else replace(call, arguments=to_json(shortened))
