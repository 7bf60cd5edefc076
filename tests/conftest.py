import os

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # tests/gpu is for that
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random mixture-of-experts checkpoint. Tests must not change it."""
    from tests.support.checkpoints import write_random

    folder = tmp_path_factory.mktemp("tiny")
    return write_random(folder, "mixtral", num_local_experts=5, max_position_embeddings=16384)


@pytest.fixture(scope="session")
def windowed_model(tmp_path_factory):
    """The same for gpt-oss, whose first layer has a window of 24 tokens."""
    from tests.support.checkpoints import write_random

    settings = {"head_dim": 16, "sliding_window": 24, "num_local_experts": 5}
    return write_random(tmp_path_factory.mktemp("windowed"), "gpt_oss", **settings)


@pytest.fixture(scope="session")
def recurrent_model(tmp_path_factory):
    """The same for Qwen3.5, with Gated DeltaNet in its first and last layers."""
    from tests.engine.test_families import DELTA_MOE
    from tests.support.checkpoints import write_random

    folder = tmp_path_factory.mktemp("recurrent")
    return write_random(folder, "qwen3_5_moe_text", **DELTA_MOE, max_position_embeddings=16384)
