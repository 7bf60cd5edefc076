"""Receives a request's body within its limits, and lends it threads for its preparation.

Parsing, rendering and tokenizing run in threads, so that the event loop keeps moving tokens.
"""

import asyncio
import codecs
import contextlib
import gc
import re
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import orjson
from fastapi import Request
from starlette.requests import ClientDisconnect

from ...common.errors import RequestError
from .. import limits
from ..limits import MAX_BODY_BYTES, MAX_BODY_DEPTH, MAX_BODY_SECONDS, over_limit

_Result = TypeVar("_Result")
ParseJson = Callable[[], dict[str, Any]]

# Each size class has its own threads, so that no body waits behind a much larger one. They are
# few, since the event loop competes with every one of them for the GIL.
_SIZE_CLASSES = ((64 << 10, 2), (1 << 20, 2), (MAX_BODY_BYTES, 1))  # the most bytes, and threads
_CLASS_BYTES = 128 << 20  # of one class's bodies that are arriving, waiting or being parsed
_SMALL_BYTES = 8 << 10
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]\w\w\\u[dD])[c-fC-F]\w\w)"
)


@dataclass(frozen=True)
class BodyThreads:
    """The threads for the CPU work on one request."""

    executor: ThreadPoolExecutor | None = None
    is_small: bool = False

    async def run(self, work: Callable[[], _Result], linear: bool = False) -> _Result:
        """`linear` work takes time in proportion to the body, so a small body needs no thread."""
        if linear and self.is_small:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self.executor, work)


class Intake:
    def __init__(self) -> None:
        self._executors = [ThreadPoolExecutor(n, f"prepare-{most}") for most, n in _SIZE_CLASSES]
        self._bytes = [0] * len(_SIZE_CLASSES)

    @contextlib.asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[tuple[ParseJson, BodyThreads]]:
        """Yields what parses the body, once. Its bytes count against its class until the exit."""
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise _too_large()
        pieces: list[bytes] = []
        size = 0
        try:
            async with _within_deadline():
                async for piece in request.stream():
                    size = self._grow(size, size + len(piece))
                    pieces.append(piece)
            executor = self._executors[_class_of(size)]
            yield partial(_parse, pieces), BodyThreads(executor, size <= _SMALL_BYTES)
        finally:
            self._bytes[_class_of(size)] -= size

    def _grow(self, before: int, after: int) -> int:
        old, new = _class_of(before), _class_of(after)
        if self._bytes[new] + after - (before if old == new else 0) > _CLASS_BYTES:
            message = "too many requests of this size are being read; retry shortly"
            raise RequestError(message, status=429, code="overloaded")
        self._bytes[old] -= before
        self._bytes[new] += after
        return after


def _class_of(size: int) -> int:
    for index, (most, _) in enumerate(_SIZE_CLASSES):
        if size <= most:
            return index
    raise _too_large()


def _too_large() -> RequestError:
    message = f"the body exceeds the limit of {MAX_BODY_BYTES >> 20} MiB"
    return RequestError(message, status=413, code="body_too_large")


@contextlib.asynccontextmanager
async def _within_deadline() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            yield
    except ClientDisconnect as error:
        raise RequestError("the body was cut off") from error
    except TimeoutError as error:
        message = f"the body did not arrive within the limit of {MAX_BODY_SECONDS} s"
        raise RequestError(message, status=408, code="body_timeout") from error


def _brackets(body: bytes) -> int:
    return body.count(b"[") + body.count(b"{")


def _loads(body: bytes) -> Any:
    """Half a surrogate pair, as a client leaves when it cuts a tool's output, becomes U+FFFD."""
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise
    # Each escaped backslash is respelled first, so that every backslash left begins an escape.
    return orjson.loads(_LONE_SURROGATE.sub(rb"\\ufffd", body.replace(rb"\\", rb"\u005c")))


def _parse(pieces: list[bytes]) -> dict[str, Any]:
    body = b"".join(pieces).removeprefix(codecs.BOM_UTF8)
    pieces.clear()
    # Counting brackets wherever they stand is far quicker than telling which are in strings.
    if len(body) > limits.MAX_JSON_VALUES or _brackets(body) > limits.MAX_JSON_CONTAINERS:
        limits.check_value_counts([body], None)
    gc.disable()  # the collector would walk the new objects many times over, holding the GIL
    try:
        data = _loads(body)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg:  # the parser's own limit, which is far above ours
            raise over_limit(None, MAX_BODY_DEPTH, "levels of nesting") from error
        raise RequestError(f"the body is not valid JSON: {error}", code="invalid_json") from error
    finally:
        gc.enable()
    if not isinstance(data, dict):
        raise RequestError("the body must be a JSON object", code="invalid_json")
    for name, value in data.items():
        if limits.deeper_than(MAX_BODY_DEPTH - 1, value):
            raise over_limit(name[:200], MAX_BODY_DEPTH, "levels of nesting")
    return data
