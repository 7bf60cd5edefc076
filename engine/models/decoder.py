"""The decoder-only transformer that all families share."""

from dataclasses import replace

import torch

from ..kernels.interface import Batch, Kernels
from .layers import Activations, Attention, Experts, FeedForward, Loader
from .spec import ModelSpec
from .weights import EMBEDDINGS, Weights


class Decoder:
    def __init__(self, spec: ModelSpec, kernels: Kernels, weights: Weights) -> None:
        self.spec = spec
        self._kernels = kernels
        load = Loader(spec, kernels, weights, "")
        # The largest tensors go first, while there is room for a second copy of them.
        self._embeddings = load.linear(
            {EMBEDDINGS.removesuffix(".weight"): spec.vocabulary}, spec.width
        )
        self._head = self._embeddings
        if not spec.tied_embeddings or _has_own_head(load):
            self._head = load.linear({"lm_head": spec.vocabulary}, spec.width)
        self._norm = load.norm("model.norm", spec.width)
        self._layers: list[tuple[Attention, FeedForward | Experts]] = []
        for index in range(spec.layers):
            layer = replace(load, prefix=f"model.layers.{index}.")
            if spec.mixture and index in spec.mixture.layers:
                self._layers.append((Attention(layer, index), Experts(layer, spec.mixture)))
            else:
                self._layers.append((Attention(layer, index), FeedForward(layer)))
        weights.check_all_read()

    def forward(self, x: Activations, batch: Batch, kv_only: bool) -> None:
        """Store the batch's KV and, unless `kv_only`, leave its final states in `x.residual`."""
        self._kernels.embed(x.residual, batch.ids, self._embeddings, self.spec.embedding_scale)
        for attention, feed_forward in self._layers:
            attention.store(x, batch)
            if kv_only and attention is self._layers[-1][0]:
                break
            attention.attend(x, batch)
            feed_forward(x)

    def logits(self, out: torch.Tensor, states: torch.Tensor) -> None:
        """Overwrites `states`."""
        self._kernels.norm(states, states, self._norm, self.spec.norm_eps)
        self._kernels.linear(out, states, self._head, scale=self.spec.logit_scale)


def _has_own_head(load: Loader) -> bool:
    """Some tied checkpoints store the head too. As in transformers, it counts if it differs."""
    shape = (load.spec.vocabulary, load.spec.width)
    return "lm_head.weight" in load.weights and not torch.equal(
        load.read("lm_head", *shape), load.weights.matrix(EMBEDDINGS, *shape)
    )
