"""The decoder-only transformer that loads and runs any `ModelSpec`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..kernels.interface import Batch, Kernels
from ..spec import (
    AttentionSpec,
    ExpertShard,
    GatedDeltaSpec,
    Mamba2Spec,
    MLASpec,
    MLPSpec,
    ModelSpec,
    MoESpec,
)
from .activations import Activations
from .attention import Attention
from .loader import Loader
from .mla import MLAttention
from .mlp import MLP
from .moe import MoE
from .recurrent import GatedDeltaNet, Mamba2, Recurrent
from .tensor_parallel import NO_TP, TPRank
from .weights import EMBEDDINGS, Weights

# The class that runs each kind of sublayer.
_ATTENTION: dict[type, Callable[[Loader, Any, int], Attention | MLAttention | Recurrent]] = {
    AttentionSpec: Attention,
    MLASpec: MLAttention,
    GatedDeltaSpec: GatedDeltaNet,
    Mamba2Spec: Mamba2,
}
_MLP: dict[type, Callable[[Loader, Any], MLP | MoE]] = {MLPSpec: MLP, MoESpec: MoE}


class _Layer:
    def __init__(self, load: Loader, index: int) -> None:
        attention, mlp = load.spec.layers[index]
        kind = type(attention)
        place = sum(type(each.attention) is kind for each in load.spec.layers[:index])
        self.attention = _ATTENTION[kind](load, attention, place)
        norm = partial(load.norm, size=load.spec.hidden_size)
        self.after_attention = self.after_mlp = None
        if load.spec.post_norms:
            self.after_attention = norm("post_attention_layernorm")
            self.mlp_norm = norm("pre_feedforward_layernorm")
            self.after_mlp = norm("post_feedforward_layernorm")
        elif mlp:
            self.mlp_norm = norm("post_attention_layernorm")
        self.mlp = _MLP[type(mlp)](load, mlp) if mlp else None


class Decoder:
    """Embeddings, layers and the LM head, as calls to `Kernels` on the buffers of `Activations`.

    A forward pass is cut into segments, each ending where a MoE layer has routed its tokens. One
    rank runs each segment and then its experts. Expert-parallel ranks exchange tokens at the cuts,
    so both use this one copy of the model's code.
    """

    def __init__(
        self,
        whole: ModelSpec,
        kernels: Kernels,
        weights: Weights,
        tp: TPRank = NO_TP,
        quantized: bool = False,
    ) -> None:
        """Loads all but the routed experts. `self.spec` is this tensor-parallel rank's part."""
        self.spec = spec = whole.shard(tp.partition.count)
        self._kernels, self.tp = kernels, tp
        load = Loader(spec, kernels, weights, tp, quantized)
        if tp.is_first:
            # The largest tensors go first, while there is room for a second copy of them.
            size = (spec.vocab_size, spec.hidden_size)
            self._embeddings = self._head = load.linear(EMBEDDINGS.removesuffix(".weight"), *size)
            if not spec.tied_embeddings or _has_own_head(load):
                self._head = load.linear("lm_head", *size)
            self._norm = load.norm("model.norm", spec.hidden_size)
        self._layers = [
            _Layer(replace(load, prefix=f"model.layers.{index}."), index)
            for index in range(len(spec.layers))
        ]
        self._moes = [layer.mlp for layer in self._layers if isinstance(layer.mlp, MoE)]
        self._dense_bytes = sum(matrix.data.nbytes for matrix in load.packed)
        for index in range(spec.num_mtp_layers):
            weights.ignore(f"model.layers.{len(spec.layers) + index}.")
        if tp.is_first:
            weights.check_all_read()

    @property
    def weight_bytes(self) -> int:
        return self._dense_bytes + self.expert_bytes

    @property
    def expert_bytes(self) -> int:
        return sum(moe.expert_bytes for moe in self._moes)

    def load_experts(self, shards: Sequence[ExpertShard]) -> None:
        """Load these expert shards and drop the others. A new model has no experts loaded."""
        for moe in self._moes:
            moe.load_experts(shards)

    def forward(self, x: Activations, batch: Batch, kv_only: bool) -> None:
        """Store the batch's KV and, unless `kv_only`, leave its hidden states in `x.residual`."""
        for layers, moe in self.segments(kv_only):
            self.run_segment(x, batch, layers, kv_only)
            if moe:
                moe(x)

    def segments(self, kv_only: bool) -> Iterator[tuple[range, MoE | None]]:
        """The layers of each segment, and the MoE whose experts must run after it."""
        start, end = 0, len(self._layers)
        for index, layer in enumerate(self._layers[: end - kv_only]):
            if isinstance(layer.mlp, MoE):
                yield range(start, index + 1), layer.mlp
                start = index + 1
        if start < end:
            yield range(start, end), None

    def run_segment(self, x: Activations, batch: Batch, layers: range, kv_only: bool) -> None:
        """Runs these layers, up to and including the routing of a MoE at their end."""
        kernels = self._kernels
        if layers.start == 0:
            with self.tp.summing(kernels, x.residual):
                if self.tp.is_first:
                    kernels.embed(
                        x.residual, batch.ids, self._embeddings, self.spec.embedding_scale
                    )
        for layer in self._layers[layers.start : layers.stop]:
            layer.attention.store(x, batch)
            if kv_only and layer is self._layers[-1]:
                break
            self._add(x, partial(layer.attention.attend, x, batch), layer.after_attention)
            if layer.mlp is None:
                continue
            kernels.rms_norm(x.normed, x.residual, layer.mlp_norm, self.spec.norm_eps)
            if isinstance(layer.mlp, MoE):
                layer.mlp.gate(x)
            else:
                self._add(x, partial(layer.mlp, x), layer.after_mlp)

    def _add(
        self, x: Activations, run: Callable[[torch.Tensor | None], None], norm: torch.Tensor | None
    ) -> None:
        """Adds a sublayer's result to the residual stream, through its post norm if it has one."""
        if norm is None:
            with self.tp.summing(self._kernels, x.residual):
                run(None)
        else:
            run(x.update)
            self.tp.reduce(self._kernels, x.update)
            self._kernels.rms_norm(x.residual, x.update, norm, self.spec.norm_eps, accumulate=True)

    def logits(self, out: torch.Tensor, hidden_states: torch.Tensor) -> None:
        """Overwrites `hidden_states`."""
        self._kernels.rms_norm(hidden_states, hidden_states, self._norm, self.spec.norm_eps)
        self._kernels.linear(out, hidden_states, self._head, scale=self.spec.logit_scale)


def _has_own_head(load: Loader) -> bool:
    """Some tied checkpoints store the head too. As in transformers, it counts if it differs."""
    shape = (load.spec.vocab_size, load.spec.hidden_size)
    return "lm_head.weight" in load.weights and not torch.equal(
        load.read("lm_head", *shape), load.weights.matrix(EMBEDDINGS, shape)
    )
