"""Runs a job and sends its answer, whole or as server-sent events, while its client stays."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ...common.errors import RequestError
from ...common.log_fields import about
from ..admission import Admission
from ..requests.prompt_run import RouterServices
from ..requests.request import ActiveRequest
from .job import Job, StreamedError
from .middleware import error_response, internal_error, request_info
from .sinks import EventStream, WholeAnswer

log = logging.getLogger(__name__)


class JobResponse(Response):
    """Admits a request, prepares its job, runs it and answers. A client that leaves cancels it.

    The headers wait for the first token, so that a failure until then has its own HTTP status.
    Those of a stream wait only a few seconds, since clients give up on a silent server.
    """

    def __init__(
        self, services: RouterServices, admission: Admission, prepare: Callable[[], Awaitable[Job]]
    ) -> None:
        super().__init__()
        self._services, self._admission, self._prepare = services, admission, prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Starlette would let a handler run on after its client has gone.
        answering = asyncio.create_task(self._answer(scope, receive, send))
        watching = asyncio.create_task(_until_disconnect(receive))
        try:
            await asyncio.wait([answering, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            watching.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        info, stream = request_info(scope), None
        sink: EventStream | WholeAnswer
        try:
            with self._admission.admitted() as on_served:
                job = await self._prepare()
                info.name_after(job.id)
                with ActiveRequest(self._services, info, job.id, job.prompts) as request:
                    if job.stream:
                        sink = stream = EventStream(job, request, on_served, scope, send)
                    else:
                        sink = WholeAnswer(job, request, on_served, send)
                    try:
                        await request.run(sink)
                    finally:
                        if stream:
                            stream.close()
                    await sink.end()
        except RequestError as error:
            await self._fail(error, stream, scope, receive, send)
        except Exception:
            log.exception("%s failed", info.id, extra=about(info.id))
            await self._fail(internal_error(), stream, scope, receive, send)

    async def _fail(
        self,
        error: RequestError,
        stream: EventStream | None,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        info = request_info(scope)
        if stream and stream.has_begun:
            info.status, info.code = error.status, error.code
            await stream.fail(error)
            return
        if isinstance(error, StreamedError):
            await Response(error.events, media_type="text/event-stream")(scope, receive, send)
            info.status, info.code = error.status, error.code
            return
        response = error_response(error, scope)
        if self._admission.draining:  # so that a retry can reach another router
            response.headers["connection"] = "close"
        await response(scope, receive, send)


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
