"""A request that fails in any way is never a success, and a strict server still works."""

import asyncio
import socket

import pytest
from aiohttp import web

from tests.bench.scripted_server import delta, usage
from warmturn.bench.errors import BenchError
from warmturn.bench.notes import result_notes

WORD = delta(content="a")


def streaming(*chunks):
    return lambda exchange: exchange.send(*chunks)


async def overloaded(exchange):
    exchange.refuse(429, "slow down")


async def not_streamed(exchange):
    exchange.response = web.json_response({"choices": [{"message": {"content": "a"}}]})


async def redirected(exchange):
    exchange.response = web.Response(status=307, headers={"location": "/v1/completions"})


async def dropped_after_the_ending(exchange):
    await exchange.send(WORD, delta("stop"))
    exchange.request.transport.close()


async def stalled(exchange):
    await exchange.send(WORD)
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (overloaded, "http_429"),
        (redirected, "http_307"),
        (not_streamed, "not_a_stream"),
        (dropped_after_the_ending, "disconnected"),
        (stalled, "timeout"),
        (streaming(WORD), "truncated"),
        (streaming(WORD, "[DONE]"), "truncated"),
        (streaming(WORD, {"error": {"message": "lost"}}, delta("stop"), "[DONE]"), "stream_error"),
        (streaming(WORD, "{oops", delta("stop"), "[DONE]"), "malformed"),
        (streaming(WORD, delta("abort"), usage(1, 1), "[DONE]"), "aborted"),
        (streaming(delta(role="assistant"), delta("stop"), usage(1, 0), "[DONE]"), "empty"),
    ],
)
def test_a_failure_adds_to_no_figure(server, script, cause):
    server.script = script
    timeout = 0.2 if cause == "timeout" else 60
    result, records = server.bench(conversations=2, goodput=["ttft:1e9"], request_timeout=timeout)
    assert (result.requests, result.succeeded, result.failed, result.abandoned) == (2, 0, 2, 4)
    assert {name: failure.count for name, failure in result.failures.items()} == {cause: 2}
    assert [record.error for record in records] == [cause, cause]
    assert (result.output_tokens_per_s, result.goodput_per_s, result.conversations) == (0, 0, 0)
    assert (result.ttft_ms.mean, result.itl_ms.mean, result.attainment) == (None, None, 0)


def test_a_reply_is_whole_at_done_even_if_the_connection_lingers(server):
    async def script(exchange):
        await exchange.answer()
        await asyncio.Event().wait()

    server.script = script
    result, _ = server.bench(workload="random", max_requests=2, request_timeout=60)
    assert result.succeeded == 2


def test_failed_and_abandoned_turns_count_against_the_targets(server):
    async def script(exchange):
        await (overloaded(exchange) if exchange.number == 1 else exchange.answer())

    server.script = script
    result, _ = server.bench(conversations=2, max_concurrency=1, goodput=["ttft:1e9"])
    assert (result.succeeded, result.failed, result.abandoned, result.conversations) == (4, 1, 1, 1)
    assert result.attainment == 4 / 6
    assert "1 failed, http_429: slow down" in result_notes(result)


@pytest.mark.parametrize("explains", [True, False])
def test_a_strict_server_is_measured_without_what_it_refuses(server, explains):
    async def script(exchange):
        if unknown := exchange.body.keys() & {"ignore_eos", "stream_options"}:
            exchange.refuse(400, f"unknown field {min(unknown)}" if explains else "bad request")
        else:
            await exchange.send(WORD, WORD, delta("stop"))

    server.script, server.models = script, None
    result, _ = server.bench(workload="random", max_requests=3, num_warmups=1, input_len=10)
    assert (result.succeeded, result.output_tokens, result.prompt_tokens) == (3, 6, 30)
    assert result.refused_fields == ["ignore_eos", "stream_options"]
    assert (result.replies_without_usage, result.cache_hit_rate) == (3, None)


def test_a_server_that_ignores_the_planned_length_is_pointed_out(server):
    server.script = streaming(WORD, delta("stop"), usage(5, 1))
    result, _ = server.bench(workload="random", max_requests=2)
    assert "2 replies ended before their planned length." in result_notes(result)


def test_a_server_without_tools_stops_the_run_and_names_the_way_out(server):
    async def script(exchange):
        if "tools" in exchange.body:
            exchange.refuse(400, "tools are not supported")
        else:
            await exchange.answer()

    server.script = script
    with pytest.raises(BenchError, match=r"400: tools are not supported \(--tool-choice text"):
        server.bench(workload="agent", num_warmups=1)
    result, _ = server.bench(workload="agent", tool_choice="text", conversations=1, num_warmups=1)
    assert (result.succeeded, result.conversations) == (4, 1)


def test_a_server_that_is_down_is_named(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(BenchError, match=f"cannot reach http://{address}"):
            server.bench(url=address)


def test_a_workload_beyond_the_context_is_refused_before_it_is_sent(server):
    server.models = [{"id": "small", "max_model_len": 512}]
    with pytest.raises(BenchError, match="the context holds 512"):
        server.bench(preset="ppd-1024-16")
    assert not server.exchanges
