"""The FP8 KV cache, and a checkpoint's scales for it."""

import pytest
import torch
from safetensors.torch import load_file

from tests.engine.test_families import CASES, all_logprobs
from tests.support.checkpoints import edit_json, write_random
from tests.support.engines import LocalEngine
from tests.support.quantized import edit_tensors


@pytest.mark.parametrize("case", ["llama", "deepseek_v3"])
def test_fp8_kv_halves_a_page_and_rounds_alike_on_both_backends(tmp_path, case):
    folder = write_random(tmp_path, CASES[case][0], **CASES[case][1])
    half, cpu, reference = (
        LocalEngine(folder, backend=backend, kv_cache_dtype=kv)
        for backend, kv in (("cpu", "auto"), ("cpu", "fp8"), ("reference", "fp8"))
    )
    assert 2 * cpu.engine.format.page_bytes == half.engine.format.page_bytes
    assert cpu.engine.format == reference.engine.format
    # A value that is all but halfway may round either way, so the largest error says little.
    assert torch.median((all_logprobs(cpu, 1)[1] - all_logprobs(reference, 1)[1]).abs()) < 1e-3


def logprobs(folder, kv="fp8"):
    return all_logprobs(LocalEngine(folder, kv_cache_dtype=kv), 1)[1]


def distance(first, second):
    return torch.median((first - second).abs())


def stretch(folder, factors):
    """Multiplies each layer's tensors that end in these names."""
    names = load_file(folder / "model.safetensors")
    ends = ((name, factors.get(name.partition("self_attn.")[2])) for name in names)
    edit_tensors(folder, {name: lambda t, by=by: t * by for name, by in ends if by})


def add_scales(folder, scales):
    names = load_file(folder / "model.safetensors")
    layers = [name.removesuffix("k_proj.weight") for name in names if "k_proj.weight" in name]
    edit_tensors(folder, {at + k: torch.tensor(v) for at in layers for k, v in scales.items()})


K, V = 1024.0, 4096.0  # powers of two, so that scaled values round as the unscaled ones did
PLAIN = {"q_proj.weight": 1 / K, "q_proj.bias": 1 / K, "k_proj.weight": K, "k_proj.bias": K}
NORMED = {"q_norm.weight": 1 / K, "k_norm.weight": K}
VALUES = {"v_proj.weight": V, "v_proj.bias": V, "o_proj.weight": 1 / V}
SCALES = {"k_scale": [K], "v_scale": [V]}


@pytest.mark.parametrize(
    ("case", "factors", "scales"),
    [
        ("gpt_oss", PLAIN | VALUES, SCALES),  # it has sinks, and a bias on its output
        ("llama", PLAIN | VALUES, {"k_proj.k_scale": K, "v_proj.v_scale": V}),
        ("llama", PLAIN | {"v_proj.weight": K, "o_proj.weight": 1 / K}, {"kv_scale": K}),
        ("qwen3", NORMED | VALUES, {"k_scale": [[[3.0]], [[K]]], "v_scale": [[[V]], [[5.0]]]}),
        ("minimax_m2", NORMED | VALUES, SCALES),  # its norms span all heads
        # Its values are normed, and its last layers read the KV of earlier ones.
        ("gemma4_text, one size of head", NORMED, {"k_scale": K, "v_scale": 0.125}),
    ],
)
def test_scales_keep_keys_and_values_that_fp8_alone_would_clip(tmp_path, case, factors, scales):
    folder = write_random(tmp_path, CASES[case][0], **CASES[case][1], dtype=torch.float32)
    in_range = logprobs(folder)
    stretch(folder, factors)
    assert distance(logprobs(folder), in_range) > 0.1
    add_scales(folder, scales)
    # Gemma's values also get smaller steps near zero, which changes a few roundings.
    assert distance(logprobs(folder), in_range) < (0.03 if "gemma" in case else 1e-4)


def test_scales_are_not_used_for_16_bit_kv_or_if_they_are_for_another_type(tmp_path):
    folder = write_random(tmp_path)
    before = {kv: logprobs(folder, kv) for kv in ("auto", "fp8")}
    add_scales(folder, {"k_scale": 1e-3, "v_scale": 1e-3})
    assert logprobs(folder, "auto").equal(before["auto"])
    assert not logprobs(folder).equal(before["fp8"])
    only_kv = {"quant_method": "modelopt", "kv_cache_quant_algo": "NVFP4"}
    edit_json(folder / "config.json", quantization_config=only_kv)
    assert logprobs(folder).equal(before["fp8"])


def test_scales_that_were_never_calibrated_are_left_out_with_a_warning(tmp_path, caplog):
    before = logprobs(folder := write_random(tmp_path))
    add_scales(folder, {"k_scale": 0.0, "v_scale": torch.nan})
    assert logprobs(folder).equal(before)
    assert caplog.text.count("so it is not used") == 1
