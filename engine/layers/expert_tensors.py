"""Reads one tensor-parallel rank's part of a layer's routed experts, however they are stored."""

from collections.abc import Sequence
from functools import cached_property

import torch

from ..quantization.method import lengthened
from ..quantization.weight import QuantizedWeight, Weight, fuse
from ..spec import ExpertNames, ExpertShard, MoESpec, is_gated
from .loader import Loader

_ALL, _NONE = slice(None), slice(0, 0)
# transformers' own form, which some checkpoints of a family have in place of separate experts.
_STACKED = ExpertNames(
    gate="mlp.experts.gate_up_proj", up=None, down="mlp.experts.down_proj", suffix=""
)
_UNLIKE = "the experts of a layer are not all quantized alike"


class ExpertTensors:
    """Each expert's matrices under their own names, or stacked along a first dimension.

    Kernels take one format for all the experts of a matrix, so every expert's format is read
    before any expert's weights. All ranks then decide alike, whichever experts they load.
    """

    def __init__(self, load: Loader, spec: MoESpec) -> None:
        self._load, self._weights = load, load.weights
        self._count, self._hidden = spec.num_experts, load.spec.hidden_size
        size = self._whole = spec.intermediate_size * load.tp.partition.count
        self._own = load.tp.partition.of(spec.intermediate_size)
        names = self._names = _stored_names(load, spec.names)
        self._halves = 1 + is_gated(spec.activation)
        rows = {names.gate: size, names.up: size} if names.up else {names.gate: self._halves * size}
        self._shapes = {name: (rows[name], self._hidden) for name in rows}
        self._shapes[names.down] = self._hidden, size

    def check(self) -> None:
        for name, shape in self._shapes.items():
            if "{}" in name:
                for expert in range(self._count):
                    self._weights.check(self._full_name(name, expert), *shape)
            else:
                self._weights.check(self._full_name(name, 0), self._count, *shape)

    def gate_up(self, expert: int) -> Weight:
        """The gate rows, if there are any, and then the up rows."""
        names, own, shift = self._names, self._own, 0 if self._names.up else self._whole
        up = slice(own.start + shift, own.stop + shift)
        halves = [(names.gate, own), (names.up or names.gate, up)][: self._halves]
        parts = [self._read(name, expert, rows, _ALL) for name, rows in halves]
        return self._alike(parts, self._gate_up_columns)

    def down(self, expert: int) -> Weight:
        part = self._read(self._names.down, expert, _ALL, self._own)
        return self._alike([part], self._down_columns)

    def biases(self, shard: ExpertShard) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Those of `gate_up` and of `down`, with a row for each expert."""
        return None, None

    @cached_property
    def _gate_up_columns(self) -> int | None:
        return self._common_columns([*filter(None, (self._names.gate, self._names.up))], _ALL)

    @cached_property
    def _down_columns(self) -> int | None:
        return self._common_columns([self._names.down], self._own)

    def _common_columns(self, names: list[str], columns: slice) -> int | None:
        """The most columns that an expert's format has, or None if no one format holds them all."""
        experts = range(self._count if "{}" in names[0] else 1)
        forms = [fuse([self._read(name, e, _NONE, columns) for name in names]) for e in experts]
        quantized = [form for form in forms if isinstance(form, QuantizedWeight)]
        if len(quantized) < len(forms):
            return None
        most = max(form.format.columns for form in quantized)
        first, *others = (lengthened(form, most) for form in quantized)
        return most if all(map(first.is_like, others)) else None

    def _alike(self, parts: Sequence[Weight], columns: int | None) -> Weight:
        if columns is None:
            parts = [self._plain(part, _UNLIKE) for part in parts]
        whole = self._load.fused(parts)
        return whole if isinstance(whole, torch.Tensor) else lengthened(whole, columns or 0)

    def _plain(self, weight: Weight, why: str) -> torch.Tensor:
        return weight if isinstance(weight, torch.Tensor) else self._weights.fall_back(weight, why)

    def _full_name(self, name: str, expert: int) -> str:
        return self._load.full_name(name.format(expert) + self._names.suffix)

    def _read(self, name: str, expert: int, rows: slice, columns: slice) -> Weight:
        whole, shape = self._full_name(name, expert), self._shapes[name]
        if "{}" in name:
            return self._weights.matrix(whole, shape, rows, columns)
        return self._weights.matrix(whole, (self._count, *shape), rows, columns, expert)


class InterleavedExperts(ExpertTensors):
    """gpt-oss's: stacked, with biases, and with gate and up rows taking turns.

    They are published in MXFP4. In any other form, each matrix is stored transposed.
    """

    def check(self) -> None:
        for name, shape in self._shapes.items():
            self._weights.check(f"{(name := self._load.prefix + name)}_bias", self._count, shape[0])
            stored = shape if self._weights.is_mxfp4(name) else shape[::-1]
            self._weights.check(name, self._count, *stored)

    def gate_up(self, expert: int) -> Weight:
        rows = slice(2 * self._own.start, 2 * self._own.stop)
        both = self._read(self._names.gate, expert, rows, _ALL)
        return self._load.fused([both[0::2], both[1::2]])

    def down(self, expert: int) -> Weight:
        return self._read(self._names.down, expert, _ALL, self._own)

    def biases(self, shard: ExpertShard) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        gate_up, down = (
            self._weights.vector(f"{self._load.prefix}{name}_bias", self._count, outputs)[[*shard]]
            for name, (outputs, _) in self._shapes.items()
        )
        gate_up = torch.cat([gate_up[:, half::2][:, self._own] for half in (0, 1)], dim=1)
        # The second must count once in the ranks' sum.
        return gate_up, down if self._load.tp.is_first else None

    def _read(self, name: str, expert: int, rows: slice, columns: slice) -> Weight:
        shape, name = self._shapes[name], self._load.prefix + name
        if self._weights.is_mxfp4(name):
            return self._weights.matrix(name, (self._count, *shape), rows, columns, expert)
        stored = self._weights.matrix(name, (self._count, *shape[::-1]), columns, rows, expert)
        return self._plain(stored, "its experts are stored transposed").T.contiguous()


def _stored_names(load: Loader, names: ExpertNames) -> ExpertNames:
    """The family's names, unless this checkpoint has stacked its experts or taken them apart."""
    if "{}" in names.down:
        return _STACKED if load.full_name(_STACKED.down) in load.weights else names
    if names.interleaved or load.full_name(names.down + names.suffix) in load.weights:
        return names
    # Quantizers work on linear modules, so they make one of each expert's matrices.
    each = names.down.rpartition(".")[0] + ".{}."
    apart = ExpertNames(gate=each + "gate_proj", up=each + "up_proj", down=each + "down_proj")
    return apart if load.full_name(apart.down.format(0) + ".weight") in load.weights else names
