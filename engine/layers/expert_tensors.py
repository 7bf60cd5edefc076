"""Reads one tensor-parallel rank's part of a layer's routed experts, however they are stored."""

import torch

from ..spec import ExpertNames, ExpertShard, MoESpec, is_gated
from .loader import Loader

_ALL = slice(None)
# transformers' own form, which some checkpoints of a family have in place of separate experts.
_STACKED = ExpertNames(
    gate="mlp.experts.gate_up_proj", up=None, down="mlp.experts.down_proj", suffix=""
)


class ExpertTensors:
    """Each expert's matrices under their own names, or stacked along a first dimension."""

    def __init__(self, load: Loader, spec: MoESpec) -> None:
        self._load, self._weights, self._names = load, load.weights, spec.names
        self._count, self._hidden = spec.num_experts, load.spec.hidden_size
        self._whole = spec.intermediate_size * load.tp.partition.count
        self._own = load.tp.partition.of(spec.intermediate_size)
        names, size = spec.names, self._whole
        if "{}" in names.down and load.full_name(_STACKED.down) in load.weights:
            names = self._names = _STACKED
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

    def gate_up(self, expert: int) -> torch.Tensor:
        """The gate rows, if there are any, and then the up rows."""
        names, own, shift = self._names, self._own, 0 if self._names.up else self._whole
        up = slice(own.start + shift, own.stop + shift)
        halves = [(names.gate, own), (names.up or names.gate, up)][: self._halves]
        return torch.cat([self._read(name, expert, rows, _ALL) for name, rows in halves])

    def down(self, expert: int) -> torch.Tensor:
        return self._read(self._names.down, expert, _ALL, self._own)

    def biases(self, shard: ExpertShard) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Those of `gate_up` and of `down`, with a row for each expert."""
        return None, None

    def _full_name(self, name: str, expert: int) -> str:
        return self._load.full_name(name.format(expert) + self._names.suffix)

    def _read(self, name: str, expert: int, rows: slice, columns: slice) -> torch.Tensor:
        whole, shape = self._full_name(name, expert), self._shapes[name]
        if "{}" in name:
            return self._weights.matrix(whole, shape, rows, columns)
        return self._weights.matrix(whole, (self._count, *shape), rows, columns, expert)


class InterleavedExperts(ExpertTensors):
    """gpt-oss's: stacked, with biases, and with gate and up rows taking turns.

    They are published in MXFP4. Unquantized, each matrix is stored transposed.
    """

    def check(self) -> None:
        for name, (outputs, inputs) in self._shapes.items():
            self._weights.check(f"{(name := self._load.prefix + name)}_bias", self._count, outputs)
            if self._weights.is_mxfp4(name):
                self._weights.check_mxfp4(name, self._count, outputs, inputs)
            else:
                self._weights.check(name, self._count, inputs, outputs)

    def gate_up(self, expert: int) -> torch.Tensor:
        return self._apart(self._matrix(self._names.gate, expert))

    def down(self, expert: int) -> torch.Tensor:
        return self._matrix(self._names.down, expert)[:, self._own].contiguous()

    def biases(self, shard: ExpertShard) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        gate_up, down = (
            self._weights.vector(f"{self._load.prefix}{name}_bias", self._count, outputs)[[*shard]]
            for name, (outputs, _) in self._shapes.items()
        )
        # The second must count once in the ranks' sum.
        return self._apart(gate_up.T).T.contiguous(), down if self._load.tp.is_first else None

    def _apart(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.cat((rows[0::2][self._own], rows[1::2][self._own]))

    def _matrix(self, name: str, expert: int) -> torch.Tensor:
        (outputs, inputs), name = self._shapes[name], self._load.prefix + name
        if self._weights.is_mxfp4(name):
            return self._weights.mxfp4_matrix(name, outputs, inputs, expert)
        return self._weights.matrix(name, (self._count, inputs, outputs), index=expert).T
