"""Computes the KV that another worker asks for, and leases it out. It never samples."""

import asyncio
from functools import partial

import grpc

from ..engine.request import Event, Failed, Progress, Request, Reserved, Revoked
from ..kvtransfer import lease
from ..wire import rpc
from ..wire import worker_pb2 as pb
from ..wire.errors import RequestError
from ..worker import lending
from ..worker.worker import Worker


def handlers(worker: Worker) -> rpc.Handlers:
    return rpc.lease_handler(partial(_lease, worker))


async def _lease(worker: Worker, context: rpc.LeaseContext) -> None:
    """gRPC cancels this when the reader leaves, which stops the work and frees the pages."""
    wanted = await lending.await_open(worker, context)
    try:
        worker.check_admissible(wanted.tokens, 0)
    except RequestError as error:
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, error.message)

    root = worker.root(wanted.cache_salt)
    request = Request(list(wanted.tokens), root, remote=bool(wanted.history_address))
    try:
        with lending.logged(worker, wanted):
            async with lease.working(context):
                outcome = await _compute(worker, request, wanted)
            if isinstance(outcome, Failed):
                await context.abort(grpc.StatusCode.INTERNAL, outcome.message)
        pages = request.pages[wanted.first_page :]
        await lending.lend(worker, context, pages, len(request.prompt), request.cached_tokens)
    finally:
        worker.steps.close(request)


async def _compute(worker: Worker, request: Request, wanted: pb.OpenLease) -> Progress | Failed:
    """History that a decode worker holds is pulled from it first."""
    outcomes: asyncio.Queue[Progress | Failed] = asyncio.Queue()
    pulls: list[asyncio.Task[bool]] = []

    def listen(event: Event) -> None:
        match event:
            case Reserved():
                pull = worker.puller.fill(
                    request, wanted.history_address, wanted.cache_salt, request_id=wanted.request_id
                )
                pulls.append(asyncio.create_task(pull))
            case Revoked():
                pulls.pop().cancel()
            case _:
                outcomes.put_nowait(event)

    worker.steps.add(request, listen)
    try:
        return await outcomes.get()
    finally:
        for pull in pulls:
            pull.cancel()
