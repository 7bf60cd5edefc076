"""Transfers that are abandoned, refused, late or lapsed, between real processes with tiny pools."""

import contextlib
import itertools
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from safetensors.torch import load_file, save_file

from tests.support.engines import random_tokens
from tests.support.forks import Forked
from tests.support.servers import wait_until
from warmturn.common.addresses import reserve_port

EIGHT_PAGES = "--kv-tokens=128"
# No deadline may do the releasing that these tests look for.
PATIENT = {"kvtransfer.lease.SILENCE_SECONDS": 600, "kvtransfer.transport.READ_SECONDS": 600}
DIFFERENCE = r"{} is (\w+) on the prefill worker and (\w+) on the decode worker"
_seeds = itertools.count(1000)


def fresh(length):
    return random_tokens(length, next(_seeds))


@pytest.fixture(scope="module")
def pair(worker):
    # Over TCP a read needs its peer, so it can be left hanging.
    options = {"env": {"UCX_TLS": "tcp,self"}, "constants": PATIENT}
    with worker("prefill", **options) as p, worker("decode", EIGHT_PAGES, **options) as d:
        yield p, d


@pytest.fixture(scope="module")
def paired(pair, router):
    with router(pair[:1], pair[1:], "--routing=pd", "--worker-timeout-seconds=600") as api:
        yield api


@pytest.fixture(scope="module")
def alone(pair, router):
    with router([], pair[1:]) as api:
        yield api


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


def test_a_client_leaves_while_queued_and_another_in_transfer(pair, paired):
    before = paired.total("tokens_computed")
    with pair[1].gate("pull") as gate:
        with paired.abandoned(fresh(100), max_tokens=8):
            wait_until(gate.reached, "the grant")
            with paired.abandoned(fresh(100), max_tokens=8):
                wait_until(lambda: paired.total("waiting") == 1, "the queue")
            wait_until(lambda: paired.total("waiting") == 0, "the queue to empty")
            assert paired.kv("held", "prefill") == paired.kv("in_use", "decode") == 112
        paired.wait_idle()
    assert paired.total("tokens_computed") - before == 99


@pytest.mark.parametrize(("side", "computed"), [(0, 39), (1, 40)], ids=["prefill", "decode"])
def test_a_client_leaves_during_a_step(pair, paired, side, computed):
    before = paired.total("tokens_computed")
    with pair[side].gate("step") as gate:
        with paired.abandoned(fresh(40), max_tokens=80):
            wait_until(gate.reached, "the step")
        wait_until(lambda: paired.total("running") == 0, "the request to end")
        assert paired.kv("in_use") == 48  # only the pages that the step is writing
    paired.wait_idle()
    assert paired.total("tokens_computed") - before == computed


def test_a_revoked_reservation_releases_the_finished_prefill_at_once(
    pair, paired, alone, expected, pool
):
    old, new = fresh(40), fresh(64)
    with pair[1].gate("pull") as pull:
        with pair[1].gate("step") as step:
            grower = pool.submit(alone.complete, old, max_tokens=80)
            wait_until(step.reached, "the first request")
            victim = pool.submit(paired.complete, new)
            wait_until(lambda: alone.total("waiting") == 1, "the second request")
            step.let_one_through()
            wait_until(pull.reached, "the grant")
            assert paired.kv("held", "prefill") == 64
        assert grower.result()["tokens"] == expected(old, 80)
        assert (victim.result()["route"], victim.result()["tokens"]) == ("local", expected(new))
        paired.wait_idle()


def test_a_cancelled_read_that_lands_late_touches_no_other_request(pair, paired, alone, expected):
    p, d = pair
    assert paired.complete(fresh(10), max_tokens=1)["route"] == "remote"  # they are connected
    with d.gate("pull") as pull, d.gate("reading") as reading:
        with paired.abandoned(fresh(100), max_tokens=8):
            wait_until(pull.reached, "the grant")
            p.process.send_signal(signal.SIGSTOP)
            stopped = psutil.Process(p.process.pid)
            wait_until(lambda: stopped.status() == psutil.STATUS_STOPPED, "the freeze")
            pull.open()
            wait_until(reading.reached, "the read")
        alone.wait_idle()
    prompt = fresh(100)  # it takes the pages that the read was for
    prompt += alone.complete(prompt, max_tokens=4)["tokens"]
    p.process.send_signal(signal.SIGCONT)
    # Reads from one peer take turns, so the old one has landed once this has.
    assert paired.complete(fresh(10), max_tokens=1)["route"] == "remote"
    answer = alone.complete(prompt)
    assert (answer["cached"] >= 96, answer["tokens"]) == (True, expected(prompt))


