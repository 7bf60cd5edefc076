"""Serves routers: each has one call, which carries all of its requests."""

import asyncio
import contextlib

from ..wire import rpc
from ..wire import worker_pb2 as pb
from ..wire.errors import RequestError
from ..wire.outbox import Outbox
from ..worker.worker import Worker
from .generation import Generation


def handlers(worker: Worker) -> rpc.Handlers:
    return rpc.generate_handler(lambda context: _Session(worker, context).run())


class _Session:
    def __init__(self, worker: Worker, context: rpc.GenerateContext) -> None:
        self._worker, self._context = worker, context
        self._generations: dict[int, Generation] = {}
        self._outbox: Outbox[pb.Output] = Outbox()

    async def run(self) -> None:
        """When the router leaves, all that it started stops."""
        writer = asyncio.create_task(self._write())
        try:
            while isinstance(commands := await self._context.read(), pb.Commands):
                for command in commands.commands:
                    if command.HasField("start"):
                        self._start(command.start)
                    else:
                        self._cancel(command.cancel)
        finally:
            writer.cancel()
            for generation in self._generations.values():
                generation.cancel()

    def _start(self, start: pb.Start) -> None:
        try:
            self._generations[start.request] = Generation(self._worker, start, self._send)
        except RequestError as error:
            failure = pb.Failure(status=error.status, code=error.code, message=error.message)
            self._outbox.put(pb.Output(request=start.request, failure=failure))

    def _cancel(self, cancel: pb.Cancel) -> None:
        if generation := self._generations.get(cancel.request):
            generation.cancel(cancel.choice if cancel.HasField("choice") else None)
            self._forget_if_done(cancel.request)

    def _send(self, output: pb.Output) -> None:
        self._outbox.put(output)
        self._forget_if_done(output.request)

    def _forget_if_done(self, request: int) -> None:
        if self._generations[request].done:
            del self._generations[request]

    async def _write(self) -> None:
        with contextlib.suppress(*rpc.CALL_ERRORS):  # `run` sees the same failure
            while True:
                await self._context.write(pb.Outputs(outputs=await self._outbox.take()))
