"""The MLP: a dense layer's, or a MoE layer's shared experts."""

import torch

from ..spec import MLPSpec, is_gated
from .activations import Activations
from .loader import Loader, Rows


class MLP:
    def __init__(self, load: Loader, spec: MLPSpec) -> None:
        self._kernels, self._scale, self._name = (
            load.kernels,
            load.spec.residual_scale,
            spec.buffer_name,
        )
        size, part, hidden_size = spec.intermediate_size, load.tp.partition, load.spec.hidden_size
        if spec.stacked:
            name, whole, rows = Rows.of(f"{spec.name}.input_linear", size, part)
            both = Rows(name, 2 * whole, torch.cat((rows, whole + rows)))
            self._up = load.gathered([both], activation=spec.activation)
            self._down = load.row_parallel(f"{spec.name}.output_linear", size)
        else:
            names = ("gate_proj", "up_proj") if is_gated(spec.activation) else ("up_proj",)
            projections = {f"{spec.name}.{name}": (size, part) for name in names}
            self._up = load.column_parallel(projections, hidden_size, activation=spec.activation)
            self._down = load.row_parallel(f"{spec.name}.down_proj", size)
        self._gate = load.linear(f"{spec.name}_gate", 1, hidden_size) if spec.output_gate else None

    def __call__(self, x: Activations, update: torch.Tensor | None = None) -> None:
        """Writes the result for `x.normed` to `update`, or else adds it to the residual stream."""
        intermediate, out = getattr(x, self._name), x.residual if update is None else update
        self._kernels.linear(intermediate, x.normed, self._up)
        if self._gate:
            self._kernels.linear(x.mlp_gate, x.normed, self._gate)
            self._kernels.multiply(intermediate, x.mlp_gate, "sigmoid")
        adds = update is None
        self._kernels.linear(out, intermediate, self._down, scale=self._scale, accumulate=adds)