def test_finished_pages_are_pulled_while_the_next_are_computed(
    pair, worker, router, expected, pool
):
    @contextlib.contextmanager
    def held_after_two_pages():
        before = api.total("tokens_pulled")
        with p.gate("step") as step:
            step.let_one_through()
            yield lambda: wait_until(lambda: api.total("tokens_pulled") == before + 32, "the pull")

    with (
        worker("prefill", "--max-num-batched-tokens=40", env={"UCX_TLS": "tcp,self"}) as p,
        router([p], pair[1:], "--routing=pd") as api,
    ):
        with held_after_two_pages() as await_pull:
            answer = pool.submit(api.complete, prompt := fresh(100))
            await_pull()
            wait_until(lambda: api.kv("held", "prefill") == 0, "the release")
        assert (answer.result()["route"], answer.result()["tokens"]) == ("remote", expected(prompt))
        assert answer.result()["cached"] == 0

        with held_after_two_pages() as await_pull, api.abandoned(fresh(100), max_tokens=8):
            await_pull()
        api.wait_idle()

        before = api.total("tokens_computed", "decode")
        with held_after_two_pages() as await_pull:
            answer = pool.submit(api.complete, prompt := fresh(100))
            await_pull()
            p.process.kill()
        assert (answer.result()["tokens"], answer.result()["cached"]) == (expected(prompt), 0)
        rest = 100 - 32 + 11
        wait_until(lambda: api.total("tokens_computed", "decode") == before + rest, "only the rest")


def test_two_prompts_that_fill_the_pool_both_finish(pair, paired, expected, pool):
    prompts, before = [fresh(64), fresh(64)], paired.total("preemptions")
    with pair[1].gate("pull"):
        answers = [pool.submit(paired.complete, prompt, max_tokens=32) for prompt in prompts]
        wait_until(lambda: paired.kv("in_use", "decode") == 128, "both reservations")
        status, _, text = paired.call("/v1/completions", {"prompt": fresh(128), "max_tokens": 32})
        assert (status, "context_length_exceeded" in text) == (400, True)
    assert [answer.result()["tokens"] for answer in answers] == [expected(p, 32) for p in prompts]
    assert paired.total("preemptions") > before


def test_pages_that_were_reused_after_a_lapse_are_recomputed(worker, router, expected, pool):
    never_renews = PATIENT | {"kvtransfer.lease._HEARTBEAT_SECONDS": 600}
    with (
        worker("prefill", EIGHT_PAGES, constants={"kvtransfer.lease.SILENCE_SECONDS": 2}) as p,
        worker("decode", constants=never_renews) as d,
        router([p], [d], "--routing=pd") as api,
    ):
        first, second = fresh(120), fresh(120)
        with d.gate("pull") as gate:
            lapsed = pool.submit(api.complete, first)
            wait_until(gate.reached, "the grant")
            other = pool.submit(api.complete, second)  # it needs every page that the first holds
            wait_until(lambda: api.total("tokens_computed", "prefill") == 2 * 119, "the reuse")
        assert (lapsed.result()["route"], lapsed.result()["tokens"]) == ("local", expected(first))
        assert other.result()["tokens"] == expected(second)
        assert "the lease lapsed" in d.log


def test_other_weights_or_another_page_size_are_never_paired(
    pair, worker, router, expected, tiny_model, tmp_path
):
    tuned = shutil.copytree(tiny_model, tmp_path / "tuned")
    weights = load_file(tiny_model / "model.safetensors")
    weights["model.norm.weight"] += 1
    save_file(weights, tuned / "model.safetensors")
    with (
        Forked("prefill", tuned, "--port=0", "--kv-cache-dtype=float32") as other,
        worker("prefill", constants={"worker.startup.loading.PAGE_TOKENS": 32}) as wide,
        router([other, wide], pair[1:], "--routing=pd") as api,
    ):
        answer = api.complete(prompt := fresh(50))
        assert (answer["route"], answer["tokens"]) == ("local", expected(prompt))
        by_weights, by_size = (status["problem"] for status in api.workers("prefill"))
        assert len(set(re.fullmatch(DIFFERENCE.format("weights"), by_weights).groups())) == 2
        assert re.fullmatch(DIFFERENCE.format("page_tokens"), by_size).groups() == ("32", "16")
        assert api.total("tokens_computed", "prefill") == 0


def test_peers_pull_from_each_other_again_after_either_restarts(worker, router, expected):
    def converse():
        before = [status["tokens_pulled"] for status in api.workers()]
        first = fresh(100)
        second = first + api.complete(first, max_tokens=200)["tokens"] + fresh(50)
        assert api.complete(second)["tokens"] == expected(second)
        assert api.total("pulls_failed") == 0
        assert all(
            now["tokens_pulled"] > then for now, then in zip(api.workers(), before, strict=True)
        )

    def replace(role, old):
        port = old.port
        old.process.kill()
        old.process.wait()
        pid = stack.enter_context(worker(role, port=port)).process.pid
        wait_until(lambda: api.workers(role)[0]["pid"] == pid, "the restarted worker")

    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(reserve_port("127.0.0.1")).getsockname()[1] for _ in range(2)]
        p = stack.enter_context(worker("prefill", port=ports[0]))
        d = stack.enter_context(worker("decode", port=ports[1]))
        with router([p], [d], "--routing=pd") as api:
            converse()
            replace("prefill", p)
            converse()
            replace("decode", d)
            converse()
