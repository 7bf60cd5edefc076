"""The cpu backend's products in every format and arithmetic that this machine runs."""

import pytest
import torch

from tests.support.kernels import (
    EMULATED,
    INSTRUCTION_SETS,
    assert_rows_are_independent,
    compare,
    cpu_kernels,
    run,
)
from warmturn.engine.kernels import _native
from warmturn.engine.kernels.arithmetic import Arithmetic
from warmturn.engine.kernels.interface import ExpertWeights
from warmturn.engine.quantization.rounding import rounded
from warmturn.engine.quantization.weight import FP4_VALUES, NO_INPUT, QuantizedWeight

FP8, CPU = torch.float8_e4m3fn, torch.device("cpu")
FEATURES = [EMULATED.replace("-", "_")] if EMULATED else _native.features()
VARIANTS = {name: (name, Arithmetic()) for name in INSTRUCTION_SETS}
VARIANTS |= {f"{name}-int16": (name, Arithmetic(integers=torch.int16)) for name in INSTRUCTION_SETS}
if "avx512_vnni" in FEATURES:
    VARIANTS["avx512-fast"] = "avx512", Arithmetic("avx512_bf16" in FEATURES, torch.int8)
if "avx_vnni" in FEATURES:
    VARIANTS["avx2-fast"] = "avx2", Arithmetic(integers=torch.int8)

# The code, the group, the scales' type, and what else the format has.
FORMATS = {
    "int8": ("int8", 64, torch.bfloat16),
    "int8 by channel": ("int8", 1536, torch.float32, "zeros"),
    "int4": ("int4", 32, torch.bfloat16),
    "awq": ("int4", 128, torch.float16, "zeros"),
    "activation order": ("int4", 48, torch.float16, "zeros", "order"),
    "fp8": ("fp8", 128, torch.float32),
    "fp8 in small blocks": ("fp8", 16, torch.bfloat16, "row_scales"),
    "mxfp4": ("fp4", 32, torch.bfloat16),
    "nvfp4": ("fp4", 16, FP8, "row_scales"),
}


@pytest.fixture(params=VARIANTS)
def cpu(request):
    return cpu_kernels(*VARIANTS[request.param])


