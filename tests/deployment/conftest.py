import contextlib

import pytest

from tests.support.engines import LocalEngine
from tests.support.forks import Forked
from tests.support.servers import wait_until

FP32 = ("--kv-cache-dtype", "float32")


@pytest.fixture(scope="module")
def expected(tiny_model):
    """The greedy tokens from one engine with a cold cache."""

    def expected(prompt, max_tokens=12):
        engine = LocalEngine(tiny_model, kv_cache_dtype="float32", kv_tokens=8192)
        return engine.run([prompt], max_tokens=max_tokens)[0].generated

    return expected


@pytest.fixture(scope="module")
def worker(tiny_model):
    def worker(role, *flags, port=0, **options):
        return Forked(role, tiny_model, "--port", port, "--threads", 1, *FP32, *flags, **options)

    return worker


@pytest.fixture(scope="module")
def router(tiny_model):
    @contextlib.contextmanager
    def router(prefill, decode, *flags):
        addresses = [f"--prefill-at={process.address}" for process in prefill]
        addresses += [f"--decode-at={process.address}" for process in decode]
        with Forked("router", tiny_model, "--port", 0, *addresses, *flags) as process:
            api = process.api()
            wait_until(lambda: all(w["id"] for w in api.workers()), "the workers")
            api.process = process
            yield api
            api.wait_idle()

    return router


@pytest.fixture(scope="module")
def pools(worker):
    with (
        worker("prefill", "--max-num-batched-tokens", 24) as p1,
        worker("prefill") as p2,
        worker("decode") as d1,
        worker("decode") as d2,
    ):
        yield [p1, p2], [d1, d2]
