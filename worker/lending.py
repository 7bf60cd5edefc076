"""The owner's side of a pull, for both services."""

import grpc

from ..kvtransfer import lease
from ..wire import rpc
from ..wire import worker_pb2 as pb
from ..wire.pages import format_difference
from .worker import Worker


async def await_open(worker: Worker, context: rpc.LeaseContext) -> pb.OpenLease:
    wanted = await lease.await_open(context)
    formats = (worker.engine.format, wanted.format)
    if difference := format_difference(*(formats if worker.role == "prefill" else formats[::-1])):
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, difference)
    return wanted


async def lend(
    worker: Worker, context: rpc.LeaseContext, pages: list[int], tokens: int, cached_tokens: int
) -> None:
    """The pages are held before this first yields."""
    source = worker.transport.source
    grant = pb.Grant(source=source, pages=pages, tokens=tokens, cached_tokens=cached_tokens)
    worker.steps.hold(pages)
    try:
        with worker.transport.serving():
            await lease.lend(context, grant)
    finally:
        worker.steps.unhold(pages)