def random_weight(name, outputs, inputs):
    """Its products with rows of unit variance are about as large."""
    if name == "bf16":
        return (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()
    code, group, scale_type, *extras = FORMATS[name]
    order, count = None, 16 if code.endswith("4") else 256
    if "order" in extras:
        order = (torch.randperm(inputs + 9) - 9).clamp(min=NO_INPUT).int()
    codes = torch.randint(count, (outputs, inputs if order is None else len(order))).byte()
    if code == "fp8":
        codes[codes % 128 == 127] = 0  # NaN
    groups = outputs, -(-codes.shape[1] // group)
    zeros = torch.randint(count, groups).byte() if "zeros" in extras else None
    scales, size = 0.5 + torch.rand(groups), 2 / count / inputs**0.5
    row_scales = size * (0.5 + torch.rand(outputs)) if "row_scales" in extras else None
    scales = (scales * size if row_scales is None else scales).to(scale_type)
    return QuantizedWeight(code, codes, group, scales, zeros, row_scales, order)


@pytest.mark.parametrize("name", ["bf16", *FORMATS])
@pytest.mark.parametrize(
    ("gated", "rows", "outputs", "inputs"),
    [(False, 1, 1, 1), (True, 7, 33, 17), (False, 13, 50, 130), (True, 270, 20, 1500)],
)
def test_linear(cpu, name, gated, rows, outputs, inputs):
    weight = random_weight(name, outputs * (1 + gated), inputs)
    x, bias = torch.randn(rows, inputs), torch.randn(len(weight))
    x[1::7] = 0

    def compute(kernels):
        out = torch.ones(rows + 1, outputs)
        matrix = kernels.pack([weight], 1, gated=gated, bias=bias)
        run(kernels, "linear", out[:rows], x, matrix, scale=0.3, accumulate=True)
        return out

    compare(cpu, compute)


@pytest.mark.parametrize("name", ["bf16", *FORMATS])
def test_rounding_the_rows_moves_a_product_by_under_a_hundredth(cpu, name):
    weight, x, out = random_weight(name, 64, 512), torch.randn(20, 512), torch.empty(20, 64)
    run(cpu, "linear", out, x, cpu.pack([weight], 1))
    exact = x @ (weight.float() if name == "bf16" else weight.dequantize()).T
    bounds = {torch.float32: 2e-6, torch.int16: 1e-4, torch.int8: 1e-2}
    assert (out - exact).norm() / exact.norm() < bounds[cpu.arithmetic.integers]


@pytest.mark.parametrize("name", ["bf16", *FORMATS])
def test_embeddings_are_read_from_the_packed_matrix(cpu, name):
    weight, out = random_weight(name, 70, 150), torch.empty(70, 150)
    run(cpu, "embed", out, torch.arange(70, dtype=torch.int32), cpu.pack([weight], 1), 1)
    torch.testing.assert_close(out, weight.float() if name == "bf16" else weight.dequantize())


@pytest.mark.parametrize("name", ["bf16", *FORMATS])
def test_each_expert_has_its_own_scales_and_order(cpu, name):
    """`down` is an fp32 identity, so that no rounding of its rows hides or adds an error."""
    gate_up, x = [random_weight(name, 80, 100) for _ in range(3)], torch.randn(30, 100)
    down, (weights, ids) = torch.eye(100, 40).expand(3, -1, -1), torch.rand(30, 3).topk(2)

    def compute(kernels):
        matrices = kernels.pack(gate_up, 3, gated=True), kernels.pack(down, 3)
        out, experts = x.clone(), ExpertWeights(*matrices, torch.arange(3).int())
        run(kernels, "experts", out, x, ids.int(), weights, experts, 0.5)
        return out

    compare(cpu, compute)


@pytest.mark.parametrize("name", ["bf16", "int8", "awq", "fp8", "nvfp4"])
def test_a_row_does_not_depend_on_its_batch_or_the_threads(cpu, name):
    assert_rows_are_independent(cpu, cpu.pack([random_weight(name, 200, 300)], 1, gated=True))


@pytest.mark.parametrize("code", ["fp8", "fp4"])
def test_every_float_code_is_multiplied_exactly(cpu, code):
    codes = torch.arange(256 if code == "fp8" else 16).byte()[:, None]
    values = codes.view(FP8).float().T if code == "fp8" else torch.tensor([FP4_VALUES])
    matrix = cpu.pack([QuantizedWeight(code, codes, 16, torch.ones(len(codes), 1))], 1)
    run(cpu, "linear", out := torch.empty_like(values), torch.ones(1, 1), matrix)
    torch.testing.assert_close(out, values, atol=0, rtol=3e-7, equal_nan=True)


@pytest.mark.parametrize("zero", [0, 255])
def test_integer_sums_do_not_overflow(cpu, zero):
    codes, zeros = torch.full((1, 8192), 255 - zero).byte(), torch.tensor([[zero]]).byte()
    matrix = cpu.pack([QuantizedWeight("int8", codes, 8192, torch.ones(1, 1), zeros)], 1)
    run(cpu, "linear", out := torch.empty(1, 1), torch.full((1, 8192), -3.0), matrix)
    assert out.item() == pytest.approx(-3 * (255 - 2 * zero) * 8192)


@pytest.mark.parametrize("rounding", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_rounding_does_not_hide_what_is_not_finite(cpu, rounding, damage):
    weights, x, out = torch.randn(2, 100), torch.randn(2, 100), torch.empty(2, 2)
    weights[0, 70] = x[0, 3] = damage
    run(cpu, "linear", out, x, cpu.pack([rounded(weights, rounding, CPU)], 1))
    assert out.isfinite().tolist() == [[False, False], [False, True]]
