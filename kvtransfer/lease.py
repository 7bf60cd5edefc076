"""Both ends of a lease. A lease is one gRPC call, so it ends at once when either side leaves.

    reader                         owner
    open(tokens, first page)  ->
                              <-   working ... working     while it computes
                              <-   grant(pages)            the pages are held from here
    renew ... renew           ->                           while it reads
    confirm                   ->
                              <-   confirmed               the pages were held throughout

A reader that gets no `confirmed` must not use what it read.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import grpc

from ..wire import worker_pb2 as pb
from ..wire.rpc import CALL_ERRORS, LeaseCall, LeaseContext, describe_error
from .agent import TransferError

# Each side gives up when the other has been silent for this long.
SILENCE_SECONDS = 10.0
# Heartbeats prove only that a process is alive, so the whole lease has a deadline too.
_LONGEST_SECONDS = 900.0
_HEARTBEAT_SECONDS = 1.0


async def await_open(context: LeaseContext) -> pb.OpenLease:
    request = await _next_request(context)
    if not request.HasField("open"):
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a lease starts with `open`")
    return request.open


def working(context: LeaseContext) -> contextlib.AbstractAsyncContextManager[None]:
    """Keeps the reader waiting."""
    return _heartbeats(lambda: context.write(pb.LeaseReply(working=pb.Empty())))


async def lend(context: LeaseContext, grant: pb.Grant) -> None:
    """Return when the pages need no longer be held."""
    await context.write(pb.LeaseReply(grant=grant))
    while (await _next_request(context)).HasField("renew"):
        pass
    await context.write(pb.LeaseReply(confirmed=pb.Empty()))


async def borrow(
    call: LeaseCall, wanted: pb.OpenLease, read: Callable[[pb.Grant], Awaitable[None]]
) -> pb.Grant:
    """Lease the pages and `read` them. Raises TransferError unless what was read is valid."""
    try:
        async with asyncio.timeout(_LONGEST_SECONDS):
            reply = await _exchange(call, pb.LeaseRequest(open=wanted))
            while reply.HasField("working"):
                reply = await _exchange(call, None)
            grant = reply.grant
            async with _heartbeats(lambda: call.write(pb.LeaseRequest(renew=pb.Empty()))):
                await read(grant)
            await _confirm(call)
            return grant
    except CALL_ERRORS as error:
        raise TransferError(describe_error(error)) from error
    finally:
        call.cancel()


async def _next_request(context: LeaseContext) -> pb.LeaseRequest:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(SILENCE_SECONDS):
            if isinstance(request := await context.read(), pb.LeaseRequest):
                return request
    await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the lease lapsed")


async def _confirm(call: LeaseCall) -> None:
    try:
        await _exchange(call, pb.LeaseRequest(confirm=pb.Empty()))
    except CALL_ERRORS as error:
        raise TransferError("the lease lapsed before the read was confirmed") from error


async def _exchange(call: LeaseCall, request: pb.LeaseRequest | None) -> pb.LeaseReply:
    async with asyncio.timeout(SILENCE_SECONDS):
        if request is not None:
            with contextlib.suppress(asyncio.InvalidStateError):  # the read says why it ended
                await call.write(request)
        reply = await call.read()
    if not isinstance(reply, pb.LeaseReply):
        raise TransferError("the lease ended early")
    return reply


@contextlib.asynccontextmanager
async def _heartbeats(send: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    stop = asyncio.Event()

    async def beat() -> None:
        while not stop.is_set():
            try:
                await asyncio.wait_for(stop.wait(), _HEARTBEAT_SECONDS)
            except TimeoutError:
                try:
                    await send()
                except CALL_ERRORS:
                    return  # the next message on the call reports it

    beating = asyncio.create_task(beat())
    try:
        yield
        # Cancelling a write would cancel the whole call, and two writes may not overlap.
        stop.set()
        await beating
    finally:
        beating.cancel()
