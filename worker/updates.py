"""Streams this worker's state and cached pages to a router."""

import asyncio
import contextlib

from ..wire import rpc
from ..wire import worker_pb2 as pb
from .worker import Worker

_SHORTEST_SECONDS = 0.1
_LONGEST_SECONDS = 1.0


async def send_updates(worker: Worker, context: rpc.WatchContext) -> None:
    steps = worker.steps
    changed = asyncio.Event()
    steps.watchers.add(changed)
    try:
        with steps.scheduler.pool.index.follow() as changes:
            while True:
                changed.clear()
                added = [digest for digest, present in changes.items() if present]
                removed = [digest for digest, present in changes.items() if not present]
                changes.clear()
                await context.write(pb.Update(report=worker.report(), added=added, removed=removed))
                await asyncio.sleep(_SHORTEST_SECONDS)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), _LONGEST_SECONDS)
    finally:
        steps.watchers.discard(changed)
