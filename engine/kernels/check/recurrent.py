"""Checks of the kernels of recurrent layers, and of the state that they leave. Raises Mismatch."""

from dataclasses import replace
from functools import partial

import torch

from ....wire.pages import PAGE_TOKENS
from ...spec import RecurrentSpec
from ..interface import NO_BLOCK, PADDING, Batch, Kernels, StateTables
from .trial import Trial, copy_for

_LAYER = 1
_CPU_HEADS = 4
# By step, the positions of two sequences. They start and end inside pages and at their edges.
_STEPS = [
    [range(37), range(15)],
    [range(37, 38), range(15, 16)],
    [range(38, 67), range(16, 17)],
    [range(67, 68), range(17, 19)],
]
# The blocks of each sequence, by page. The other pages are only passed through.
_BLOCKS = [{2: 0, 4: 1}, {0: 2, 1: 3}]


def check(trial: Trial, spec: RecurrentSpec) -> None:
    """Later steps go on from each backend's own blocks, which stale values fill at first."""
    config = trial.config
    if config.device.type == "cpu":
        group = min(spec.num_heads // spec.num_key_heads, _CPU_HEADS // 2)
        spec = replace(spec, num_key_heads=2, num_heads=2 * group)
    page_bytes = trial.kernels.page_bytes(config.spec, config.kv_dtype)
    count = 4 * spec.layout.pages(_LAYER + 1, page_bytes)
    pages = trial.random_fp32(count).argsort().int().view(4, -1)
    rows = sum(len(span) for step in _STEPS for span in step) + 1
    x, weights = (
        trial.random(rows, spec.qkv_size),
        trial.random_fp32(spec.conv_size + 1, spec.qkv_size),
    )
    gates = 3 * trial.random_fp32(rows, spec.gates_per_head * spec.num_heads)
    heads = trial.random_fp32(3, spec.num_heads)
    heads[0] = -(2 * heads[0] - 3).exp()

    def compute(kernel: str, kernels: Kernels) -> torch.Tensor:
        stale = torch.full((count, page_bytes // 4), torch.nan, device=config.device)
        results, start = [], 0
        for step in _STEPS:
            batch = _batch(kernels, step, stale.view(config.kv_dtype), pages)
            own, live = slice(start, start + len(batch.positions)), sum(map(len, step))
            inputs = copy_for(kernels, x[own])
            if kernel == "scan":
                out = inputs.new_empty(len(inputs), spec.values_size)
                call = partial(kernels.scan, out, inputs, gates[own], batch, _LAYER, spec, heads)
            else:
                out = torch.empty_like(inputs)
                call = partial(kernels.causal_conv, out, inputs, batch, _LAYER, spec, weights)
            kernels.record(call)()
            results.append(out[:live])
            start += live
        return torch.cat(results)

    for kernel in ("causal_conv", "scan"):
        trial.compare(kernel, partial(compute, kernel))


def _batch(kernels: Kernels, spans: list[range], cache: torch.Tensor, pages: torch.Tensor) -> Batch:
    rows = [
        (
            position,
            table,
            *(blocks.get(p // PAGE_TOKENS, NO_BLOCK) for p in (position, position - 1)),
        )
        for table, (span, blocks) in enumerate(zip(spans, _BLOCKS, strict=True))
        for position in span
    ]
    rows += [(PADDING, 0, 0, 0)] * kernels.capturable
    columns = torch.tensor(rows, dtype=torch.int32).T.contiguous()
    positions, tables, *blocks = kernels.to_device(columns)
    batch = Batch(positions, positions, tables, pages, cache, cache)
    return replace(batch, states=StateTables(pages, *blocks))
