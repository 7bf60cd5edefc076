"""Routers and workers started on their own, with KV crossing between real processes."""

import contextlib
import json
import os
import signal
import socket

import openai
import pytest

from tests.support.engines import random_tokens
from tests.support.servers import Process, wait_until


@pytest.fixture(scope="module")
def pair(pools, router):
    with router(pools[0][:1], pools[1][:1], "--routing", "pd") as api:
        yield api


def counters(api):
    (prefill,), (decode,) = api.workers("prefill"), api.workers("decode")
    return prefill["tokens_computed"], decode["tokens_pulled"], decode["tokens_computed"]


def growth(api, before):
    return tuple(now - then for now, then in zip(counters(api), before, strict=True))


@pytest.mark.parametrize("length", [2, 16, 17, 18, 100])
def test_prefill_computes_all_but_the_last_token_and_decode_pulls_it(pair, expected, length):
    prompt, before = random_tokens(length, seed=length), counters(pair)
    answer = pair.complete(prompt, cache_salt=str(length))
    assert (answer["route"], answer["cached"], answer["tokens"]) == ("remote", 0, expected(prompt))
    assert growth(pair, before) == (length - 1, length - 1, 12)

    again = pair.complete(prompt, cache_salt=str(length))
    assert (again["route"], again["cached"]) == ("local", length - 1)
    assert again["tokens"] == answer["tokens"]
    assert pair.complete(prompt, cache_salt=f"not {length}")["cached"] == 0
    pair.wait_idle()


def test_only_missing_pages_move(pair, expected):
    first = random_tokens(100, seed=1)
    second = first + pair.complete(first)["tokens"] + random_tokens(50, seed=2)
    before = counters(pair)
    answer = pair.complete(second)
    assert (answer["route"], answer["cached"], answer["tokens"]) == (
        "remote",
        111,
        expected(second),
    )
    # Both held six whole pages. The prefill worker pulled the rest of the first turn.
    assert growth(pair, before) == (161 - 111, 161 - 6 * 16, 12)


def test_the_two_backends_exchange_pages(pools, worker, router, expected):
    with worker("prefill", "--backend", "reference") as slow, router([slow], pools[1][:1]) as api:
        answer = api.complete(prompt := random_tokens(70, seed=10))
        assert (answer["route"], answer["tokens"]) == ("remote", expected(prompt))


@contextlib.contextmanager
def raw_request(api, **body):
    """Leaving the block hangs up."""
    host, port = api.url.removeprefix("http://").split(":")
    data = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(data)}\r\n\r\n"
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(head.encode() + data)
        yield


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("role", "prompt", "max_tokens"), [("prefill", 16000, 1), ("decode", 5, 16000)]
)
def test_a_client_that_leaves_stops_its_work(pair, stream, role, prompt, max_tokens):
    before = pair.total("tokens_computed", role)
    fields = {"max_tokens": max_tokens, "ignore_eos": True, "stream": stream, "n": 2}
    with raw_request(pair, prompt=random_tokens(prompt, 3), cache_salt=str(stream), **fields):
        wait_until(lambda: pair.total("tokens_computed", role) > before, "work to start")
    pair.wait_idle()
    assert pair.total("tokens_computed", role) - before < 15000


def test_a_tiny_pool_preempts_and_refuses_what_can_never_fit(pools, worker, router, expected):
    with worker("decode", "--kv-tokens", 128) as small, router(pools[0][:1], [small]) as api:
        prompts = [random_tokens(33, seed) for seed in range(20, 24)]
        answer = api.complete(prompts, max_tokens=90)
        assert [c["token_ids"] for c in answer["choices"]] == [expected(p, 90) for p in prompts]
        assert api.total("preemptions") > 0
        status, _, text = api.call("/v1/completions", {"prompt": [5] * 128, "max_tokens": 9})
        assert (status, json.loads(text)["error"]["code"]) == (400, "context_length_exceeded")


def test_workers_with_different_formats_are_never_paired(pools, worker, router, expected):
    with (
        worker("prefill", "--kv-cache-dtype", "float16") as odd,
        router([odd], pools[1][:1]) as api,
    ):
        answer = api.complete(prompt := random_tokens(50, seed=30))
        assert (answer["route"], answer["tokens"]) == ("local", expected(prompt))
        status = api.workers("prefill")[0]
        assert (status["state"], status["tokens_computed"]) == ("incompatible", 0)
        assert "kv_cache_dtype is float16 on the prefill worker and float32" in status["problem"]


def test_swapped_addresses_are_explained(pools, router):
    with router(pools[1][:1], pools[0][:1]) as api:
        status, _, text = api.call("/v1/completions", {"prompt": "a"})
        assert (status, api.call("/ready")[0], api.call("/health")[0]) == (503, 503, 200)
        assert "it is a prefill worker" in text


def test_a_prefill_worker_may_freeze_die_and_restart(pools, worker, router, expected):
    def route_of(seed):
        answer = api.complete(prompt := random_tokens(50, seed))
        assert answer["tokens"] == expected(prompt)
        return answer["route"]

    tcp = {"UCX_TLS": "tcp,self"}  # the path between hosts
    with worker("prefill", env=tcp) as first, router([first], pools[1][:1]) as api:
        port = first.address.split(":")[1]
        assert route_of(40) == "remote"
        os.kill(first.process.pid, signal.SIGSTOP)
        assert route_of(41) == "local"
        assert api.total("pulls_failed") == 1
        first.process.kill()
        first.process.wait()
        assert route_of(42) == "local"
        with worker("prefill", port=port):
            seeds = iter(range(43, 10**4))
            wait_until(lambda: route_of(next(seeds)) == "remote", "the restarted worker")


def test_a_router_that_is_stopped_tells_its_clients(pools, tiny_model):
    with Process("router", tiny_model, "--port=0", f"--decode-at={pools[1][0].address}") as process:
        api = process.api()
        wait_until(lambda: api.call("/ready")[0] == 200, "the worker")
        options = {"max_tokens": 16000, "stream": True, "extra_body": {"ignore_eos": True}}
        stream = api.client.completions.create(model=api.model, prompt="a", **options)
        process.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="the router is stopping"):
            list(stream)
        process.process.wait(60)
        assert "Traceback" not in process.log


def test_losing_the_decode_worker_is_an_error_and_a_restart_heals_it(worker, router, expected):
    with worker("decode") as first, router([], [first], "--worker-wait-seconds=0.2") as api:
        port = first.address.split(":")[1]
        stream = api.client.completions.create(
            model=api.model,
            prompt="a",
            max_tokens=16000,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        first.process.kill()
        with pytest.raises(openai.APIError, match="no decode worker is ready"):
            list(stream)
        assert api.call("/v1/completions", {"prompt": "a"})[0] == 503
        with worker("decode", port=port):
            wait_until(lambda: api.call("/ready")[0] == 200, "the restarted worker")
            assert api.complete([5, 6, 7])["tokens"] == expected([5, 6, 7])
