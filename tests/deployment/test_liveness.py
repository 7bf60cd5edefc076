"""A worker's probes, through slow steps, stalls and signals."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.servers import wait_until

STALL_SECONDS = 3


def test_probes_answer_while_the_model_loads(worker):
    with worker("decode", "--probe-port=0", prepare=stop_loading) as d:
        assert (d.probe("/health"), d.probe("/ready")) == ((200, "starting"), (503, "starting"))
        assert d.probe("/other")[0] == 404


def stop_loading():
    from warmturn.worker import server

    server.load_engine = lambda *arguments, **keywords: signal.pause()


def test_a_step_of_a_minute_is_not_a_stall(worker, router, expected):
    with (
        worker("decode", "--probe-port=0", prepare=age_steps) as d,
        router([], [d]) as api,
        ThreadPoolExecutor() as pool,
    ):
        with d.gate("step") as gate:
            answer = pool.submit(api.complete, [5, 6, 7])
            wait_until(gate.reached, "the step")
            assert d.probe("/health") == d.probe("/ready") == (200, "ready")
            status = api.workers()[0]
            assert (status["state"], status["running"]) == ("ready", 1)
        assert answer.result()["tokens"] == expected([5, 6, 7])


def age_steps():
    """Every step seems to have begun a minute ago."""
    from warmturn.worker.step_loop import StepLoop

    def begin(steps, now):
        steps.began = now and now - 60

    StepLoop.step_started = property(lambda steps: steps.began, begin)


@pytest.mark.parametrize("stuck", ["step", "report"])
def test_a_lasting_stall_of_the_engine_or_the_event_loop_fails_liveness(worker, router, stuck):
    with (
        worker("decode", "--probe-port=0", f"--stall-seconds={STALL_SECONDS}") as d,
        router([], [d]) as api,
        ThreadPoolExecutor() as pool,
    ):
        began = time.monotonic()
        with d.gate(stuck):
            pool.submit(api.complete, [5, 6, 7])
            wait_until(lambda: d.probe("/health") == (503, "stalled"), "the stall")
            assert time.monotonic() - began > STALL_SECONDS - 1
            assert d.probe("/ready") == (503, "stalled")
        wait_until(lambda: d.probe("/health") == (200, "ready"), "the recovery")
