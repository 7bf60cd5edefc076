"""Stored responses. They are records on the decode workers, so any router finds them.

A response has two: its conversation, for `previous_response_id`, and its response object. Deleting
empties both and leaves a third, since other routers may still hold copies of the first two.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence

import orjson

from ....common.errors import RequestError
from ....common.record_store import MAX_RECORD_BYTES
from ...chat.conversation import Call, Message
from ...chat.history import Fetch, digest
from ...limits import check_text
from ..job import Json
from .response_items import response_of

# Each is part of a key, and ends with the version of its record's format.
_CONVERSATION, _OBJECT, _DELETED = "response 3", "response object 1", "response deleted 1"
_WHY = "it was not stored, has been deleted or evicted, or had another cache_salt"


def serialize(messages: Iterable[Message]) -> bytes:
    """Messages as the items of a JSON list, each with a comma before it."""
    fields = "role", "content", "reasoning", "calls", "name", "call_id"
    return b"".join(b"," + orjson.dumps({f: getattr(m, f) for f in fields}) for m in messages)


def deserialize(value: bytes) -> tuple[list[Json], list[Message]]:
    """The tools that a stored conversation loaded on its way, and its messages."""
    tools, *messages = orjson.loads(value)
    return tools, [
        Message(
            **fields | {"calls": tuple(Call(**call) for call in fields["calls"])},
            param=f"message {index} of the previous response",
        )
        for index, fields in enumerate(messages)
    ]


class ResponseStore:
    def __init__(self, fetch: Fetch, cache_salt: str) -> None:
        self._fetch, self._cache_salt = fetch, cache_salt

    def records(self, response: Json, serialized: bytes) -> dict[bytes, bytes]:
        """`serialized` is the loaded tools' JSON, then the messages. Empty if it is too large."""
        values = {_CONVERSATION: b"[%b]" % serialized, _OBJECT: orjson.dumps(response)}
        if max(map(len, values.values())) > MAX_RECORD_BYTES:
            return {}
        return {self._key(kind, response["id"]): value for kind, value in values.items()}

    async def conversation(self, id_: str) -> bytes:
        if found := (await self._find(_CONVERSATION, [id_])).get(id_):
            return found
        raise RequestError(
            f"the response '{id_}' was not found: {_WHY}; send the whole conversation as 'input'",
            param="previous_response_id",
            code="previous_response_not_found",
        )

    async def response(self, id_: str) -> bytes:
        if found := (await self._find(_OBJECT, [id_])).get(id_):
            return found
        message = f"the response '{id_[:200]}' was not found: {_WHY}"
        raise RequestError(message, status=404, code="response_not_found")

    async def referenced(self, references: Mapping[int, str]) -> Callable[[], dict[int, Json]]:
        """Fetches the items with these ids. Returns the work of reading them, for a thread."""
        found = await self._find(_OBJECT, [*set(map(response_of, references.values()))])

        def read() -> dict[int, Json]:
            items = {x["id"]: x for value in found.values() for x in orjson.loads(value)["output"]}
            for index, id_ in references.items():
                if id_ not in items:
                    message = f"the item '{id_[:200]}' was not found: {_WHY}; send the item itself"
                    param = f"input[{index}].id"
                    raise RequestError(message, status=404, param=param, code="item_not_found")
            # Each reference is a few bytes, and may stand for megabytes.
            counts = Counter(references.values())
            check_text(sum(len(orjson.dumps(items[i])) * n for i, n in counts.items()), "input")
            return {index: items[id_] for index, id_ in references.items()}

        return read

    async def delete(
        self, id_: str, replace_records: Callable[[Mapping[bytes, bytes]], Awaitable[bool]]
    ) -> None:
        keys = [self._key(kind, id_) for kind in (_CONVERSATION, _OBJECT, _DELETED)]
        emptied = dict(zip(keys, [b"", b"", b"1"], strict=True))
        found = await self._fetch(keys)
        # A repeated deletion is sent again, in case a worker missed the first.
        if found and not await replace_records(emptied):
            message = "a decode worker did not confirm the deletion; retry"
            raise RequestError(message, status=503, code="worker_lost")
        if not found or keys[-1] in found:
            message = f"the response '{id_[:200]}' was not found: {_WHY}"
            raise RequestError(message, status=404, code="response_not_found")

    async def _find(self, kind: str, ids: Sequence[str]) -> dict[str, bytes]:
        keys = {id_: (self._key(kind, id_), self._key(_DELETED, id_)) for id_ in ids}
        found = await self._fetch([key for pair in keys.values() for key in pair]) if ids else {}
        return {
            i: found[key] for i, (key, gone) in keys.items() if found.get(key) and gone not in found
        }

    def _key(self, kind: str, id_: str) -> bytes:
        return digest([kind, self._cache_salt, id_])
