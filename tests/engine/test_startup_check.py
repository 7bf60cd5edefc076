"""A worker compares its fast kernels with the reference before it trusts them."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.gpu.configs import PUBLISHED, moe_spec, shape
from tests.support.engines import LocalEngine, random_tokens
from warmturn.common.errors import StartupError
from warmturn.engine.kernels import backends
from warmturn.engine.kernels.backends import load_kernels
from warmturn.engine.kernels.cpu import CpuKernels
from warmturn.engine.kernels.interface import KernelConfig, Kernels
from warmturn.engine.spec import ExpertRouting, GatedDeltaSpec, QueryScaling

DENSE = shape(6, 2, 12, qk_norm=True)
WIDE = shape(6, 2, 12, wide_qk_norm=True, unrotated_dim=4, query_scaling=QueryScaling(0.5, 64))
RECURRENT = shape(recurrent=GatedDeltaSpec(2, 4, 10, 6, 4))
LATENT = shape(
    6, dim=10, rank=22, moe=moe_spec(15, 4, routing=ExpertRouting(True, True, 5, 2, 2.5))
)


def kernel_config(spec, kv_dtype=torch.float16, device="cpu"):
    return KernelConfig(spec, torch.bfloat16, kv_dtype, torch.device(device))


def slightly_off(number):
    return number * 1.01


# For each kernel: a model that uses it, and an argument to spoil.
FAULTS = {
    "causal_conv": (RECURRENT, 5, slightly_off),
    "scan": (RECURRENT, 2, slightly_off),
    "multiply": (RECURRENT, 1, slightly_off),
    "soft_cap": (replace(DENSE, logit_cap=3), 1, slightly_off),
    "embed": (DENSE, 3, slightly_off),
    "rms_norm": (DENSE, 2, slightly_off),
    "linear": (DENSE, 1, slightly_off),
    "qk_mean_squares": (WIDE, 4, slightly_off),
    "qk_norm": (WIDE, 3, slightly_off),
    "scale_queries": (WIDE, 1, lambda positions: positions + 1),
    "rope_and_cache": (DENSE, 2, lambda layer: 0),
    "paged_attention": (
        DENSE,
        2,
        lambda batch: replace(batch, positions=(batch.positions - 1).relu()),
    ),
    "linear_by_head": (LATENT, 1, lambda x: x * torch.nan),
    "store_latent": (LATENT, 4, slightly_off),
    "mla_attention": (LATENT, 4, slightly_off),
    "route": (LATENT, 3, lambda routing: replace(routing, top_groups=routing.groups)),
    "experts": (
        LATENT,
        4,
        lambda expert_weights: replace(
            expert_weights, expert_map=expert_weights.expert_map.clamp(max=0)
        ),
    ),
}


def spoil(monkeypatch, kernel):
    _, index, change = FAULTS[kernel]
    correct = getattr(CpuKernels, kernel)

    def wrong(self, *arguments, **options):
        correct(
            self, *arguments[:index], change(arguments[index]), *arguments[index + 1 :], **options
        )

    monkeypatch.setattr(CpuKernels, kernel, wrong)


@pytest.mark.parametrize("kernel", sorted(Kernels.__abstractmethods__ - {"_lay_out", "record"}))
def test_any_wrong_kernel_is_named_and_stops_a_backend_that_was_asked_for(monkeypatch, kernel):
    spoil(monkeypatch, kernel)
    with pytest.raises(
        StartupError, match=rf"--backend cpu cannot be used: .*\b{kernel}\b.* differs"
    ):
        load_kernels("cpu", 1, kernel_config(FAULTS[kernel][0]))


@pytest.mark.parametrize("kv_dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_correct_kernels_pass(kv_dtype):
    for spec in (DENSE, WIDE, LATENT):
        assert load_kernels("cpu", 2, kernel_config(spec, getattr(torch, kv_dtype))).name == "cpu"


@pytest.mark.parametrize("model", PUBLISHED)
def test_the_shapes_of_published_models_pass(model):
    assert load_kernels("cpu", 2, kernel_config(PUBLISHED[model])).name == "cpu"


def test_a_worker_with_a_wrong_kernel_says_so_and_answers_rightly(tiny_model, monkeypatch, caplog):
    def answer(engine):
        return engine.engine.kernels.name, engine.run([random_tokens(40, 1)])[0].tokens

    name, expected = answer(LocalEngine(tiny_model))
    assert (name, caplog.text) == ("cpu", "")
    spoil(monkeypatch, "paged_attention")
    assert answer(LocalEngine(tiny_model)) == ("reference", expected)
    assert (
        "to the slow reference backend: it failed its check at start: paged_attention"
        in caplog.text
    )


def test_a_kernel_that_raises_is_a_failure_too(monkeypatch, caplog):
    monkeypatch.setattr(CpuKernels, "rms_norm", lambda *arguments: 1 / 0)
    assert load_kernels("auto", 1, kernel_config(DENSE)).name == "reference"
    assert "ZeroDivisionError" in caplog.text


def test_a_gpu_without_the_cuda_extra_is_told_what_is_missing(monkeypatch, caplog):
    monkeypatch.setattr(backends, "find_spec", lambda package: None)
    on_gpu = kernel_config(DENSE, device="cuda")
    assert load_kernels("auto", 1, on_gpu).device.type == "cuda"
    assert "reference backend: triton is not installed; install Warmturn's cuda" in caplog.text
    with pytest.raises(StartupError, match="--backend cuda cannot be used: triton is not"):
        load_kernels("cuda", 1, on_gpu)


@pytest.mark.parametrize(
    ("backend", "device"), [("cuda", "cpu"), ("triton", "cpu"), ("cpu", "cuda")]
)
def test_a_backend_for_another_device_is_refused(backend, device):
    with pytest.raises(
        StartupError, match=f"--backend {backend} does not run on --device {device}"
    ):
        load_kernels(backend, 1, kernel_config(DENSE, device=device))


def test_make_test_gpu_fails_without_a_gpu_before_it_installs_anything():
    command = ["make", "--no-print-directory", "test-gpu", "GPU=", f"PYTHON={sys.executable}"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode != 0
    assert "needs an NVIDIA GPU" in result.stderr
    assert result.stdout == ""
