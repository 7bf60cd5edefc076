"""Multi-head and grouped-query attention over the paged KV cache."""

from dataclasses import replace

import torch

from ..kernels.interface import Batch
from ..spec import AttentionSpec
from .activations import Activations
from .loader import Loader, Rows
from .tensor_parallel import Partition


class Attention:
    def __init__(self, load: Loader, spec: AttentionSpec, layer: int) -> None:
        self._model, self._kernels = load.spec, load.kernels
        self._spec, self._tp = spec, load.tp
        self._group, self._layer = load.spec.cache_groups.places[layer]
        queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        self._sizes = queries, keys
        part = load.tp.partition
        kv_part = Partition(part.index // spec.kv_replicas, part.count // spec.kv_replicas)
        self._norm = load.norm("input_layernorm", load.spec.hidden_size)
        projections = {
            "self_attn.q_proj": (queries, part),
            "self_attn.k_proj": (keys, kv_part),
            "self_attn.v_proj": (keys, kv_part),
        }
        self._gates = None
        if spec.output_gate:  # in q_proj, each head's queries are followed by its gates
            name, size, rows = Rows.of("self_attn.q_proj", 2 * queries, part)
            own, gates = (half.flatten() for half in rows.view(spec.num_heads, 2, -1).unbind(1))
            others = [Rows.of(other, *each) for other, each in projections.items() if other != name]
            self._qkv = load.gathered([Rows(name, size, own), *others])
            self._gates = load.gathered([Rows(name, size, gates)])
        else:
            self._qkv = load.column_parallel(projections, load.spec.hidden_size)
        self._output = load.row_parallel("self_attn.o_proj", queries)
        self._qk_norms = None
        if spec.qk_norm:
            self._qk_norms = (
                load.norm("self_attn.q_norm", spec.head_dim),
                load.norm("self_attn.k_norm", spec.head_dim),
            )
        self._wide_norm = self._sinks = None
        if spec.wide_qk_norm:
            of_queries = load.norm("self_attn.q_norm", queries, part)
            self._wide_norm = torch.cat((of_queries, load.norm("self_attn.k_norm", keys, kv_part)))
        if spec.sinks:
            sinks = load.vector("self_attn.sinks", spec.num_heads, part)
            self._sinks = load.kernels.to_device(sinks)

    def store(self, x: Activations, batch: Batch) -> None:
        """Project the batch's queries, keys and values, and write its KV to the cache."""
        kernels, eps, (queries, keys) = self._kernels, self._model.norm_eps, self._sizes
        kernels.rms_norm(x.normed, x.residual, self._norm, eps)
        kernels.linear(x.qkv, x.normed, self._qkv)
        if self._wide_norm is not None:
            kernels.qk_mean_squares(
                x.mean_squares, x.qkv, queries, keys, 1 / self._tp.partition.count
            )
            self._tp.reduce(kernels, x.mean_squares)
            kernels.qk_norm(x.qkv, x.mean_squares, queries, self._wide_norm, eps)
        batch = self._own(batch)
        kernels.rope_and_cache(x.qkv, batch, self._layer, self._qk_norms, eps)
        if scaling := self._spec.query_scaling:
            kernels.scale_queries(x.qkv, batch.positions, queries, scaling)

    def attend(self, x: Activations, batch: Batch, update: torch.Tensor | None = None) -> None:
        """After `store`: write the result to `update`, or else add it to the residual stream."""
        kernels, spec, scale = self._kernels, self._spec, self._model.residual_scale
        batch = self._own(batch)
        kernels.paged_attention(
            x.attended, x.qkv, batch, self._layer, spec.scale, window=spec.window, sinks=self._sinks
        )
        if self._gates:
            kernels.linear(x.output_gates, x.normed, self._gates)
            kernels.multiply(x.attended, x.output_gates, "sigmoid")
        out = x.residual if update is None else update
        kernels.linear(out, x.attended, self._output, scale=scale, accumulate=update is None)

    def _own(self, batch: Batch) -> Batch:
        """The batch with this layer's rotation and page tables."""
        if self._spec.window and batch.window_rotation is not None:
            batch = replace(batch, rotation=batch.window_rotation)
        if self._group:
            assert batch.window_pages is not None
            batch = replace(batch, pages=batch.window_pages[self._group - 1])
        return batch
