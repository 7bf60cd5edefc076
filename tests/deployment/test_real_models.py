"""Default flags on real checkpoints: accuracy against transformers in fp32, and routing."""

import contextlib
import random

import pytest
import torch

from tests.support.checkpoints import GRANITE, SMOL, oracle, oracle_logprobs
from tests.support.servers import Process, serve

QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Summarise this log.\n"
    + "".join(f"Day {n}: {n * 7 % 23} ships left, {n * 5 % 17} came back.\n" for n in range(1, 36)),
]


@pytest.mark.timeout(900)  # the first run downloads the model
@pytest.mark.parametrize("model", [SMOL, GRANITE])
def test_logprobs_after_a_remote_prefill(model):
    named = [] if model == GRANITE else [model]  # Granite is the default
    replies = []
    with Process("serve", *named, "--port", 0) as server:
        api = server.api()
        assert api.model == model
        for number, question in enumerate(QUESTIONS):
            messages = [{"role": "user", "content": question}]
            response = api.client.chat.completions.with_raw_response.create(
                model=model,
                messages=messages,
                stream=True,
                logprobs=True,
                max_tokens=48,
                temperature=min(number, 1),
                seed=1,
                extra_body={"return_token_ids": True, "cache_salt": question},
            )
            assert response.headers["x-warmturn-route"] == "remote"
            chunks = [chunk.choices[0] for chunk in response.parse() if chunk.choices[0].logprobs]
            prompt = api.json("/tokenize", {"messages": messages})["tokens"]
            replies.append((prompt, chunks))
        assert {worker["backend"] for worker in api.workers()} == {"cpu"}
        assert api.total("tokens_pulled") == sum(len(prompt) - 1 for prompt, _ in replies)
        api.wait_idle()
    assert "Paris" in "".join(chunk.delta.content for chunk in replies[0][1])

    reference, errors = oracle(model), []
    for prompt, chunks in replies:
        tokens = [token for chunk in chunks for token in chunk.token_ids]
        ours = torch.tensor([entry.logprob for chunk in chunks for entry in chunk.logprobs.content])
        rows = oracle_logprobs(reference, prompt + tokens[:-1])[len(prompt) - 1 :]
        errors += (rows[range(len(tokens)), tokens] - ours).abs().tolist()
    worst, mean = max(errors), sum(errors) / len(errors)
    print(f"{model}: over {len(errors)} tokens the error is at most {worst:.4f}, mean {mean:.5f}")
    assert len(errors) > 40
    assert worst < 0.05
    assert mean < 0.01


def test_default_routing_keeps_a_follow_up_and_sends_a_long_result_away_from_streams():
    def words(count, seed):
        return random.Random(seed).choices(range(1000, 20000), k=count)

    with serve(SMOL) as server, contextlib.ExitStack() as streams:
        api = server.api()
        first = api.complete(history := words(300, 0))
        follow_up = api.complete(history := history + first["tokens"] + words(16, 1))
        assert (first["route"], follow_up["route"], follow_up["cached"]) == ("remote", "local", 311)

        for seed in range(2, 6):
            options = {"max_tokens": 8000, "stream": True, "extra_body": {"ignore_eos": True}}
            stream = api.client.completions.create(model=SMOL, prompt=words(8, seed), **options)
            streams.enter_context(stream)
        before, history = api.total("tokens_computed", "prefill"), history + follow_up["tokens"]
        result = api.complete(history + words(2000, 9), max_tokens=1)
        assert (result["route"], result["cached"]) == ("remote", len(history) - 1)
        assert api.total("tokens_computed", "prefill") - before == 2000
