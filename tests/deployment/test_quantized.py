"""Quantized checkpoints through parallel workers, as real processes, against transformers."""

import pytest
import torch

from tests.support.checkpoints import oracle, oracle_logprobs
from tests.support.engines import random_tokens
from tests.support.forks import Forked
from tests.support.quantized import FORMATS, write_original, write_quantized
from tests.support.servers import serve, wait_until

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("name", "parallel"),
    [
        ("gptq, zeros, activation order", "--tp=2"),
        ("fp8 by block", "--tp=2"),
        ("awq", "--ep=2"),
        ("ModelOpt NVFP4, hf_quant_config.json", "--ep=2"),
    ],
)
def test_two_ranks_answer_as_the_dequantized_twin(tmp_path, name, parallel):
    twin = write_original(tmp_path / "twin", "moe")
    folder = write_quantized(twin, tmp_path / "quantized", FORMATS[name])
    exact = "--kv-cache-dtype=float32", "--compute-dtype=float32"
    flags = parallel, "--port=0", "--threads=1", "--kv-tokens=2048", *exact
    with (
        Forked("decode", folder, *flags) as decode,
        Forked("router", folder, "--port=0", f"--decode-at={decode.address}") as router,
    ):
        api, prompt = router.api(), random_tokens(100, seed=0)
        wait_until(lambda: [w["state"] for w in api.workers()] == ["ready"] * 2, "both ranks")
        answer = api.complete(prompt, max_tokens=20, logprobs=0)
        expected = oracle_logprobs(oracle(twin), prompt + answer["tokens"])[len(prompt) - 1 : -1]
        actual = torch.tensor(answer["choices"][0]["logprobs"]["token_logprobs"])
        for wanted in (expected[range(20), answer["tokens"]], expected.amax(1)):
            torch.testing.assert_close(actual, wanted, atol=1e-3, rtol=0)
        api.wait_idle()


@pytest.mark.parametrize("flags", [["--tp=2"], ["--ep=2"], ["--quantization=int4"]], ids=str)
def test_the_default_arithmetic_answers_alike_whichever_pool_computes_the_prompt(tiny_model, flags):
    answers, prompt = [], random_tokens(100, seed=0)
    for route in ("--routing=pd", "--prefill=0"):
        with serve(tiny_model, "--compute-dtype=auto", route, *flags) as server:
            answers.append(server.api().complete(prompt, max_tokens=20, logprobs=0))
    remote, local = answers
    assert (remote["route"], local["route"]) == ("remote", "local")
    assert remote["choices"][0]["logprobs"] == local["choices"][0]["logprobs"]
