"""Checks of the kernels that do not touch the KV cache. Each raises Mismatch."""

import torch

from ...spec import Activation, AttentionSpec, MoESpec, QueryScaling, is_gated
from ..interface import ExpertWeights, Factor, Kernels
from .trial import Trial, copy_for


def embed(trial: Trial, vocab_size: int, hidden_size: int) -> None:
    table, start = trial.weights(1, vocab_size, hidden_size), trial.random_fp32(3, hidden_size)
    ids = torch.tensor([vocab_size - 1, 0, vocab_size // 2]).to(table.device, torch.int32)

    def compute(kernels: Kernels) -> torch.Tensor:
        out, matrix = start.clone(), trial.pack(kernels, table)
        kernels.record(lambda: kernels.embed(out, ids, matrix, 1.5))()
        return out

    trial.compare("embed", compute, fp32=True)


def norm(trial: Trial, hidden_size: int, *, fp32_input: bool, fp32_output: bool) -> None:
    """The norm runs in place if its input and output have the same type."""
    x, weight = (
        (trial.random_fp32 if fp32_input else trial.random)(3, hidden_size),
        trial.random_fp32(hidden_size),
    )

    def compute(kernels: Kernels) -> torch.Tensor:
        source = copy_for(kernels, x)
        out = source.to(torch.float32 if fp32_output else kernels.dtype)
        kernels.record(lambda: kernels.rms_norm(out, source, weight, 0.25))()
        return out

    trial.compare(f"rms_norm of size {hidden_size}", compute, fp32=fp32_output)


def post_norm(trial: Trial, hidden_size: int) -> None:
    x, start = trial.random(3, hidden_size), trial.random_fp32(3, hidden_size)
    weight = trial.random_fp32(hidden_size)

    def compute(kernels: Kernels) -> torch.Tensor:
        out, source = start.clone(), copy_for(kernels, x)
        kernels.record(lambda: kernels.rms_norm(out, source, weight, 0.25, accumulate=True))()
        return out

    trial.compare("rms_norm that accumulates", compute, fp32=True)


def multiply(trial: Trial, width: int, kind: Factor, shape: tuple[int, ...]) -> None:
    """`shape` is that of the factors, for three rows."""
    x = trial.random(3, width)
    given = 3 * (trial.random if len(shape) == 2 else trial.random_fp32)(*shape)

    def compute(kernels: Kernels) -> torch.Tensor:
        out, factors = copy_for(kernels, x), copy_for(kernels, given)
        kernels.record(lambda: kernels.multiply(out, factors, kind))()
        return out

    trial.compare(f"multiply by {kind} factors", compute)


def soft_cap(trial: Trial, width: int, cap: float) -> None:
    x = cap * trial.random_fp32(3, width) ** 3

    def compute(kernels: Kernels) -> torch.Tensor:
        out = x.clone()
        kernels.record(lambda: kernels.soft_cap(out, cap))()
        return out

    trial.compare("soft_cap", compute, fp32=True)


def wide_qk_norm(trial: Trial, attention: AttentionSpec) -> None:
    queries, keys = (n * attention.head_dim for n in (attention.num_heads, attention.num_kv_heads))
    x, weight = trial.random(3, attention.qkv_size), trial.random_fp32(queries + keys)
    x[:, :queries] *= 2
    given = trial.random_fp32(3, 2).abs()

    def squares(kernels: Kernels) -> torch.Tensor:
        out, qkv = given.clone(), copy_for(kernels, x)
        kernels.record(lambda: kernels.qk_mean_squares(out, qkv, queries, keys, 0.5))()
        return out

    def normed(kernels: Kernels) -> torch.Tensor:
        qkv = copy_for(kernels, x)
        kernels.record(lambda: kernels.qk_norm(qkv, given, queries, weight, 0.25))()
        return qkv

    trial.compare("qk_mean_squares", squares, fp32=True)
    trial.compare("qk_norm", normed)


def scale_queries(trial: Trial, attention: AttentionSpec, scaling: QueryScaling) -> None:
    x, queries = trial.random(3, attention.qkv_size), attention.num_heads * attention.head_dim
    positions = (torch.tensor([1, 2, 9]) * scaling.period - 1).to(x.device, torch.int32)

    def compute(kernels: Kernels) -> torch.Tensor:
        qkv = copy_for(kernels, x)
        kernels.record(lambda: kernels.scale_queries(qkv, positions, queries, scaling))()
        return qkv

    trial.compare("scale_queries", compute)


def linear(
    trial: Trial,
    rows: tuple[int, ...],
    outputs: int,
    inputs: int,
    *,
    gated: bool = False,
    activation: Activation = "silu",
    biased: bool = False,
    fp32: bool = False,
    accumulate: bool = False,
) -> None:
    """Checks a batch of each size in `rows`. An `fp32` result is also scaled, as logits are."""
    weights = trial.weights(1, outputs * (1 + gated), inputs)
    bias = trial.random_fp32(weights.shape[1]) if biased else None
    xs = [trial.random(count, inputs) for count in rows]
    # Each result is followed by a row that must stay as it is.
    starts = [(trial.random_fp32 if fp32 else trial.random)(count + 1, outputs) for count in rows]

    def compute(kernels: Kernels) -> torch.Tensor:
        matrix = trial.pack(kernels, weights, gated=gated, bias=bias, activation=activation)
        scale = 0.75 if fp32 else 1.0
        outs = [copy_for(kernels, start) for start in starts]

        def calls() -> None:
            for out, x in zip(outs, xs, strict=True):
                kernels.linear(
                    out[:-1], copy_for(kernels, x), matrix, scale=scale, accumulate=accumulate
                )

        kernels.record(calls)()
        return torch.cat(outs)

    trial.compare(f"linear from {inputs} to {outputs}", compute)


def linear_by_head(trial: Trial, rows: int, heads: int, outputs: int, inputs: int) -> None:
    weights, x = trial.weights(heads, outputs, inputs), trial.random(rows, heads * inputs)
    start = trial.random(rows, heads * outputs)

    def compute(kernels: Kernels) -> torch.Tensor:
        out, source = copy_for(kernels, start), copy_for(kernels, x)
        matrix = trial.pack(kernels, weights)
        kernels.record(lambda: kernels.linear_by_head(out, source, matrix))()
        return out

    trial.compare(f"linear_by_head from {inputs} to {outputs}", compute)


def route(trial: Trial, rows: int, moe: MoESpec) -> None:
    logits = trial.random_fp32(rows, moe.num_experts)
    bias = 0.3 * trial.random_fp32(moe.num_experts) if moe.routing.sigmoid else None
    scales = trial.random_fp32(moe.num_experts) if moe.names.scales else None

    def compute(kernels: Kernels) -> torch.Tensor:
        weights = logits.new_zeros(rows, moe.top_k)
        topk_ids = torch.zeros_like(weights, dtype=torch.int32)
        kernels.record(
            lambda: kernels.route(topk_ids, weights, logits, moe.routing, bias, scales)
        )()
        # By expert, since the order of the choices is free.
        matches = topk_ids[:, :, None] == torch.arange(moe.num_experts, device=topk_ids.device)
        return (matches * weights[:, :, None]).sum(1)

    trial.compare("route", compute, fp32=True)


def experts(
    trial: Trial, rows: tuple[int, ...], moe: MoESpec, hidden_size: int, loaded: tuple[int, ...]
) -> None:
    count, device = len(loaded), trial.config.device
    gated = is_gated(moe.activation)
    gate_up = trial.weights(count, (1 + gated) * moe.intermediate_size, hidden_size)
    down = trial.weights(count, hidden_size, moe.intermediate_size)
    expert_map = torch.full((moe.num_experts,), -1, dtype=torch.int32, device=device)
    expert_map[list(loaded)] = torch.arange(count, dtype=torch.int32, device=device)
    # Biases are large enough for some values to be clamped.
    biases = [
        4 * trial.random_fp32(*m.shape[:2]) if moe.names.interleaved else None
        for m in (gate_up, down)
    ]
    batches = []
    for size in rows:
        # However few experts are loaded, most rows should choose one of them.
        topk_ids = (trial.random_fp32(size, moe.num_experts) + 2 * (expert_map >= 0)).topk(
            moe.top_k
        )[1]
        weights = 1 + trial.random_fp32(size, moe.top_k) / 2
        batches.append((trial.random(size, hidden_size), topk_ids.int(), weights))
    starts = [trial.random_fp32(size + 1, hidden_size) for size in rows]

    def compute(kernels: Kernels) -> torch.Tensor:
        first = trial.pack(kernels, gate_up, gated=gated, bias=biases[0], activation=moe.activation)
        shard = ExpertWeights(first, trial.pack(kernels, down, bias=biases[1]), expert_map)
        outs = [start.clone() for start in starts]

        def calls() -> None:
            for out, (x, topk_ids, weights) in zip(outs, batches, strict=True):
                kernels.experts(out[:-1], copy_for(kernels, x), topk_ids, weights, shard, 0.75)

        kernels.record(calls)()
        return torch.cat(outs)

    trial.compare("experts", compute)
