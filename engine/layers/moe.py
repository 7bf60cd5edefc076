"""A mixture-of-experts layer, in the stages that expert parallelism puts communication between."""

from dataclasses import replace

import torch

from ..kernels.interface import ExpertWeights
from ..spec import ExpertShard, MoESpec
from ..weight_cache.packing import Packer
from .activations import Activations
from .expert_tensors import ExpertTensors, InterleavedExperts
from .loader import Loader
from .mlp import MLP


class MoE:
    """`gate` routes the tokens in `x.normed`. `shared` and `routed` add the experts' results.

    It starts with no routed experts. With expert parallelism a rank loads only some of them.
    """

    def __init__(self, load: Loader, spec: MoESpec) -> None:
        self._load, self._kernels, self._spec = load, load.kernels, spec
        hidden, names = load.spec.hidden_size, spec.names
        # The router is small, and rounding it would change which experts are chosen.
        self._router = replace(load, rounding=None).linear(names.router, spec.num_experts, hidden)
        self._bias = self._scales = None
        if names.scales:
            self._scales = load.kernels.to_device(load.vector(names.scales, spec.num_experts))
        if spec.routing.sigmoid:
            self._bias = load.kernels.to_device(load.vector(names.router_bias, spec.num_experts))
        self.shared = MLP(load, spec.shared) if spec.shared else None
        self._tensors = (InterleavedExperts if names.interleaved else ExpertTensors)(load, spec)
        # The shards that it runs. Programs that were recorded earlier keep their own.
        self.loaded: list[ExpertWeights] = []
        # A damaged checkpoint is refused at start, not when a lost rank's experts are loaded.
        self._tensors.check()

    @property
    def expert_bytes(self) -> int:
        return sum(each.gate_up.nbytes + each.down.nbytes for each in self.loaded)

    def gate(self, x: Activations) -> None:
        self._kernels.linear(x.router_logits, x.normed, self._router)
        routing = self._spec.routing, self._bias, self._scales
        self._kernels.route(x.topk_ids, x.topk_weights, x.router_logits, *routing)

    def __call__(self, x: Activations) -> None:
        """After `gate`, on a rank that has every expert."""
        with self._load.tp.summing(self._kernels, x.expert_sums):
            if self.shared:
                self.shared(x)
            self.routed(x.expert_sums, x.normed, x.topk_ids, x.topk_weights)

    def routed(
        self, out: torch.Tensor, normed: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> None:
        """Adds to `out` the results of those chosen experts that this rank has loaded."""
        scale = self._load.spec.residual_scale
        for loaded in self.loaded:
            self._kernels.experts(out, normed, ids, weights, loaded, scale)

    def load_shard(self, shard: ExpertShard, packer: Packer) -> ExpertWeights:
        tensors, count = self._tensors, len(shard)
        expert_map = torch.full((self._spec.num_experts,), -1, dtype=torch.int32)
        expert_map[list(shard)] = torch.arange(count, dtype=torch.int32)
        # With a list of their own, a shard's matrices go when it is dropped.
        pack = replace(self._load, packer=packer, packed=[]).pack
        gate_up_bias, down_bias = tensors.biases(shard)
        activation = self._spec.activation
        return ExpertWeights(
            pack(
                lambda: map(tensors.gate_up, shard), count, activation=activation, bias=gate_up_bias
            ),
            pack(lambda: map(tensors.down, shard), count, bias=down_bias),
            self._kernels.to_device(expert_map),
        )
