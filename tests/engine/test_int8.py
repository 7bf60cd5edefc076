"""Weights that are quantized as they load, with `--quantization int8`."""

from functools import partial

import pytest
import torch

from tests.engine.test_families import CASES, all_logprobs
from tests.gpu.configs import PUBLISHED
from tests.support.checkpoints import write_random
from tests.support.engines import LocalEngine
from warmturn.engine.kernels import panels
from warmturn.engine.kernels.backends import load_kernels
from warmturn.engine.kernels.interface import KernelConfig
from warmturn.engine.quantization.rounding import rounded
from warmturn.engine.quantization.widths import GROUPS
from warmturn.wire.pages import format_difference

SPEC = next(iter(PUBLISHED.values()))
CPU = torch.device("cpu")


@pytest.mark.parametrize("case", ["llama", "granitemoe", "deepseek_v3"])
def test_it_rounds_alike_on_both_backends_and_stays_near_the_checkpoint(tmp_path, case):
    folder = write_random(tmp_path, CASES[case][0], **CASES[case][1])
    exact, cpu, reference = (
        LocalEngine(folder, backend=backend, quantization=kind, kv_cache_dtype="float32")
        for backend, kind in (("cpu", "none"), ("cpu", "int8"), ("reference", "int8"))
    )
    assert cpu.engine.format == reference.engine.format
    assert "dtype is int8 from" in format_difference(cpu.engine.format, exact.engine.format)
    ours, same, unrounded = (all_logprobs(engine, 1)[1] for engine in (cpu, reference, exact))
    assert torch.median((ours - same).abs()) < 2e-4
    assert 1e-3 < torch.median((ours - unrounded).abs()) < 0.05


@pytest.mark.parametrize("compute_dtype", ["auto", "float32"])
@pytest.mark.parametrize("rounding", GROUPS)
def test_the_check_at_start_covers_its_kernels(monkeypatch, rounding, compute_dtype):
    quantizers = (partial(rounded, rounding=rounding, device=CPU),)
    config = KernelConfig(SPEC, torch.bfloat16, torch.float16, CPU, quantizers, compute_dtype)
    assert load_kernels("auto", 1, config).name == "cpu"
    lay_out = panels.lay_out

    def misscaled(weight, *rest):
        parts = lay_out(weight, *rest)
        return {name: 1.5 * part if name == "scales" else part for name, part in parts.items()}

    monkeypatch.setattr(panels, "lay_out", misscaled)
    assert load_kernels("auto", 1, config).name == "reference"
