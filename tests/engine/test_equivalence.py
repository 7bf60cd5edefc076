"""However a prompt's KV came to be, the tokens are the same. Remote prefill is in deployment/."""

import pytest

from tests.simulated import workers
from tests.support.engines import LocalEngine, random_tokens

SHARED = random_tokens(41, seed=0)
PROMPTS = [SHARED[:cut] + random_tokens(n, n) for cut, n in [(0, 1), (0, 16), (41, 8), (37, 90)]]
SAMPLED = {"temperature": 0.9, "seed": 7, "top_p": 0.95, "frequency_penalty": 0.3}
# "async" is the CUDA runner, on a simulated device.
STARTS = ["cpu", "reference", "async", "cpu windowed", "async windowed"]
STARTS += ["cpu recurrent", "async recurrent"]


@pytest.fixture(params=STARTS)
def start(request, tiny_model, monkeypatch):
    backend, *kind = request.param.split()
    model = request.getfixturevalue(f"{kind[0]}_model") if kind else tiny_model
    options = {"backend": backend, "kv_cache_dtype": "float32", "device": "cpu"}
    if backend == "async":
        workers.install(monkeypatch.setattr)
        options |= {"backend": "auto", "device": "cuda", "max_num_seqs": 4}
        options["max_num_batched_tokens"] = 128
    return lambda **settings: LocalEngine(model, **(options | settings))


@pytest.mark.parametrize(
    ("start", "sampling"),
    [("cpu", {}), ("reference", {}), *((start, SAMPLED) for start in STARTS)],
    indirect=["start"],
)
def test_tokens_are_the_same_on_every_path(start, sampling):
    def generate(engine, prompts):
        return [request.generated for request in engine.run(prompts, max_tokens=40, **sampling)]

    alone = [generate(start(device="cpu"), [prompt])[0] for prompt in PROMPTS]
    assert len({tuple(tokens) for tokens in alone}) == len(PROMPTS)

    batched = start(kv_tokens=8192)
    assert generate(batched, PROMPTS) == alone

    cached = batched.run(PROMPTS, max_tokens=40, **sampling)
    assert [request.generated for request in cached] == alone
    assert [request.cached_tokens for request in cached] == [len(p) - 1 for p in PROMPTS]

    for budget in (1, 7, 16):
        assert generate(start(max_num_batched_tokens=budget), PROMPTS) == alone

    # With recurrent state, the second number lets two requests start, with their two blocks each.
    cramped = start(kv_tokens=224 if batched.engine.runner.state_pages else 192)
    assert generate(cramped, PROMPTS) == alone
    assert cramped.scheduler.preemptions > 0


@pytest.mark.parametrize("model", ["tiny_model", "recurrent_model"])
def test_cpu_logprobs_are_bit_identical_however_work_is_split(request, model):
    def logprobs(prompts, **settings):
        requests = LocalEngine(request.getfixturevalue(model), **settings).run(
            prompts, logprobs=0, prompt_logprobs=True
        )
        return [score.chosen for score in requests[-1].prompt_logprobs]

    whole = logprobs(PROMPTS[-1:], threads=1)
    assert len(whole) == len(PROMPTS[-1]) - 1
    assert logprobs(PROMPTS, max_num_batched_tokens=11, threads=3) == whole


@pytest.mark.parametrize(
    "start", [name for name in STARTS if "recurrent" not in name], indirect=True
)
def test_reuse_stops_at_the_first_differing_token(start):
    engine = start()
    (first,) = engine.run([SHARED], max_tokens=20)
    for cut in (1, 15, 16, 17, 45, 60):
        prompt = [*first.tokens[:cut], 3, 3, 3]
        (warm,), (cold,) = engine.run([prompt]), start().run([prompt])
        assert (warm.cached_tokens, warm.generated) == (cut, cold.generated)
