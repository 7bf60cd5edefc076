"""Bodies that stall or pile up. The deadline is shortened, so this runs without a router."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import Request

from tests.support.chat_models import user
from tests.support.turns import LocalChat
from warmturn.common.errors import RequestError
from warmturn.router.api import intake
from warmturn.router.api.bodies import parse
from warmturn.router.api.intake import BodyThreads, Intake
from warmturn.router.api.job import JobContext
from warmturn.router.api.middleware import error_response
from warmturn.router.api.openai.chat import ChatJob
from warmturn.router.api.openai.schemas import ChatBody
from warmturn.router.observability.logs import RequestInfo

LARGE = b" " * (2 << 20)


def request_of(*pieces):
    """The request, and its queue of what is yet to be received. Empty bytes end a body."""
    queue = asyncio.Queue()
    for piece in pieces:
        queue.put_nowait(piece)

    async def receive():
        piece = await queue.get()
        return {"type": "http.request", "body": piece, "more_body": bool(piece)}

    return Request({"type": "http", "headers": []}, receive), queue


async def receive(intake, request):
    async with intake.receive(request) as (parse_json, threads):
        return await threads.run(parse_json)


def test_a_body_that_never_ends_is_given_up(monkeypatch):
    monkeypatch.setattr(intake, "MAX_BODY_SECONDS", 0.05)
    with pytest.raises(RequestError, match=r"limit of 0\.05 s") as raised:
        asyncio.run(receive(Intake(), request_of(b"{")[0]))
    response = error_response(raised.value, {"warmturn.request": RequestInfo(""), "path": "/"})
    assert (response.status_code, response.headers["connection"]) == (408, "close")


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(monkeypatch):
    monkeypatch.setattr(intake, "_CLASS_BYTES", 3 << 20)
    shared = Intake()

    async def read(*pieces):
        return await receive(shared, request_of(*pieces, b"{}", b"")[0])

    async def run():
        request, queue = request_of(LARGE)
        stalled = asyncio.create_task(receive(shared, request))
        await asyncio.sleep(0)
        assert queue.empty()
        with pytest.raises(RequestError) as raised:
            await read(b" ", LARGE)
        assert (raised.value.status, await read()) == (429, {})
        stalled.cancel()
        await asyncio.wait([stalled])
        assert [await read(LARGE) for _ in range(2)] == [{}, {}]

    asyncio.run(run())


def test_a_request_that_waits_for_a_record_frees_its_thread_and_hears_of_failures(tiny_model):
    threads, asked, answered = BodyThreads(ThreadPoolExecutor(1)), asyncio.Event(), asyncio.Event()
    body = parse(ChatBody, {"messages": [user("a"), {"role": "assistant"}, user("b")]})

    async def fetch(keys):
        asked.set()
        await answered.wait()
        raise LookupError(threading.current_thread())

    async def run():
        context = JobContext(LocalChat(tiny_model).model, fetch, 99, threads)
        waiting = asyncio.create_task(ChatJob.create(context, body))
        await asked.wait()
        assert await threads.run(threading.current_thread) is not threading.current_thread()
        answered.set()
        await waiting

    with pytest.raises(LookupError) as raised:
        asyncio.run(run())
    assert raised.value.args[0] is threading.current_thread()
