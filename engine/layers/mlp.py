"""The gated MLP: a dense layer's, or a MoE layer's shared experts."""

import torch

from ..spec import MLPSpec
from .activations import Activations
from .loader import Loader


class GatedMLP:
    def __init__(self, load: Loader, spec: MLPSpec) -> None:
        self._kernels, self._scale, self._name = load.kernels, load.spec.residual_scale, spec.name
        size = (spec.intermediate_size, load.tp.partition)
        projections = {f"{spec.name}.gate_proj": size, f"{spec.name}.up_proj": size}
        self._gate_up = load.column_parallel(
            projections, load.spec.hidden_size, gate=spec.activation
        )
        self._down = load.row_parallel(f"{spec.name}.down_proj", spec.intermediate_size)

    def __call__(self, x: Activations, update: torch.Tensor | None = None) -> None:
        """Writes the result for `x.normed` to `update`, or else adds it to the residual stream."""
        intermediate, out = getattr(x, self._name), x.residual if update is None else update
        self._kernels.linear(intermediate, x.normed, self._gate_up)
        adds = update is None
        self._kernels.linear(out, intermediate, self._down, scale=self._scale, accumulate=adds)
