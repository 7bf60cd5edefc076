"""Weights that are quantized as they load, with `--quantization`, and `--compute-dtype`."""

from functools import partial

import pytest
import torch

from tests.engine.test_families import CASES, all_logprobs
from tests.gpu.configs import PUBLISHED
from tests.support.checkpoints import write_random
from tests.support.engines import LocalEngine, random_tokens
from warmturn.common.errors import StartupError
from warmturn.engine.kernels import _native, panels
from warmturn.engine.kernels.arithmetic import Arithmetic
from warmturn.engine.kernels.backends import load_kernels
from warmturn.engine.kernels.cpu import choose_arithmetic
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


@pytest.mark.parametrize(("rounding", "error"), [("int8", 0.007), ("fp8", 0.028), ("int4", 0.083)])
def test_each_group_is_rounded_by_its_own_size(rounding, error):
    """int4's bound is below the 0.086 of putting each group's largest weight at -8."""
    sizes = torch.tensor([1e-6, 0, 1, 1e3])[:, None]
    weights = torch.randn(700, 4, 128, generator=torch.Generator().manual_seed(0)) * sizes
    read = rounded(weights.flatten(1), rounding, CPU).dequantize().view_as(weights)
    assert ((read - weights).norm(dim=(0, 2)) <= error * weights.norm(dim=(0, 2))).all()
    assert (read * weights).sum() / weights.square().sum() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("quantization", ["none", "int8", "int4", "fp8"])
@pytest.mark.parametrize("case", ["granitemoe", "deepseek_v3", "qwen3_next"])
def test_default_logits_do_not_depend_on_the_batch(tmp_path, case, quantization):
    folder = write_random(tmp_path, CASES[case][0], **CASES[case][1])
    prompts, found = [random_tokens(length, length) for length in (70, 9, 33)], []
    for step_tokens, batch in ((512, prompts[:1]), (23, prompts)):
        settings = {"quantization": quantization, "max_num_batched_tokens": step_tokens}
        engine = LocalEngine(folder, compute_dtype="auto", **settings)
        assert engine.engine.kernels.name == "cpu"
        first = engine.run(batch, prompt_logprobs=True, logprobs=5)[0]
        found.append((first.tokens, first.prompt_logprobs))
    assert found[0] == found[1]
    assert len(found[0][1]) == 69


@pytest.mark.parametrize("model", PUBLISHED)
@pytest.mark.parametrize("rounding", [None, "int4"])
def test_the_default_arithmetic_passes_the_check_at_start(model, rounding):
    quantizers = (partial(rounded, rounding=rounding, device=CPU),) if rounding else ()
    config = KernelConfig(PUBLISHED[model], torch.bfloat16, torch.float16, CPU, quantizers, "auto")
    assert load_kernels("cpu", 1, config).name == "cpu"


@pytest.mark.parametrize(
    ("instruction_set", "features", "compute_dtype", "expected"),
    [
        ("avx512", "amd avx512_bf16 avx512_vnni", "auto", Arithmetic(True, torch.int8)),
        ("avx512", "amd avx512_bf16 avx512_vnni", "float32", Arithmetic()),
        ("avx512", "avx512_bf16 avx512_vnni avx_vnni", "auto", Arithmetic(False, torch.int8)),
        ("avx512", "avx512_bf16 avx512_vnni", "bfloat16", Arithmetic(True, torch.int16)),
        ("avx512", "", "auto", Arithmetic(False, torch.int16)),
        ("avx2", "avx_vnni", "auto", Arithmetic(False, torch.int8)),
        ("avx2", "amd avx512_bf16 avx512_vnni", "auto", Arithmetic(False, torch.int16)),
        ("portable", "", "auto", Arithmetic(False, torch.int16)),
        ("avx2", "amd", "bfloat16", None),
    ],
)
def test_the_arithmetic_follows_the_processor(
    monkeypatch, instruction_set, features, compute_dtype, expected
):
    monkeypatch.setattr(_native, "instruction_sets", lambda: [(instruction_set, 4)])
    monkeypatch.setattr(_native, "features", features.split)
    config = KernelConfig(SPEC, torch.bfloat16, torch.float16, CPU, compute_dtype=compute_dtype)
    if expected:
        assert choose_arithmetic(config) == expected
    else:
        with pytest.raises(StartupError, match="needs AVX-512 BF16"):
            load_kernels("auto", 1, config)
