"""Sends a job's answer, whole or as server-sent events, for as long as its client stays."""

import asyncio
import logging
from collections.abc import AsyncIterator

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ...wire.errors import RequestError
from ..choice import Delta
from ..generation import Generation
from .errors import error_response, internal_error, json_response
from .job import Job

log = logging.getLogger(__name__)

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class Reply(Response):
    """Headers wait for the first token: until then a failure can still have its own status."""

    def __init__(self, job: Job, generation: Generation) -> None:
        super().__init__()
        self._job, self._generation = job, generation
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The framework would let a handler run on after its client has gone.
        answering = asyncio.create_task(self._answer(scope, receive, send))
        watching = asyncio.create_task(_until_disconnect(receive))
        try:
            await asyncio.wait([answering, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            watching.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._generation as generation:
                if self._job.stream:
                    await self._stream(generation.deltas(), send)
                else:
                    response = await self._whole(generation.deltas())
                    await response(scope, receive, send)
            return
        except RequestError as failure:
            error = failure
        except Exception:
            log.exception("%s failed", self._job.id)
            error = internal_error()
        if self._streaming:
            await _write(send, self._job.failure_events(error), last=True)
        else:
            await error_response(error)(scope, receive, send)

    async def _whole(self, batches: AsyncIterator[list[Delta]]) -> Response:
        job = self._job
        merged = [Delta(choice.index) for prompt in job.prompts for choice in prompt.choices]
        async for deltas in batches:
            for delta in deltas:
                merged[delta.index].merge(delta)
        return json_response(job.whole(merged, self._generation), headers=self._headers_now())

    async def _stream(self, batches: AsyncIterator[list[Delta]], send: Send) -> None:
        async for deltas in batches:
            if not self._streaming:
                headers = _STREAM_HEADERS | self._headers_now()
                encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
                await send({"type": "http.response.start", "status": 200, "headers": encoded})
                self._streaming = True
            if events := self._job.events(deltas):
                await _write(send, events)
        await _write(send, self._job.last_events(self._generation), last=True)

    def _headers_now(self) -> dict[str, str]:
        return {
            "x-request-id": self._job.id,
            "x-warmturn-route": self._generation.route,
            "x-warmturn-decode": self._generation.decode_worker,
        }


async def _write(send: Send, data: bytes, last: bool = False) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": not last})


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
