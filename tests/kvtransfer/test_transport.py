"""Real NIXL reads from real processes, some of which misbehave."""

import asyncio
import contextlib
import os
import secrets
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.kvtransfer import pool_owner
from warmturn.kvtransfer import transport as transport_module
from warmturn.kvtransfer.agent import Agent, TransferError
from warmturn.kvtransfer.pages import HostPages
from warmturn.kvtransfer.transport import Transport
from warmturn.wire import worker_pb2 as pb

UNTOUCHED = 255


class Reader:
    def __init__(self):
        self.pool = np.full((pool_owner.PAGES, pool_owner.PAGE_BYTES), UNTOUCHED, np.uint8)
        self.held = []
        pages = HostPages(self.pool)
        self.transport = Transport(Agent(secrets.token_hex(4), pages, True), pages, self)

    def hold(self, pages):
        self.held += pages

    def unhold(self, pages):
        for page in pages:
            self.held.remove(page)

    def contents(self):
        assert (self.pool.min(axis=1) == self.pool.max(axis=1)).all()
        return {page: value for page, value in enumerate(self.pool[:, 0]) if value != UNTOUCHED}


@pytest.fixture
def reader():
    reader = Reader()
    yield reader
    reader.transport.close()


@contextlib.contextmanager
def owner(transports):
    command = [sys.executable, pool_owner.__file__, secrets.token_hex(4)]
    env = os.environ | {"UCX_TLS": transports}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
    ) as process:
        try:
            yield process, pb.Source.FromString(bytes.fromhex(process.stdout.readline().decode()))
        finally:
            process.kill()


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


@pytest.mark.parametrize("transports", ["sm,tcp,self", "tcp,self"])
def test_concurrent_pulls_larger_than_the_staging_buffer(reader, transports):
    async def check(source):
        moves = [(range(39, 20, -1), range(19)), (range(18), range(20, 38))]
        await asyncio.gather(*(reader.transport.pull(source, list(s), list(t)) for s, t in moves))
        assert reader.contents() == {t: s for move in moves for s, t in zip(*move, strict=True)}
        assert reader.held == []

    with owner(transports) as (_, source):
        asyncio.run(check(source))


def test_peers_that_take_turns_share_one_staging_buffer(reader, monkeypatch):
    made, staging = [], HostPages.staging
    monkeypatch.setattr(HostPages, "staging", lambda *given: made.append(1) or staging(*given))

    async def check(*sources):
        for page, source in enumerate(sources):
            await reader.transport.pull(source, [page + 5], [page])

    with owner("sm,tcp,self") as (_, first), owner("sm,tcp,self") as (_, second):
        asyncio.run(check(first, second, first))
    assert (reader.contents(), len(made)) == ({0: 5, 1: 6, 2: 7}, 1)


def test_a_stuck_read_blocks_no_other_peer_and_writes_to_no_page(reader, monkeypatch):
    async def check(process, stuck, healthy):
        await reader.transport.pull(stuck, [1], [1])
        freeze(process)
        with monkeypatch.context() as patch:
            patch.setattr(transport_module, "READ_SECONDS", 0.3)
            for _ in range(2):
                with pytest.raises(TransferError):
                    await reader.transport.pull(stuck, [2, 3], [2, 3])
        await reader.transport.pull(healthy, [9], [2])
        process.send_signal(signal.SIGCONT)
        await reader.transport.pull(stuck, [4], [4])  # waits until the old read has ended
        assert reader.contents() == {1: 1, 2: 9, 4: 4}
        assert reader.held == []

    with owner("tcp,self") as (process, stuck), owner("sm,tcp,self") as (_, healthy):
        asyncio.run(check(process, stuck, healthy))


@pytest.mark.parametrize("transports", ["sm,tcp,self", "tcp,self"])
def test_a_dead_peer_is_an_error(reader, transports):
    async def check(process, source):
        await reader.transport.pull(source, [1], [1])
        process.kill()
        process.wait()
        for _ in range(2):
            with pytest.raises(TransferError):
                await reader.transport.pull(source, [2], [2])
        assert reader.contents() == {1: 1}

    with owner(transports) as (process, source):
        asyncio.run(check(process, source))
