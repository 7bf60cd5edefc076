"""Sends a request's deltas to its client: as server-sent events, or as one whole answer."""

import asyncio
from collections.abc import Callable, Iterator

from starlette.types import Scope, Send

from ...common.connections import chunk_writer
from ...common.errors import RequestError
from ..limits import check_answer_size
from ..requests.prompt import Delta
from ..requests.request import ActiveRequest
from .answer import WholeChoice, json_pieces
from .job import Job

# An answer with more tokens and alternatives, or more deltas at once, is serialized in a thread.
_LIGHT_SIZE, _LIGHT_DELTAS = 1024, 16

# A stream's headers wait this long for its first token. Then it is checked this often for silence.
_QUIET_SECONDS = 3.0

_JSON_HEADERS = {"content-type": "application/json"}
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "transfer-encoding": "chunked",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class EventStream:
    """Writes each delta at once, unless it has to wait for the headers, a thread or the client.

    Waking a task to `send` each token instead costs a third of the router's streaming rate, as
    benchmarks/router_scale.py measures it.
    """

    def __init__(
        self,
        job: Job,
        request: ActiveRequest,
        on_served: Callable[[], None],
        scope: Scope,
        send: Send,
    ) -> None:
        self.has_begun = False
        self._job, self._request, self._on_served = job, request, on_served
        self._send, self._write = send, chunk_writer(scope)
        self._held: list[Delta] = []
        self._has_long_echo = job.echo_size > _LIGHT_SIZE
        self._named_worker: str | None = None
        self._told: dict[str, str] = {}  # our headers, as the client last got them
        self._is_overdue = self._has_written = False
        self._timer = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._tick)

    def close(self) -> None:
        self._timer.cancel()

    def add(self, delta: Delta) -> bool:
        is_named = self._named_worker == self._request.decode_worker
        if is_named and not (self._held or delta.finish or self._has_long_echo):
            if not (events := self._job.events([delta])):
                return True
            self._has_written = True
            return self._write(events)
        self._held.append(delta)
        return False

    async def flush(self) -> None:
        deltas, self._held = self._held, []
        is_overdue, self._is_overdue = self._is_overdue, False
        if not (self.has_begun or deltas or is_overdue):
            return
        told, self._told = self._told, self._request.headers()
        if deltas:
            self._on_served()
            self._named_worker = self._request.decode_worker
        if not self.has_begun:
            await _start(self._send, _STREAM_HEADERS | self._told)
            self.has_begun, told = True, self._told
        # What has changed since the headers goes in SSE comments, which clients skip.
        events = "".join(
            f": {k}: {v}\n\n" for k, v in self._told.items() if told.get(k) != v
        ).encode()
        if deltas and (self._has_long_echo or len(deltas) > _LIGHT_DELTAS):
            events += await asyncio.to_thread(self._job.events, deltas)
        elif deltas:
            events += self._job.events(deltas)
        events += self._job.keep_alive() if is_overdue else b""
        self._has_written |= bool(events)
        # Even with nothing to write, this waits for a client that is behind.
        await _send_body(self._send, events, more=True)

    async def end(self) -> None:
        await _send_body(self._send, self._job.last_events())

    async def fail(self, error: RequestError) -> None:
        await _send_body(self._send, self._job.failure_events(error))

    def _tick(self) -> None:
        if not self._has_written:
            self._is_overdue = True
            self._request.wake()
        self._has_written = False
        self._timer = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._tick)


class WholeAnswer:
    def __init__(
        self, job: Job, request: ActiveRequest, on_served: Callable[[], None], send: Send
    ) -> None:
        self._job, self._request, self._on_served, self._send = job, request, on_served, send
        self._choices = [WholeChoice(c.index) for prompt in job.prompts for c in prompt.choices]
        self._size = job.echo_size

    def add(self, delta: Delta) -> bool:
        self._on_served()
        self._choices[delta.index].add(delta)
        self._size += len(delta.tokens) * self._job.token_size
        check_answer_size(self._size)
        return True

    async def flush(self) -> None:
        pass

    async def end(self) -> None:
        pieces, send, headers = self._pieces(), self._send, _JSON_HEADERS | self._request.headers()
        if self._size <= _LIGHT_SIZE:
            body = b"".join(pieces)
            await _start(send, headers | {"content-length": str(len(body))})
            await _send_body(send, body)
            return
        piece = await asyncio.to_thread(next, pieces, b"")
        await _start(send, headers)
        while piece:
            await _send_body(send, piece, more=True)
            piece = await asyncio.to_thread(next, pieces, b"")
        await _send_body(send, b"")

    def _pieces(self) -> Iterator[bytes]:
        yield from json_pieces(self._job.whole([choice.joined() for choice in self._choices]))


async def _start(send: Send, headers: dict[str, str]) -> None:
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": encoded})


async def _send_body(send: Send, body: bytes, more: bool = False) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": more})
