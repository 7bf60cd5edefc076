"""Each family whose layers differ from Llama's, through real workers, against transformers."""

import pytest
import torch

from tests.engine.test_families import CASES
from tests.support.checkpoints import oracle, oracle_logprobs, write_random
from tests.support.engines import random_tokens
from tests.support.forks import Forked
from tests.support.servers import wait_until

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("case", "decode_flags"),
    [
        ("qwen3_5", []),
        ("qwen3_5_moe", ["--ep=2", "--overlap=on"]),
        ("qwen3_next", []),
        ("granitemoehybrid", []),
        ("nemotron_h", ["--ep=2", "--overlap=on"]),
        ("mistral, windowed", []),
        ("qwen2, windowed", []),
        ("gemma3", []),
        ("gemma4", []),
        ("gemma4_text, experts", ["--ep=2", "--overlap=on"]),
        ("gpt_oss", []),
        ("gpt_oss", ["--ep=2", "--overlap=on"]),
        ("glm4_moe", []),
        ("minimax_m2", []),
        ("mistral3, with ministral3", []),
    ],
    ids=str,
)
def test_a_remote_prefill_and_three_later_turns(tmp_path, case, decode_flags):
    """The windows are of 24 tokens, and the context grows from 300 tokens to over 400."""
    family, settings = CASES[case]
    folder = write_random(tmp_path, family, **settings)
    flags = folder, "--port=0", "--threads=1", "--kv-cache-dtype=float32", "--kv-tokens=8192"
    with Forked("prefill", *flags) as prefill, Forked("decode", *flags, *decode_flags) as decode:
        addresses = f"--prefill-at={prefill.address}", f"--decode-at={decode.address}"
        with Forked("router", folder, "--port=0", "--routing=pd", *addresses) as router:
            api, model = router.api(), oracle(folder)
            ranks = 3 if decode_flags else 2
            wait_until(lambda: [w["state"] for w in api.workers()] == ["ready"] * ranks, "workers")
            prompt, known = random_tokens(300, seed=0), 0
            for turn in range(4):
                answer = api.complete(prompt, max_tokens=20, logprobs=0)
                assert (answer["route"], answer["cached"]) == ("remote", known)
                tokens = prompt + answer["tokens"]
                expected = oracle_logprobs(model, tokens)[len(prompt) - 1 : -1]
                actual = torch.tensor(answer["choices"][0]["logprobs"]["token_logprobs"])
                for wanted in (expected[range(20), answer["tokens"]], expected.amax(1)):
                    torch.testing.assert_close(actual, wanted, atol=1e-3, rtol=0)
                prompt, known = tokens + random_tokens(19, seed=turn + 1), len(tokens) - 1
            api.wait_idle()
