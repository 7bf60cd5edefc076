"""Computes the KV that another worker asks for, and leases it out. It never samples."""

import asyncio
from functools import partial

import grpc

from ..engine.request import Event, Failed, Request
from ..kvtransfer import lease
from ..wire import rpc
from ..wire import worker_pb2 as pb
from ..wire.errors import RequestError
from ..wire.pages import format_difference, root_hash
from ..worker.worker import Worker


def handlers(worker: Worker) -> rpc.Handlers:
    return rpc.lease_handler(partial(_lease, worker))


async def _lease(worker: Worker, context: rpc.LeaseContext) -> None:
    """gRPC cancels this when the reader leaves, which stops the work and frees the pages."""
    wanted = await lease.await_open(context)
    if difference := format_difference(worker.engine.format, wanted.format):
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, difference)
    try:
        worker.check_admissible(wanted.tokens, 0)
    except RequestError as error:
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, error.message)

    request = Request(list(wanted.tokens), root_hash(worker.engine.format, wanted.cache_salt))
    events: asyncio.Queue[Event] = asyncio.Queue()
    worker.steps.add(request, events.put_nowait)
    try:
        async with lease.working(context):
            event = await events.get()
        if isinstance(event, Failed):
            await context.abort(grpc.StatusCode.INTERNAL, event.message)
        pages = request.pages[wanted.first_page :]
        worker.steps.hold(pages)
    finally:
        worker.steps.close(request)

    grant = pb.Grant(
        source=worker.transport.source, pages=pages, cached_tokens=request.cached_tokens
    )
    try:
        with worker.transport.serving():
            await lease.lend(context, grant)
    finally:
        worker.steps.unhold(pages)
