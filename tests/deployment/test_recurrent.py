"""Later turns of a model with recurrent state compute only what is new, over real processes."""

import pytest

from tests.deployment import test_warm_turns
from tests.support.chat_models import user
from tests.support.engines import random_tokens
from tests.support.faults import pretend_tool_calls
from tests.support.servers import wait_until
from tests.support.turns import ask

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def tiny_model(recurrent_model):
    return recurrent_model


def tokenize(api, messages, **fields):
    return api.json("/tokenize", {"messages": messages} | fields)["tokens"]


def common_length(first, second):
    return next(i for i, (a, b) in enumerate(zip([*first, None], second, strict=False)) if a != b)


@pytest.mark.parametrize("routing", ["ppd", "pd", "local"])
def test_conversations_stay_warm(pools, router, routing):
    test_warm_turns.test_sixteen_conversations_stay_warm_over_two_pools(pools, router, routing)


@pytest.mark.parametrize("routing", ["pd", "local"])
def test_a_system_prompt_is_reused_the_second_time_that_it_is_seen(pools, router, routing):
    system = {"role": "system", "content": f"Be {routing} and brief. " * 40}
    with router(pools[0][:1], pools[1][:1], "--routing", routing) as api:
        shared = len(tokenize(api, [system], add_generation_prompt=False))
        chats = [[system, user(f"{name}'s long question. " * 20)] for name in "AB"]
        first, second = (ask(api, messages, max_tokens=4) for messages in chats)
    assert (first["cached"] < 16, shared - 16 < second["cached"]) == (True, True)


@pytest.mark.parametrize("routing", ["pd", "local"])
def test_a_turn_after_a_stop_string_or_a_dropped_thought(pools, router, expected, routing):
    fields = {"temperature": 0, "ignore_eos": True, "cache_salt": routing, "max_tokens": 400}
    with router(pools[0][:1], pools[1][:1], "--routing", routing) as api:
        messages = [user("Tell me all. " * 30)]
        whole = ask(api, messages, **fields | {"cache_salt": "other"}, return_token_ids=True)
        text, held = whole["message"]["content"], tokenize(api, messages) + whole["token_ids"]
        stop = next(c for at, c in enumerate(text) if c.isalnum() and text.index(c) == at > 60)
        cut = ask(api, messages, **fields, stop=[stop])
        assert cut["finish_reason"] == "stop"
        messages += [cut["message"], user("Go on.")]
        after = ask(api, messages, **fields | {"max_tokens": 8}, return_token_ids=True)
        prompt = tokenize(api, messages, cache_salt=routing)
        assert after["cached"] == common_length(held, prompt) > len(held) - 400
        assert after["token_ids"] == expected(prompt, 8)

        # The next template leaves out the tag that opened the thought, and the thought.
        for length in range(300, 316, 3):
            asked = random_tokens(length, length)
            api.complete([*asked, 5, 6, 7], max_tokens=100, cache_salt=routing)
            later = api.complete(prompt := [*asked, 3, 3, 3], cache_salt=routing)
            assert (later["cached"], later["tokens"]) == (length, expected(prompt))


def test_a_branch_after_a_remote_prefill_resumes_at_a_checkpoint(pools, router, expected):
    prompt = random_tokens(5000, seed=1)
    with router(pools[0][1:], pools[1][:1], "--routing=pd") as api:
        api.complete(prompt)
    with router([], pools[1][:1]) as api:
        answer = api.complete(branch := [*prompt[:4500], 3, 3])
    assert (answer["cached"], answer["tokens"]) == (4096, expected(branch))


def test_a_tool_loops_thoughts_can_be_dropped_after_a_drain(worker, router, expected):
    with (
        worker("decode", "--pin=60", prepare=pretend_tool_calls) as leaving,
        worker("decode", "--pin=60") as staying,
    ):
        with router([], [leaving]) as api:
            first = prompt = random_tokens(200, seed=2)
            for turn in range(4):
                history = prompt + api.complete(prompt, max_tokens=41)["tokens"]
                prompt = history + random_tokens(50, turn)
        with router([], [leaving, staying]) as api:
            leaving.process.terminate()
            assert leaving.process.wait(60) == 0
            wait_until(lambda: api.workers("decode")[1]["tokens_pulled"], "the handover")
            for sent, known in ((prompt, len(history) - 1), ([*first[:197], 3, 3], 197)):
                answer = api.complete(sent)
                assert (answer["cached"], answer["tokens"]) == (known, expected(sent))


def test_tensor_parallel_workers_pull_state_both_ways_and_share_it_among_choices(
    worker, router, expected
):
    flags = "--tp=2", "--max-num-batched-tokens=48"
    with (
        worker("prefill", *flags) as prefill,
        worker("decode", *flags) as decode,
        router([prefill], [decode], "--routing=pd") as api,
    ):
        prompt, known = random_tokens(150, seed=3), 0
        for turn in range(3):
            before = api.total("tokens_computed")
            answer = api.complete(prompt, max_tokens=40, n=2)
            assert (answer["route"], answer["cached"]) == ("remote", known)
            assert [c["token_ids"] for c in answer["choices"]] == [expected(prompt, 40)] * 2
            api.wait_idle()
            on_each_rank = (api.total("tokens_computed") - before) // 2
            assert on_each_rank == len(prompt) - known - 1 + 2 * 40
            known = len(prompt) + 39
            prompt = prompt + answer["tokens"] + random_tokens(9, turn)
        assert api.total("pulls_failed") == 0
