"""Quantized checkpoints in each published format, and their dequantized twins.

compressed-tensors writes its own. The other libraries need CUDA or an older transformers, so their
layouts are written here.
"""

import json
import re
import shutil
import zlib
from dataclasses import dataclass, field

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json, write_random

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
PROJECTIONS = r"layers\..*(_proj\w*|_linear|\.w\d)\.weight$|experts\.\w+_proj$"
# Quantizers need whole groups. What is dequantized stays exact only in fp32.
SIZES = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16, "dtype": torch.float32}
MIXED = SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
MIXED |= {"mlp_only_layers": [0]}


def write_original(folder, kind):
    """A `dense` model, or an `moe` whose first layer is dense, that every format can hold."""
    family, sizes = ("qwen2", SIZES) if kind == "dense" else ("qwen3_moe", MIXED)
    return write_random(folder, family, **sizes)


def write_quantized(source, folder, writer, *, others=None):
    """Quantizes the layers' projections, and leaves in `source` the values that they stand for.

    `others` maps patterns of tensor names to their own writers, or to None for no quantization.
    """
    shutil.copytree(source, folder)
    twin, stored = load_file(source / "model.safetensors"), {}
    for name, weight in twin.items():
        usual = writer if re.search(PROJECTIONS, name) else None
        own = next((w for pattern, w in (others or {}).items() if re.search(pattern, name)), usual)
        if own is None:
            stored[name] = weight
        elif weight.dim() == 2:
            tensors, twin[name] = own.quantize(name, weight.float())
            stored |= tensors
        else:
            parts, values = zip(*(own.quantize(name, each.float()) for each in weight), strict=True)
            stored |= {key: torch.stack([part[key] for part in parts]) for key in parts[0]}
            twin[name] = torch.stack(values)
    for path, tensors in ((source, twin), (folder, stored)):
        save_file({k: v.contiguous() for k, v in tensors.items()}, path / "model.safetensors")
    writer.describe(folder)
    return folder


def edit_quantization(folder, **changes):
    given = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=given | changes)


def edit_tensors(folder, changes):
    """A change of None removes a tensor, and a function gets the old one."""
    tensors = load_file(folder / "model.safetensors")
    for name, new in changes.items():
        tensors[name] = new(tensors[name].clone()) if callable(new) else new
    kept = {name: each.contiguous() for name, each in tensors.items() if each is not None}
    save_file(kept, folder / "model.safetensors")


class Writer:
    def describe(self, folder):
        edit_json(folder / "config.json", quantization_config=self.config)


@dataclass
class Fp8(Writer):
    block: tuple  # None for a side is all of it
    config: dict
    suffix: str = "_scale_inv"
    activations: str | None = None

    def quantize(self, name, weight):
        height, width = (step or size for step, size in zip(self.block, weight.shape, strict=True))
        peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)
        scales = peaks[0] / 448
        each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
        each = each[: weight.shape[0], : weight.shape[1]]
        codes = (weight / each).to(FP8)
        stored = {name: codes, name + self.suffix: scales if any(self.block) else scales[0, 0]}
        if self.activations:
            stored[name.removesuffix("weight") + self.activations] = torch.tensor(0.37)
        return stored, codes.float() * each


def _words(codes, bits, places=None):
    """Packs each row into int32. `places` says which of a word's codes goes first, and so on."""
    places = places or range(32 // bits)
    codes = codes.numpy().astype(np.uint32).reshape(len(codes), -1, len(places))
    words = sum(codes[..., code] << np.uint32(bits * place) for place, code in enumerate(places))
    return torch.from_numpy(words.view(np.int32))


def _integers(weight, g_idx, bits, symmetric):
    """Returns codes, then scales and zeros for each group, and the values that these stand for."""
    top, groups = 2**bits - 1, [weight[:, g_idx == group] for group in g_idx.unique()]
    least = torch.stack([group.amin(1) for group in groups], dim=1).clamp(max=0)
    most = torch.stack([group.amax(1) for group in groups], dim=1).clamp(min=0)
    scales = ((2 * most.maximum(-least) if symmetric else most - least) / top).half()
    zeros = (-least / scales).round().clamp(0, top)
    if symmetric:
        zeros.fill_(2 ** (bits - 1))
    else:
        zeros[::37, 0] = 0  # which GPTQ's first format stores as -1
    codes = (weight / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, top)
    return codes, scales, zeros, (codes - zeros[:, g_idx]) * scales[:, g_idx]


def _activation_order(name, inputs, group):
    """Projections of the same input have the same order, since it is that of their Hessian."""
    seed = zlib.crc32(re.sub(r"\b([qkv]|gate|up)_proj|\bw[13]", "", name).encode())
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(seed)) // group


