"""The kernels in plain torch: the oracle for other backends, and the fallback."""

from collections.abc import Callable

import torch
from torch.nn import functional

from ...wire.pages import PAGE_TOKENS, pages_for
from ..quantization.weight import QuantizedWeight, Weight
from ..spec import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, ExpertRouting, QueryScaling
from . import reference_recurrent
from .arithmetic import Arithmetic
from .interface import Batch, ExpertWeights, Factor, HeadNorms, Kernels, Matrix, Program

# Weights are converted to fp32 this many values at a time, which bounds the extra memory.
_SLAB_VALUES = 1 << 20


class ReferenceKernels(Kernels):
    name = "reference"

    causal_conv = staticmethod(reference_recurrent.causal_conv)
    scan = staticmethod(reference_recurrent.scan)

    def __init__(
        self,
        threads: int,
        device: torch.device = Kernels.device,
        arithmetic: Arithmetic = Kernels.arithmetic,
    ) -> None:
        self.device, self.arithmetic = device, arithmetic
        torch.set_num_threads(threads)
        self.description = f"reference backend, {threads} threads"

    def _lay_out(self, weight: Weight, gated: bool) -> dict[str, torch.Tensor]:
        return row_major(weight)

    def record(self, calls: Callable[[], None]) -> Program:
        return calls

    def embed(self, out: torch.Tensor, ids: torch.Tensor, matrix: Matrix, scale: float) -> None:
        out.copy_(_dequantize(matrix, 0, ids) * scale)

    def rms_norm(
        self,
        out: torch.Tensor,
        x: torch.Tensor,
        weight: torch.Tensor,
        eps: float,
        *,
        accumulate: bool = False,
    ) -> None:
        result = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight
        out.copy_(out + result if accumulate else result)

    def linear(
        self,
        out: torch.Tensor,
        x: torch.Tensor,
        matrix: Matrix,
        *,
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        result = _multiply(x, matrix, 0, self.arithmetic) * scale
        out.copy_(out + result if accumulate else result)

    def multiply(self, x: torch.Tensor, factors: torch.Tensor, kind: Factor) -> None:
        if kind == "gelu_tanh":
            x *= functional.gelu(factors, approximate="tanh")
        else:
            x *= factors if kind == "plain" else getattr(functional, kind)(factors)

    def soft_cap(self, x: torch.Tensor, cap: float) -> None:
        x.copy_(cap * (x / cap).tanh() + 0 * x)

    def qk_mean_squares(
        self, out: torch.Tensor, qkv: torch.Tensor, queries: int, keys: int, share: float
    ) -> None:
        parts = qkv[:, : queries + keys].split((queries, keys), dim=1)
        out.copy_(torch.stack([part.square().mean(1) for part in parts], dim=1) * share)

    def qk_norm(
        self,
        qkv: torch.Tensor,
        mean_squares: torch.Tensor,
        queries: int,
        weight: torch.Tensor,
        eps: float,
    ) -> None:
        factors = torch.rsqrt(mean_squares + eps)
        qkv[:, :queries] *= factors[:, :1] * weight[:queries]
        qkv[:, queries : len(weight)] *= factors[:, 1:] * weight[queries:]

    def scale_queries(
        self, qkv: torch.Tensor, positions: torch.Tensor, queries: int, scaling: QueryScaling
    ) -> None:
        qkv[:, :queries] *= 1 + scaling.beta * (positions[:, None] // scaling.period).log1p()

    def rope_and_cache(
        self,
        qkv: torch.Tensor,
        batch: Batch,
        layer: int | None,
        norms: HeadNorms | None,
        eps: float,
    ) -> None:
        heads, kv_heads = _by_head(qkv, batch), batch.cache.shape[2]
        parts = heads.tensor_split(() if layer is None else (-2 * kv_heads, -kv_heads), dim=1)
        for part, weight in zip(parts, norms or (), strict=False):
            if weight is not None:
                self.rms_norm(part, part, weight, eps)
        for part in parts[:2]:
            _rotate(part, batch)
        for stored, new in zip(_layer_cache(batch, layer or 0), parts[1:], strict=False):
            _store(stored, new, batch)

    def paged_attention(
        self,
        out: torch.Tensor,
        qkv: torch.Tensor,
        batch: Batch,
        layer: int,
        scale: float,
        *,
        window: int | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        queries = _by_head(qkv[:, : out.shape[1]], batch)
        _attend(out, queries, *_layer_cache(batch, layer), batch, scale, window, sinks)

    def linear_by_head(self, out: torch.Tensor, x: torch.Tensor, matrix: Matrix) -> None:
        heads = enumerate(x.split(matrix.inputs, dim=1))
        out.copy_(
            torch.cat(
                [_multiply(part, matrix, head, self.arithmetic) for head, part in heads], dim=1
            )
        )

    def store_latent(
        self,
        latents: torch.Tensor,
        rotary_queries: torch.Tensor,
        batch: Batch,
        layer: int,
        norm: torch.Tensor,
        eps: float,
    ) -> None:
        compressed, key = latents.tensor_split((len(norm),), dim=1)
        self.rms_norm(compressed, compressed, norm, eps)
        _rotate(key[:, None], batch)
        _rotate(rotary_queries.view(len(key), -1, key.shape[1]), batch)
        _store(batch.cache[:, layer], latents, batch)

    def mla_attention(
        self,
        queries: torch.Tensor,
        rotary_queries: torch.Tensor,
        batch: Batch,
        layer: int,
        scale: float,
    ) -> None:
        rotary = rotary_queries.view(len(queries), -1, batch.rotation.shape[1])
        compressed = queries.view(*rotary.shape[:2], -1)
        keys = batch.cache[:, layer, :, None]
        values = keys[..., : compressed.shape[2]]
        _attend(queries, torch.cat((compressed, rotary), dim=2), keys, values, batch, scale)

    def route(
        self,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        logits: torch.Tensor,
        routing: ExpertRouting,
        bias: torch.Tensor | None,
        scales: torch.Tensor | None = None,
    ) -> None:
        scores = logits.softmax(-1) if bias is None else logits.sigmoid()
        keys = logits.clone() if bias is None else scores + bias
        if routing.top_groups < routing.groups:
            groups = keys.view(len(keys), routing.groups, -1)
            ranking = groups.topk(1 if bias is None else 2).values.sum(-1).argsort(descending=True)
            rows = torch.arange(len(keys), device=keys.device)
            groups[rows[:, None], ranking[:, routing.top_groups :]] = -torch.inf
        best = keys.topk(topk_ids.shape[1]).indices
        weights = scores.gather(1, best)
        if routing.renormalize:
            weights /= weights.sum(-1, keepdim=True) + 1e-20
        topk_ids.copy_(best)
        topk_weights.copy_(weights * routing.scale * (1 if scales is None else scales[best]))

    def experts(
        self,
        out: torch.Tensor,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_weights: ExpertWeights,
        scale: float,
    ) -> None:
        indices = expert_weights.expert_map[topk_ids]
        for index in sorted(set(indices.flatten().tolist()) - {-1}):
            rows, choices = torch.where(indices == index)
            intermediate = _multiply(x[rows], expert_weights.gate_up, index, self.arithmetic)
            result = _multiply(intermediate, expert_weights.down, index, self.arithmetic)
            out.index_add_(0, rows, result * topk_weights[rows, choices, None], alpha=scale)


def row_major(weight: Weight) -> dict[str, torch.Tensor]:
    """The plainest layout. Of two 4-bit codes in a byte, the earlier is in the low half."""
    if isinstance(weight, torch.Tensor):
        return {"data": weight}
    data = weight.codes
    if weight.format.bits == 4:
        data = functional.pad(data, (0, data.shape[1] % 2))
        data = data[:, 0::2] | data[:, 1::2] << 4
    parts = {name: getattr(weight, name) for name in ("scales", "zeros", "row_scales", "order")}
    return {"data": data} | {name: part for name, part in parts.items() if part is not None}


def _dequantize(matrix: Matrix, expert: int, rows: slice | torch.Tensor) -> torch.Tensor:
    """Returns these rows of one expert's weights in fp32."""
    data, form = matrix.data[expert, rows], matrix.format
    if form is None or matrix.scales is None:
        return data.float()
    if form.bits == 4:
        data = torch.stack((data & 15, data >> 4), dim=2).flatten(1)[:, : form.columns]
    zeros, row_scales = (
        None if part is None else part[expert, rows] for part in (matrix.zeros, matrix.row_scales)
    )
    scales, order = matrix.scales[expert, rows], matrix.order
    order = None if order is None else order[expert]
    weight = QuantizedWeight(form.code, data, form.group, scales, zeros, row_scales, order)
    return weight.dequantize()


def _multiply(x: torch.Tensor, matrix: Matrix, expert: int, arithmetic: Arithmetic) -> torch.Tensor:
    if x.device.type == "cpu":
        order = torch.arange(x.shape[1]) if matrix.order is None else matrix.order[expert].long()
        x = functional.pad(x, (0, 1))  # NO_INPUT indexes this column of zeros
        x[:, order] = arithmetic.rounded(x[:, order], matrix.data.dtype, matrix.format)
        x = x[:, :-1]
    size = max(1, _SLAB_VALUES // matrix.inputs)
    slabs = (slice(start, start + size) for start in range(0, matrix.data.shape[1], size))
    result = torch.cat(
        [functional.linear(x, _dequantize(matrix, expert, slab)) for slab in slabs], -1
    )
    if matrix.bias is not None:
        result += matrix.bias.view(len(matrix.data), -1)[expert]
    return _activate(result, matrix.gate) if matrix.gate else result


def _activate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    if activation == "relu2":
        return gate_up.relu().square()
    gate, up = gate_up.chunk(2, dim=-1)
    match activation:
        case "silu":
            return functional.silu(gate) * up
        case "gelu_tanh":
            return functional.gelu(gate, approximate="tanh") * up
        case "clamped_swiglu":
            gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
            return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)


def _rotate(heads: torch.Tensor, batch: Batch) -> None:
    """Apply the rotary embedding in place, to [rows, heads, dim]."""
    cosines, sines = batch.rotation[:, None].chunk(2, dim=-1)
    rotary = heads[..., : batch.rotation.shape[1]]
    first, second = rotary.chunk(2, dim=-1)
    turned = (first * cosines - second * sines, second * cosines + first * sines)
    rotary.copy_(torch.cat(turned, dim=-1))


def _store(stored: torch.Tensor, new: torch.Tensor, batch: Batch) -> None:
    pages = batch.pages[batch.tables + batch.positions // PAGE_TOKENS]
    limit = torch.finfo(stored.dtype).max
    stored[pages, batch.positions % PAGE_TOKENS] = new.clamp(-limit, limit).to(stored.dtype)


def _attend(
    out: torch.Tensor,
    queries: torch.Tensor,
    paged_keys: torch.Tensor,
    paged_values: torch.Tensor,
    batch: Batch,
    scale: float,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
) -> None:
    tables, counts = batch.tables.unique_consecutive(return_counts=True)
    end = 0
    for table, count in zip(tables.tolist(), counts.tolist(), strict=True):
        start, end = end, end + count
        positions = batch.positions[start:end]
        length = int(positions[-1]) + 1
        first = max(int(positions[0]) + 1 - (window or length), 0)
        pages = batch.pages[table + first // PAGE_TOKENS : table + pages_for(length)]
        seen = slice(first % PAGE_TOKENS, first % PAGE_TOKENS + length - first)
        keys, values = (  # [1, kv_heads, tokens, dim]
            stored[pages].flatten(0, 1)[None, seen].transpose(1, 2).float().contiguous()
            for stored in (paged_keys, paged_values)
        )
        distances = positions[:, None] - torch.arange(first, length, device=out.device)
        mask = (distances >= 0) & (distances < (window or length))
        if sinks is not None:  # as one more token, of zeros, whose score is in the mask
            keys, values = (functional.pad(each, (0, 0, 0, 1)) for each in (keys, values))
            scores = torch.where(mask, 0.0, -torch.inf).expand(len(sinks), -1, -1)
            mask = torch.cat((scores, sinks[:, None, None].expand(-1, count, 1)), dim=2)[None]
        result = functional.scaled_dot_product_attention(
            queries[None, start:end].transpose(1, 2),
            keys,
            values,
            attn_mask=mask,
            scale=scale,
            enable_gqa=True,
        )
        out[start:end] = result[0].transpose(0, 1).flatten(1)


def _by_head(x: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Returns a view as [rows, heads, dim]."""
    return x.view(len(x), -1, batch.cache.shape[4] // PAGE_TOKENS)


def _layer_cache(batch: Batch, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns views of the keys and values, each [pages, page_tokens, kv_heads, dim]."""
    values, keys = batch.cache[:, layer].unbind(2)
    return (
        keys.view(*keys.shape[:2], -1, PAGE_TOKENS).permute(0, 3, 1, 2),
        values.view(*values.shape[:2], PAGE_TOKENS, -1).transpose(1, 2),
    )
