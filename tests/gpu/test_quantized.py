"""The kernels of quantized weights, in each form, against the reference on their fp32 values."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.configs import DEVICE, FP8, INTERPRETED, kernel_config, moe_spec, sized
from tests.gpu.forms import FORMS, PUBLISHED_FORMS, DequantizingKernels
from warmturn.engine.kernels.check import products
from warmturn.engine.kernels.check.trial import Trial
from warmturn.engine.kernels.interface import PADDING, ExpertWeights
from warmturn.engine.quantization.weight import QuantizedWeight
from warmturn.engine.spec import ExpertNames

CODES = ["int8", "int4", "fp8", "fp4"]
each_form = pytest.mark.parametrize("form", FORMS)
each_type = pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str
)


@pytest.fixture
def trial_of(triton_kernels, monkeypatch):
    if INTERPRETED:
        from tests.gpu import interpreted_bf16

        interpreted_bf16.install(monkeypatch)

    def make(quantize=None, dtype=torch.bfloat16):
        config = kernel_config(dtype=dtype)
        trial = Trial(triton_kernels(config), config, quantize)
        trial.reference = DequantizingKernels(1, DEVICE)
        return trial

    return make


def as_multiplied(kernels, weight):
    """Returns the weights that `linear` uses, from its product with the identity."""
    outputs, inputs = weight.shape
    out = torch.empty(inputs, outputs, device=DEVICE)
    kernels.linear(out, torch.eye(inputs, device=DEVICE), kernels.pack([weight], 1))
    return out.T.cpu()


def all_codes(code, rows):
    """Returns rows of 256 columns, with each code that is a number at each place of a word."""
    codes = (torch.arange(rows)[:, None] + torch.arange(256)) % (256 if "8" in code else 16)
    return codes.masked_fill((codes % 128 == 127) & (code == "fp8"), 0).to(torch.uint8)


@each_type
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("code", CODES)
def test_every_code_is_exact_with_scales_far_beyond_fp16(trial_of, code, stored, dtype):
    exponents = torch.linspace(-80, 20, 32).round()[:, None] - torch.arange(8)
    codes = all_codes(code, 32)
    zeros = codes[:, ::33].flip(0) if "int" in code else None
    weight = QuantizedWeight(code, codes, 32, exponents.exp2().to(stored), zeros)
    assert as_multiplied(trial_of(dtype=dtype).kernels, weight).equal(weight.dequantize())


@each_type
def test_every_e4m3_scale_is_exact_with_every_fp4_code(trial_of, dtype):
    scales = all_codes("fp8", 1).view(16, 16).view(FP8)
    weight = QuantizedWeight("fp4", all_codes("fp4", 16), 16, scales)
    assert as_multiplied(trial_of(dtype=dtype).kernels, weight).equal(weight.dequantize())


@pytest.mark.parametrize("stored", [torch.float16, FP8], ids=str)
@pytest.mark.parametrize("code", CODES)
def test_the_extreme_scales_of_a_type_neither_overflow_nor_vanish_in_fp16(trial_of, code, stored):
    limits = torch.finfo(stored)
    scales = torch.tensor([[limits.max], [limits.min], [limits.tiny], [0]]).to(stored)
    weight = QuantizedWeight(code, all_codes(code, 4), 256, scales)
    actual = as_multiplied(trial_of(dtype=torch.float16).kernels, weight)
    torch.testing.assert_close(actual, weight.dequantize(), rtol=2**-11, atol=0)


@each_type
@pytest.mark.parametrize("stored", [torch.bfloat16, FP8], ids=str)
def test_a_code_or_scale_that_is_not_a_number_shows_in_its_output(trial_of, stored, dtype):
    codes, scales = all_codes("fp8", 4)[:, :32], torch.ones(4, 2)
    codes[0, 5], codes[1, 31], scales[2, 1] = 0x7F, 0xFF, torch.nan
    weight = QuantizedWeight("fp8", codes, 16, scales.to(stored))
    actual = as_multiplied(trial_of(dtype=dtype).kernels, weight)
    assert actual[:3].isnan().all()
    assert actual[3].equal(weight.dequantize()[3])


@each_type
@each_form
def test_linear_and_embed(trial_of, form, dtype):
    trial = trial_of(FORMS[form], dtype)
    products.embed(trial, 21, 1101)
    products.linear(trial, (1, 17, 65), 33, 151, gated=True, biased=True)
    outputs, inputs = sized((16, 1024), (4096, 4096))  # split along the columns
    products.linear(trial, (3, sized(17, 700)), outputs, inputs, fp32=True, accumulate=True)


@pytest.mark.parametrize(
    "options",
    [
        {"biased": True, "accumulate": True, "fp32": True},
        {"gated": True, "biased": True, "activation": "gelu_tanh"},
        {"activation": "relu2"},
    ],
    ids=lambda options: " ".join(options),
)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [((1,), 1, 1), ((2, 20), 70, 1700), ((16, 260), 200, 40)]
)
def test_epilogues_of_whole_and_split_tiles(trial_of, rows, outputs, inputs, options):
    products.linear(trial_of(FORMS["awq"], torch.float16), rows, outputs, inputs, **options)


@each_form
def test_linear_by_head(trial_of, form):
    trial = trial_of(FORMS[form])
    products.linear_by_head(trial, 2, 3, 37, 150)
    products.linear_by_head(trial, 20, 2, *sized((16, 32), (512, 128)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@each_form
def test_experts(trial_of, form, dtype):
    hidden_size, intermediate_size = sized((150, 50), (2100, 700))
    moe = moe_spec(5, 2, intermediate_size)
    products.experts(trial_of(FORMS[form], dtype), (5,), moe, hidden_size, (4, 0, 2))


@pytest.mark.parametrize("activation", ["clamped_swiglu", "relu2"])
@pytest.mark.parametrize("form", ["mxfp4", "padded order"])
def test_experts_with_biases_in_tall_tiles(trial_of, form, activation):
    moe = replace(moe_spec(3, 2, 40), names=ExpertNames(interleaved=True), activation=activation)
    products.experts(trial_of(FORMS[form], torch.float32), (30, 100), moe, 70, (2, 0))


def test_padding_rows_add_nothing_where_experts_have_an_order(trial_of):
    trial = trial_of(FORMS["padded order"])
    kernels, x, weights = trial.kernels, trial.random(2, 50), trial.random_fp32(2, 2)
    gate_up = trial.pack(kernels, trial.weights(2, 40, 50), gated=True)
    down = trial.pack(kernels, trial.weights(2, 50, 20))
    shard = ExpertWeights(gate_up, down, kernels.to_device(torch.arange(2, dtype=torch.int32)))
    topk_ids = kernels.to_device(torch.tensor([[1, 0], [PADDING, PADDING]], dtype=torch.int32))
    x[1], weights[1] = torch.nan, torch.nan
    padded, alone = torch.zeros(2, 2, 50, device=DEVICE)
    kernels.experts(padded, x, topk_ids, weights, shard, 1)
    kernels.experts(alone[:1], x[:1], topk_ids[:1], weights[:1], shard, 1)
    assert padded.equal(alone)
    assert padded[0].all()


@each_type
@pytest.mark.parametrize("form", PUBLISHED_FORMS)
def test_packed_weights_are_about_as_small_as_their_bits(trial_of, form, dtype):
    weight = FORMS[form](torch.ones(768, 2048, device=DEVICE))
    least = weight.codes.numel() * weight.format.bits / 8 + weight.scales.nbytes
    assert least <= trial_of(dtype=dtype).kernels.pack([weight], 1).nbytes < 1.04 * least
