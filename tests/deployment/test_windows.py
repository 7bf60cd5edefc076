"""The tests of warm turns, handover and tensor parallelism again, on a model with a window."""

import pytest

from tests.deployment import test_handover, test_tensor_parallel, test_warm_turns
from tests.support.engines import random_tokens
from tests.support.servers import wait_until

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def tiny_model(windowed_model):
    return windowed_model


@pytest.mark.parametrize("routing", ["ppd", "pd", "local"])
def test_conversations_stay_warm(pools, router, routing):
    test_warm_turns.test_sixteen_conversations_stay_warm_over_two_pools(pools, router, routing)


@pytest.mark.parametrize("prefill_workers", [0, 1])
def test_a_system_prompt_is_computed_once(pools, router, expected, prefill_workers):
    test = test_warm_turns.test_a_system_prompt_that_eight_send_at_once_is_computed_once
    test(pools, router, expected, prefill_workers)


def test_a_drain_hands_over_windows(worker, router, expected):
    test = test_handover.test_two_routers_one_handover_and_a_turn_that_ends_during_it
    test(worker, router, expected)


def test_followers_get_the_windows_pages(worker, router, pools, expected):
    test = test_tensor_parallel.test_followers_through_turns_preemption_stalls_and_a_mismatched_peer
    test(worker, router, pools, expected)


def test_a_conversation_longer_than_the_pool_goes_both_ways_with_only_its_window(
    worker, router, expected
):
    flags = "--kv-tokens=1024", "--max-num-batched-tokens=64"
    with (
        worker("prefill", *flags) as prefill,
        worker("decode", *flags) as decode,
        router([prefill], [decode], "--routing=pd") as api,
    ):
        prompt, known = random_tokens(1100, seed=0), 0
        for turn in range(3):
            answer = api.complete(prompt, max_tokens=60, n=2)
            assert (answer["route"], answer["cached"]) == ("remote", known)
            assert [c["token_ids"] for c in answer["choices"]] == [expected(prompt, 60)] * 2
            known = len(prompt) + 59
            prompt = prompt + answer["tokens"] + random_tokens(40, turn)
        wait_until(lambda: api.total("tokens_pulled") > 1100, "the reports")
        assert api.total("pulls_failed") == 0
