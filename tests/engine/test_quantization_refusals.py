"""Formats that are not implemented, and damaged or contradictory quantized checkpoints."""

import shutil

import pytest
import torch

from tests.engine.test_quantization import load
from tests.support.quantized import (
    FORMATS,
    edit_quantization,
    edit_tensors,
    write_original,
    write_quantized,
)
from warmturn.common.checkpoint import Checkpoint
from warmturn.common.errors import StartupError
from warmturn.engine.models.registry import read_spec

UP = "model.layers.1.mlp.experts.3.up_proj."
GPTQ = {"quant_method": "gptq", "bits": 4}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_original(tmp_path_factory.mktemp("original"), "moe")


def compressed(layout="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "gguf"}, "gguf"),
        ({"bits": 4}, "no quant_method"),
        ("awq", "quantization_config must be an object"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 in the format e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "two positive integers"),
        ({"quant_method": "fp8", "weight_block_size": [16, 0]}, "two positive integers"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ with the version gemv"),
        ({"quant_method": "awq", "bits": 8}, "8-bit AWQ"),
        (GPTQ | {"bits": 3}, "3-bit GPTQ"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 2}}}, "2-bit GPTQ"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "no regular expression"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ in the format marlin"),
        (GPTQ | {"group_size": 0}, "group_size must be positive"),
        (compressed(num_bits=3), "3-bit int"),
        (compressed(num_bits=6, type="float"), "6-bit float"),
        (compressed(strategy="group"), "needs a group_size"),
        (compressed("marlin-24"), "format marlin-24"),
        (compressed("dense"), "format dense"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"transform_config": {"config_groups": {"R1": {}}}}, "transforms"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
    ],
)
def test_what_is_not_read_is_refused_from_the_config_alone(original, tmp_path, quantization, named):
    config = Checkpoint.find(str(original)).config | {"quantization_config": quantization}
    with pytest.raises(StartupError, match=named):
        read_spec(Checkpoint("hub/model", tmp_path, True, config))


def test_mlx_is_refused_by_name(original, tmp_path):
    config = Checkpoint.find(str(original)).config | {"quantization": {"group_size": 64, "bits": 4}}
    with pytest.raises(StartupError, match="MLX"):
        read_spec(Checkpoint("hub/model", tmp_path, True, config))


@pytest.mark.parametrize(
    ("name", "config", "tensors", "named"),
    [
        ("fp8 by block", {"weight_block_size": [128, 128]}, {}, r"inv has the shape \[6, 3\]"),
        ("fp8 by block", {"weight_block_size": None}, {}, r"inv has the shape \[6, 3\]"),
        ("fp8 by block", {}, {"weight_scale_inv": None}, r"lacks .*up_proj\.weight_scale_inv"),
        ("awq", {"group_size": 64}, {}, r"scales has the shape \[3, 96\], but .* \[2, 96\]"),
        ("awq", {"zero_point": False}, {}, "has zero points, but config.json says"),
        ("awq", GPTQ, {}, "qweight has the shape"),
        ("awq", {}, {"qzeros": None}, r"lacks the tensor .*up_proj\.qzeros"),
        ("awq", {}, {"qweight": torch.Tensor.float}, "qweight is F32, but config.json implies I32"),
        ("awq", {}, {"bias": torch.ones(96)}, r"does not use, such as .*up_proj\.bias"),
        ("gptq", {"bits": 8}, {}, "qweight has the shape"),
        ("gptq", {}, {"g_idx": lambda g: g.flip(0)}, "is in an activation order, unlike config"),
        ("gptq", {"desc_act": True}, {"g_idx": None}, r"lacks the tensor .*up_proj\.g_idx"),
        ("gptq", {"desc_act": True}, {"g_idx": lambda g: g + 1}, "does not make groups of 32"),
        ("gptq_v2", {"sym": True}, {}, "has zero points, but config.json says"),
        ("W4A16, zeros", {}, {"weight_zero_point": None}, "lacks .*weight_zero_point"),
        ("W4A16, zeros", compressed(group_size=32), {}, "is not zero, but config.json says"),
        ("W8A8", compressed("int-quantized"), {}, "more than the 4 bits"),
        ("NVFP4", {}, {"weight_global_scale": torch.zeros(1)}, "is not a usable scale"),
        ("ModelOpt NVFP4", {}, {"pre_quant_scale": torch.ones(96)}, "use, such as .*pre_quant"),
    ],
)
def test_damage_and_contradictions_are_explained(original, tmp_path, name, config, tensors, named):
    twin = shutil.copytree(original, tmp_path / "twin")
    folder = write_quantized(twin, tmp_path / "quantized", FORMATS[name])
    edit_quantization(folder, **config)
    edit_tensors(folder, {UP + key: change for key, change in tensors.items()})
    with pytest.raises(StartupError, match=named):
        load(folder)