@dataclass
class Awq(Writer):
    group: int

    @property
    def config(self):
        named = {"quant_method": "awq", "version": "gemm", "modules_to_not_convert": None}
        return named | {"bits": 4, "group_size": self.group, "zero_point": True}

    def quantize(self, name, weight):
        g_idx = torch.arange(weight.shape[1]) // self.group
        codes, scales, zeros, values = _integers(weight, g_idx, 4, symmetric=False)
        qweight, qzeros = (_words(each.T, 4, (0, 2, 4, 6, 1, 3, 5, 7)) for each in (codes, zeros))
        stored = {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}
        return {name.removesuffix("weight") + key: each for key, each in stored.items()}, values


@dataclass
class Gptq(Writer):
    bits: int
    group: int
    sym: bool = True
    desc_act: bool = False
    layout: str = "gptq"

    @property
    def config(self):
        named = {"quant_method": "gptq", "checkpoint_format": self.layout, "sym": self.sym}
        return named | {"bits": self.bits, "group_size": self.group, "desc_act": self.desc_act}

    def quantize(self, name, weight):
        inputs = weight.shape[1]
        group = inputs if self.group == -1 else self.group
        g_idx = torch.arange(inputs) // group
        g_idx = _activation_order(name, inputs, group) if self.desc_act else g_idx
        codes, scales, zeros, values = _integers(weight, g_idx, self.bits, self.sym)
        qzeros = _words(zeros.T, self.bits)
        if self.layout == "gptq":
            qzeros -= _words(torch.ones(1, 32 // self.bits), self.bits)
        stored = {"qweight": _words(codes, self.bits).T, "qzeros": qzeros, "scales": scales.T}
        stored["g_idx"] = g_idx.int()
        return {name.removesuffix("weight") + key: each for key, each in stored.items()}, values


@dataclass
class CompressedTensors(Writer):
    """The library quantizes, packs and dequantizes each matrix, and writes the config."""

    preset: str
    layout: str
    changes: dict = field(default_factory=dict)
    # Versions before 0.21 wrote this, as the same tensors with a `weight_g_idx` beside them.
    actorder: bool = False

    @property
    def scheme(self):
        from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme

        scheme = preset_name_to_scheme(self.preset, ["Linear"])
        scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | self.changes)
        return scheme

    def describe(self, folder):
        from compressed_tensors import ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig

        config = QuantizationConfig(
            config_groups={"group_0": self.scheme},
            format=self.layout,
            ignore=["lm_head"],
            quantization_status="compressed",
        )
        ModelCompressor(quantization_config=config).update_config(folder)
        if self.actorder:
            group = self.scheme.model_dump(mode="json")
            group["weights"]["actorder"] = "group"
            edit_quantization(folder, config_groups={"group_0": group})

    def quantize(self, name, weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import fake_quantize
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        scheme = self.scheme
        args, order, extras = scheme.weights, torch.arange(weight.shape[1]), {}
        if self.actorder:
            g_idx = _activation_order(name, len(order), args.group_size)
            extras["weight_g_idx"], order = g_idx.int(), g_idx.argsort()
        weight = weight[:, order]
        block = args.block_structure or (1, args.group_size or weight.shape[1])
        block = weight.shape if args.strategy == "tensor" else block
        most, least = (
            sign * torch.nn.functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0]
            for sign in (1, -1)
        )
        if args.strategy == "tensor":
            most, least = most[0], least[0]
        state, overall = {"weight": weight}, None
        if args.strategy == "tensor_group":
            overall = state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(least, most, args, overall)
        scale = scale.bfloat16().float()
        state |= {"weight_scale": scale, "weight_zero_point": zero}
        values = fake_quantize(weight, scale, zero, args, global_scale=overall)
        stored = BaseCompressor.get_value_from_registry(self.layout).compress(state, scheme)
        if stored["weight_scale"].dtype == torch.float32:
            stored["weight_scale"] = scale.bfloat16()
        if self.actorder:
            from compressed_tensors.compressors import pack_to_int32, unpack_from_int32

            codes = unpack_from_int32(stored["weight_packed"], args.num_bits, weight.shape)
            stored["weight_packed"] = pack_to_int32(codes[:, order.argsort()], args.num_bits)
        if scheme.input_activations and scheme.input_activations.dynamic is not True:
            extras["input_scale" if overall is None else "input_global_scale"] = torch.ones(1)
        module = name.removesuffix("weight")
        return {module + k: v for k, v in (stored | extras).items()}, values[:, order.argsort()]


@dataclass
class ModelOpt(Writer):
    algorithm: str
    own_file: bool = False

    def describe(self, folder):
        named = {"quant_algo": self.algorithm, "kv_cache_quant_algo": None, "group_size": 16}
        if self.own_file:
            named["exclude_modules"] = ["lm_head"]
            edit_json(folder / "hf_quant_config.json", quantization=named)
        else:
            named |= {"quant_method": "modelopt", "ignore": ["lm_head"]}
            edit_json(folder / "config.json", quantization_config=named)

    def quantize(self, name, weight):
        if self.algorithm == "FP8":
            return Fp8((None, None), {}, "_scale", "input_scale").quantize(name, weight)
        overall, groups = weight.abs().max() / (6 * 448), weight.unflatten(1, (-1, 16))
        scales = (groups.abs().amax(2) / (6 * overall)).to(FP8)
        each = (scales.float() * overall)[..., None]
        sizes = torch.bucketize((groups / each).abs(), (E2M1[:7] + E2M1[1:8]) / 2)
        codes = sizes + 8 * (groups < 0)
        packed = (codes[..., 0::2] | codes[..., 1::2] << 4).flatten(1).to(torch.uint8)
        stored = {name: packed, f"{name}_scale": scales, f"{name}_scale_2": overall}
        stored[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.37)
        return stored, (E2M1[codes] * each).flatten(1)


def fp8_by_block(*block):
    named = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    return Fp8(block, named | {"weight_block_size": block})


_STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
_BY_32 = {"group_size": 32}
FORMATS = {
    "fp8 by block": fp8_by_block(16, 32),
    "fp8 by tensor, Mistral": Fp8(
        (None, None), _STATIC | {"weight_block_size": None}, activations="activation_scale"
    ),
    "fp8 by tensor, AutoFP8": Fp8((None, None), _STATIC, "_scale", "input_scale"),
    "fbgemm_fp8": Fp8((1, None), {"quant_method": "fbgemm_fp8"}, "_scale"),
    "awq": Awq(32),
    "gptq": Gptq(4, 32),
    "gptq, zeros, activation order": Gptq(4, 32, sym=False, desc_act=True),
    "gptq, 8 bits, whole rows": Gptq(8, -1, sym=False, desc_act=True),
    "gptq_v2": Gptq(4, 64, sym=False, layout="gptq_v2"),
    "W4A16": CompressedTensors("W4A16", "pack-quantized", _BY_32),
    "W4A16, zeros": CompressedTensors("W4A16_ASYM", "pack-quantized", _BY_32),
    "W4A16, activation order": CompressedTensors("W4A16", "pack-quantized", _BY_32, actorder=True),
    "W4A8": CompressedTensors("W4A8", "int-quantized", _BY_32),
    "W8A16": CompressedTensors("W8A16", "pack-quantized", {"group_size": 32, "strategy": "group"}),
    "W8A8": CompressedTensors("W8A8", "int-quantized"),
    "W8A8, zeros": CompressedTensors("W8A8", "int-quantized", {"symmetric": False}),
    "FP8": CompressedTensors("FP8", "float-quantized"),
    "FP8_DYNAMIC": CompressedTensors("FP8_DYNAMIC", "float-quantized"),
    "FP8_BLOCK": CompressedTensors("FP8_BLOCK", "float-quantized", {"block_structure": [64, 64]}),
    "MXFP8": CompressedTensors("MXFP8A16", "mxfp8-quantized"),
    "MXFP4": CompressedTensors("MXFP4A16", "mxfp4-pack-quantized"),
    "NVFP4": CompressedTensors("NVFP4", "nvfp4-pack-quantized"),
    "ModelOpt NVFP4": ModelOpt("NVFP4"),
    "ModelOpt NVFP4, hf_quant_config.json": ModelOpt("NVFP4", own_file=True),
    "ModelOpt FP8": ModelOpt("FP8"),
}
