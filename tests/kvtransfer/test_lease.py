"""The lease protocol over real gRPC, with its clocks sped up."""

import asyncio

import pytest

from warmturn.kvtransfer import lease
from warmturn.kvtransfer.agent import TransferError
from warmturn.wire import rpc
from warmturn.wire import worker_pb2 as pb


@pytest.fixture(autouse=True)
def fast_clocks(monkeypatch):
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 1.0)
    monkeypatch.setattr(lease, "_HEARTBEAT_SECONDS", 0.02)


def borrow(read, compute_seconds=0):
    """Lends pages 3 and 4 to `read`, which is also given an event for their release."""

    async def run():
        released = asyncio.Event()

        async def own(context):
            await lease.await_open(context)
            async with lease.working(context):
                await asyncio.sleep(compute_seconds)
            try:
                await lease.lend(context, pb.Grant(pages=[3, 4]))
            finally:
                released.set()

        server = rpc.new_server(rpc.lease_handler(own))
        client = rpc.WorkerClient(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
        await server.start()
        try:
            return await lease.borrow(client.lease(), pb.OpenLease(), lambda _: read(released))
        finally:
            await asyncio.wait_for(released.wait(), 30)
            await client.close()
            await server.stop(None)

    return asyncio.run(run())


def test_heartbeats_carry_a_lease_through_slow_work_and_a_slow_read():
    async def read(released):
        await asyncio.sleep(1.3)
        assert not released.is_set()

    assert borrow(read, compute_seconds=1.3).pages == [3, 4]


def test_what_was_read_under_a_lapsed_lease_is_not_used(monkeypatch):
    monkeypatch.setattr(lease, "_HEARTBEAT_SECONDS", 60)
    with pytest.raises(TransferError, match="lapsed"):
        borrow(lambda released: released.wait())


def test_a_reader_that_gives_up_releases_the_pages_without_a_lapse(monkeypatch):
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 600)

    async def read(released):
        raise TransferError("no thanks")

    with pytest.raises(TransferError, match="no thanks"):
        borrow(read)
