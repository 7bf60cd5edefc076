"""Gemma 4's per-layer embeddings: each layer looks every token up in a table of its own."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch

from ..kernels.interface import Batch, Matrix
from ..quantization.weight import dequantized
from .activations import Activations
from .loader import Loader
from .tensor_parallel import Partition

_ROWS_AT_ONCE = 8192


class PerLayerInput:
    """A stage that adds a layer's input, gated by the residual stream, to that stream.

    The input is the layer's own embedding, plus a projection of the token's usual one, which is in
    `x.embedded`. Only the first tensor-parallel rank has token ids, so it alone does the work.
    """

    def __init__(self, load: Loader, parts: tuple[Matrix, Matrix, torch.Tensor] | None) -> None:
        self._spec, self._kernels, self._tp, self._parts = load.spec, load.kernels, load.tp, parts
        size, hidden_size = load.spec.per_layer_size, load.spec.hidden_size
        if parts:
            self._gate = load.linear("per_layer_input_gate", size, hidden_size)
            self._output = load.linear("per_layer_projection", hidden_size, size)
            self._norm = load.norm("post_per_layer_input_norm", hidden_size)

    def __call__(self, x: Activations, batch: Batch) -> None:
        kernels, spec = self._kernels, self._spec
        with self._tp.summing(kernels, x.residual):
            if self._parts:
                table, projection, norm = self._parts
                kernels.embed(x.layer_inputs, batch.ids, table, (spec.per_layer_size / 2) ** 0.5)
                kernels.linear(x.layer_gates, x.embedded, projection, scale=spec.hidden_size**-0.5)
                kernels.rms_norm(
                    x.layer_inputs, x.layer_gates, norm, spec.norm_eps, accumulate=True
                )
                kernels.linear(x.layer_gates, x.residual, self._gate)
                kernels.multiply(x.layer_inputs, x.layer_gates, "gelu_tanh")
                kernels.linear(x.update, x.layer_inputs, self._output)
                kernels.rms_norm(x.residual, x.update, self._norm, spec.norm_eps, accumulate=True)


def per_layer_inputs(load: Loader) -> Iterator[PerLayerInput | None]:
    """Yields each layer's stage. The checkpoint has all layers' tables side by side in one."""
    spec, count = load.spec, len(load.spec.layers)
    size, hidden_size = spec.per_layer_size, spec.hidden_size

    @cache
    def tables() -> dict[int, torch.Tensor]:
        found: dict[int, torch.Tensor] = {}
        dtype = load.weights.dtype
        name, shape = "model.embed_tokens_per_layer.weight", (spec.vocab_size, count * size)
        for start in range(0, spec.vocab_size, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            parts = dequantized(load.weights.matrix(name, shape, rows), dtype).split(size, dim=1)
            found = found or {i: parts[i].new_empty(spec.vocab_size, size) for i in range(count)}
            for table, part in zip(found.values(), parts, strict=True):
                table[rows] = part
        return found

    def parts(index: int) -> tuple[Matrix, Matrix, torch.Tensor]:
        # Each table is dropped once it is packed, since together they take gigabytes.
        table = load.for_embeddings().pack(lambda: [tables().pop(index)])
        own = {"model.per_layer_model_projection": (size, Partition(index, count))}
        norm = load.norm("model.per_layer_projection_norm", size) * 0.5**0.5
        return table, load.column_parallel(own, hidden_size), norm

    for index in range(count):
        own = parts(index) if size and load.tp.is_first else None
        yield PerLayerInput(replace(load, prefix=f"model.layers.{index}."), own) if size else None
