"""Real checkpoints: accuracy against transformers in fp32, and default routing."""

import contextlib
import random
from functools import partial
from pydoc_data.topics import topics
from statistics import mean

import pytest
import torch

from tests.support.checkpoints import GRANITE, SMOL, oracle, oracle_logprobs
from tests.support.engines import LocalEngine
from tests.support.servers import Process, serve
from warmturn.engine.layers.activations import Activations
from warmturn.engine.layers.moe import MoE

pytestmark = pytest.mark.long

# Granite's own opening, with the date fixed so that the test is the same every day.
SYSTEM = (
    "Knowledge Cutoff Date: April 2024.\nToday's Date: December 25, 2026.\n"
    "You are Granite, developed by IBM. You are a helpful AI assistant."
)
# Router logits this close can swap when KV is rounded to 16 bits.
NEAR_TIE = 0.02
QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Summarise this log.\n"
    + "".join(f"Day {n}: {n * 7 % 23} ships left, {n * 5 % 17} came back.\n" for n in range(1, 36)),
]


def our_expert_choices(model, sequences, monkeypatch):
    """Each sequence's [token, top_k] for each layer. The cpu backend repeats itself exactly."""
    layers = []

    def call(experts, x, original=MoE.__call__):
        # The step is recorded now and run later, so each layer routes again into its own buffer.
        layers.append(torch.empty_like(x.topk_ids))
        experts.gate(Activations(**vars(x) | {"topk_ids": layers[-1]}))
        original(experts, x)

    monkeypatch.setattr(MoE, "__call__", call)
    engine, choices = LocalEngine(model, max_num_batched_tokens=2048), []
    for tokens in sequences:
        engine.run([tokens], max_tokens=1, prompt_logprobs=True)  # in one step, with no cache
        choices.append([chosen.long() for chosen in layers])
        layers.clear()
    return choices


@contextlib.contextmanager
def near_ties_settled(reference, choices):
    """The oracle takes our experts, but only where its own choice was a near-tie."""

    def settle(chosen, router, inputs, output):
        logits = output[0]
        ours = logits.gather(1, chosen)
        assert (logits.topk(router.top_k).values[:, -1] - ours.amin(1)).max() < NEAR_TIE
        return logits, ours.softmax(-1), chosen

    routers = [module for name, module in reference.named_modules() if name.endswith(".router")]
    with contextlib.ExitStack() as hooks:
        for router, chosen in zip(routers, choices, strict=True):
            hooks.enter_context(router.register_forward_hook(partial(settle, chosen)))
        yield


@pytest.mark.timeout(900)  # the first run downloads the model
@pytest.mark.parametrize("model", [SMOL, GRANITE])
def test_logprobs_after_a_remote_prefill(model, monkeypatch):
    named = [] if model == GRANITE else [model]  # Granite is the default
    replies = []
    with Process("serve", *named, "--port", 0) as server:
        api = server.api()
        assert api.model == model
        for number, question in enumerate(QUESTIONS):
            messages = [
                {"role": "system", "content": SYSTEM},
                {"role": "user", "content": question},
            ]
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

    sampled = [[token for chunk in chunks for token in chunk.token_ids] for _, chunks in replies]
    sequences = [prompt + tokens[:-1] for (prompt, _), tokens in zip(replies, sampled, strict=True)]
    choices = our_expert_choices(model, sequences, monkeypatch)
    reference, errors = oracle(model), {"plain": [], "settled": []}
    for (_, chunks), tokens, sequence, chosen in zip(
        replies, sampled, sequences, choices, strict=True
    ):
        ours = torch.tensor([entry.logprob for chunk in chunks for entry in chunk.logprobs.content])
        for name, found in errors.items():
            with (
                near_ties_settled(reference, chosen)
                if name == "settled"
                else contextlib.nullcontext()
            ):
                rows = oracle_logprobs(reference, sequence)[-len(tokens) :]
            found += (rows[range(len(tokens)), tokens] - ours).abs().tolist()
    for name, found in errors.items():
        print(f"{model}, {name}: {len(found)} tokens, max {max(found):.4f}, mean {mean(found):.5f}")
    assert len(errors["plain"]) > 40
    assert mean(errors["plain"]) < 0.01
    assert max(errors["settled"]) < 0.05


def test_the_default_arithmetic_is_no_further_from_fp32_than_transformers_in_bf16():
    with serve(SMOL, "--compute-dtype=auto") as server:
        api = server.api()
        tokens = api.json("/tokenize", {"prompt": topics["specialnames"][:4000]})["tokens"][:400]
        body = {"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 0}
        (choice,) = api.json("/v1/completions", body)["choices"]
    ours, model = torch.tensor(choice["logprobs"]["token_logprobs"][1:]), oracle(SMOL)
    wanted = range(len(tokens) - 1), tokens[1:]
    exact = oracle_logprobs(model, tokens)[wanted]
    narrow = type(model).from_pretrained(SMOL, dtype=torch.bfloat16)
    with torch.no_grad():
        theirs = narrow(torch.tensor([tokens])).logits[0].float().log_softmax(-1)[wanted]
    assert (ours - exact).abs().mean() <= (theirs - exact).abs().mean()
    assert (ours - exact).abs().max() <= (theirs - exact).abs().max()


@pytest.mark.alone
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
