"""Prints how near the whole engine comes to the card's own limits. No speed is asserted."""

import time
from dataclasses import replace
from itertools import pairwise
from statistics import median

import pytest
import torch

from tests.gpu.configs import DEVICE, INTERPRETED, shape, sized
from tests.gpu.families import tiny_spec
from tests.gpu.rigs import Driver, random_tokens
from warmturn.engine.cuda.runner import CudaRunner
from warmturn.engine.layers.decoder import Decoder
from warmturn.engine.quantization.widths import bits_per_weight
from warmturn.engine.spec import RopeSpec
from warmturn.wire.pages import pages_for

ROPE = RopeSpec(tuple(500_000 ** (-index / 64) for index in range(64)), 1.0, 8192)
LLAMA = shape(32, 8, 128, sizes=(128256, 4096, 14336), scale=128**-0.5)
EIGHT_B = replace(LLAMA, layers=LLAMA.layers[:1] * 32, rope=ROPE)
SPEC = sized(tiny_spec("llama"), EIGHT_B)
PROMPT, CONTEXT, STEPS, REPEATS = sized((32, 8, 4, 2), (4096, 512, 128, 7))
PROBE_BYTES, PROBE_SIDE = sized((1 << 20, 64), (2 << 30, 8192))


class RandomWeights:
    """Weights made on the device, since a CPU would take minutes over 8 billion."""

    def __init__(self, dtype):
        self.dtype = dtype

    def __contains__(self, name):
        return False

    def matrix(self, name, shape, rows=slice(None), columns=slice(None), index=0):
        values = torch.randn(shape[-2:], dtype=self.dtype, device=DEVICE) * shape[-1] ** -0.5
        return values[rows, columns]

    def vector(self, name, size):
        return torch.ones(size)

    def check_all_read(self):
        pass


def best_seconds(call, calls=10):
    def seconds():
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if not INTERPRETED:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    return min(seconds() for _ in range(REPEATS))


def card_limits(dtype):
    """Returns bytes a second, in the better of a copy and a sum, and FLOP/s in a large matmul."""
    source, target = torch.randn(2, PROBE_BYTES // 4, device=DEVICE)
    copying = 2 * PROBE_BYTES / best_seconds(lambda: target.copy_(source))
    reading = PROBE_BYTES / best_seconds(source.sum)
    x, weights, out = torch.randn(3, PROBE_SIDE, PROBE_SIDE, dtype=dtype, device=DEVICE)
    multiplying = 2 * PROBE_SIDE**3 / best_seconds(lambda: torch.mm(x, weights.T, out=out))
    return max(copying, reading), multiplying


def step_seconds(driver, prompt, max_tokens):
    """Returns the time to each token from the one before, with scheduling and sampling."""
    request, times = driver.add(prompt, max_tokens=max_tokens), [time.perf_counter()]
    while driver.step():
        times += [time.perf_counter()] * (len(request.generated) + 1 - len(times))
    assert (len(request.generated), driver.errors) == (max_tokens, {})
    return [end - start for start, end in pairwise(times)]


@pytest.mark.parametrize("rounding", [None, "int8", "int4", "fp8"])
@pytest.mark.parametrize("gpu", ["16 bits"], indirect=True)
def test_decode_bandwidth_and_prefill_rate(gpu, rounding):
    bandwidth, rate = card_limits(gpu.dtype)
    device = gpu.open()
    kernels = gpu.kernels(device, SPEC)
    model = Decoder(SPEC, kernels, RandomWeights(gpu.dtype), rounding=rounding)
    sizes = {"max_tokens": PROMPT, "max_sequences": 8, "max_length": 2 * PROMPT}
    runner = CudaRunner(model, kernels, device, kv_dtype=gpu.dtype, **sizes)
    runner.allocate(pages_for(2 * PROMPT))

    # A new driver has an empty prefix cache. The median leaves out compiling and capturing.
    runs = (step_seconds(Driver(runner), random_tokens(PROMPT, 0), 1) for _ in range(REPEATS))
    prefill = median(seconds for (seconds,) in runs)
    decode = median(step_seconds(Driver(runner), random_tokens(CONTEXT, 1), STEPS)[1:])

    table, size = SPEC.vocab_size * SPEC.hidden_size, gpu.dtype.itemsize
    layers = SPEC.dense_parameters - 2 * table
    table_bytes = table * (bits_per_weight("int8") / 8 if rounding else size)
    least = layers * (bits_per_weight(rounding) / 8 if rounding else size) + 2 * table_bytes
    assert least <= model.weight_bytes <= least * (1.05 if rounding else 1)
    # A step reads one row of the embeddings, and makes one row of logits. Attention is causal.
    kv = SPEC.kv_values_per_token * (CONTEXT + STEPS / 2)
    read = (model.weight_bytes - table_bytes + kv * size) / decode
    attention = (
        2 * len(SPEC.layers) * SPEC.attention.num_heads * SPEC.attention.head_dim * PROMPT**2
    )
    computed = (2 * layers * PROMPT + 2 * table + attention) / prefill
    where = "a simulated device, so these mean nothing" if INTERPRETED else kernels.description
    print(
        f"\n{SPEC.dense_parameters / 1e9:.2f}B random parameters in {rounding or gpu.dtype} "
        f"on {where}\n"
        f"  decode, batch 1, context {CONTEXT}: {1 / decode:.1f} tokens/s, {read / 1e9:.0f} GB/s, "
        f"{read / bandwidth:.0%} of the measured {bandwidth / 1e9:.0f} GB/s\n"
        f"  prefill of {PROMPT}: {PROMPT / prefill:.0f} tokens/s, {computed / 1e12:.0f} TFLOP/s, "
        f"{computed / rate:.0%} of the measured {rate / 1e12:.0f} TFLOP/s"
    )
