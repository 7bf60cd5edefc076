"""The blocks that every family is built from. Each adds its result to the residual stream."""

from collections.abc import Iterable
from dataclasses import dataclass, fields

import torch

from ..kernels.interface import Batch, Kernels, Matrix
from .spec import Mixture, ModelSpec
from .weights import Weights


@dataclass(frozen=True)
class Activations:
    """Buffers with one row for each token of a step."""

    residual: torch.Tensor
    normed: torch.Tensor
    qkv: torch.Tensor
    attended: torch.Tensor
    inner: torch.Tensor
    router_logits: torch.Tensor
    chosen: torch.Tensor
    expert_weights: torch.Tensor

    @classmethod
    def allocate(cls, spec: ModelSpec, rows: int) -> "Activations":
        experts, top_k = (spec.mixture.experts, spec.mixture.top_k) if spec.mixture else (0, 0)
        return cls(
            residual=torch.empty(rows, spec.width),
            normed=torch.empty(rows, spec.width),
            qkv=torch.empty(rows, spec.qkv_width),
            attended=torch.empty(rows, spec.heads * spec.head_dim),
            inner=torch.empty(rows, spec.inner),
            router_logits=torch.empty(rows, experts),
            chosen=torch.empty(rows, top_k, dtype=torch.int32),
            expert_weights=torch.empty(rows, top_k),
        )

    def first(self, rows: int) -> "Activations":
        return Activations(*(getattr(self, field.name)[:rows] for field in fields(self)))


@dataclass(frozen=True)
class Loader:
    """Loads the tensors under one prefix into the backend's own form."""

    spec: ModelSpec
    kernels: Kernels
    weights: Weights
    prefix: str

    def read(self, name: str, *shape: int) -> torch.Tensor:
        return self.weights.matrix(f"{self.prefix}{name}.weight", *shape)

    def norm(self, name: str, size: int) -> torch.Tensor:
        return self.weights.vector(f"{self.prefix}{name}.weight", size)

    def linear(self, outputs: dict[str, int], inputs: int, *, gated: bool = False) -> Matrix:
        """One matrix for all the named projections, with their biases if they have any."""
        parts = [self.read(name, size, inputs) for name, size in outputs.items()]
        biases = {f"{self.prefix}{name}.bias": size for name, size in outputs.items()}
        bias = None
        if any(name in self.weights for name in biases):
            bias = torch.cat([self.weights.vector(name, size) for name, size in biases.items()])
        stacked = torch.cat(parts) if len(parts) > 1 else parts[0]
        return self.kernels.pack([stacked], 1, gated=gated, bias=bias)


class Attention:
    def __init__(self, load: Loader, layer: int) -> None:
        self._spec, self._kernels, self._layer = load.spec, load.kernels, layer
        spec = load.spec
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self._norm = load.norm("input_layernorm", spec.width)
        self._qkv = load.linear(
            {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys},
            spec.width,
        )
        self._output = load.linear({"self_attn.o_proj": spec.width}, queries)
        self._head_norms = None
        if spec.head_norm:
            self._head_norms = (
                load.norm("self_attn.q_norm", spec.head_dim),
                load.norm("self_attn.k_norm", spec.head_dim),
            )

    def store(self, x: Activations, batch: Batch) -> None:
        eps = self._spec.norm_eps
        self._kernels.norm(x.normed, x.residual, self._norm, eps)
        self._kernels.linear(x.qkv, x.normed, self._qkv)
        self._kernels.rotate_and_store(x.qkv, batch, self._layer, self._head_norms, eps)

    def attend(self, x: Activations, batch: Batch) -> None:
        self._kernels.attend(x.attended, x.qkv, batch, self._layer, self._spec.attention_scale)
        scale = self._spec.residual_scale
        self._kernels.linear(x.residual, x.attended, self._output, scale=scale, accumulate=True)


class FeedForward:
    def __init__(self, load: Loader) -> None:
        self._spec, self._kernels = load.spec, load.kernels
        width, inner = load.spec.width, load.spec.inner
        self._norm = load.norm("post_attention_layernorm", width)
        self._gate_up = load.linear(
            {"mlp.gate_proj": inner, "mlp.up_proj": inner}, width, gated=True
        )
        self._down = load.linear({"mlp.down_proj": width}, inner)

    def __call__(self, x: Activations) -> None:
        self._kernels.norm(x.normed, x.residual, self._norm, self._spec.norm_eps)
        self._kernels.linear(x.inner, x.normed, self._gate_up)
        scale = self._spec.residual_scale
        self._kernels.linear(x.residual, x.inner, self._down, scale=scale, accumulate=True)


class Experts:
    def __init__(self, load: Loader, mixture: Mixture) -> None:
        self._spec, self._kernels, self._mixture = load.spec, load.kernels, mixture
        width, inner, count, names = load.spec.width, mixture.inner, mixture.experts, mixture.names
        self._norm = load.norm("post_attention_layernorm", width)
        self._router = load.linear({names.router: count}, width)

        def each(name: str, *shape: int) -> Iterable[torch.Tensor]:
            if "{}" not in name:
                return load.read(name, count, *shape).unbind()
            return (load.read(name.format(expert), *shape) for expert in range(count))

        if names.up is None:
            gate_up = each(names.gate, 2 * inner, width)
        else:
            pairs = zip(each(names.gate, inner, width), each(names.up, inner, width), strict=True)
            gate_up = (torch.cat(pair) for pair in pairs)
        self._gate_up = load.kernels.pack(gate_up, count, gated=True)
        self._down = load.kernels.pack(each(names.down, width, inner), count)

    def __call__(self, x: Activations) -> None:
        self.gate(x)
        self.apply(x)

    def gate(self, x: Activations) -> None:
        self._kernels.norm(x.normed, x.residual, self._norm, self._spec.norm_eps)
        self._kernels.linear(x.router_logits, x.normed, self._router)
        self._kernels.route(x.chosen, x.expert_weights, x.router_logits, self._mixture.renormalize)

    def apply(self, x: Activations) -> None:
        self._kernels.experts(
            x.residual,
            x.normed,
            x.chosen,
            x.expert_weights,
            self._gate_up,
            self._down,
            self._spec.residual_scale,
        )
