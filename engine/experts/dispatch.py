"""Takes one half-batch's tokens to the ranks of their experts, and the results back.

A token goes to a rank once, with all its choices, and comes back as that rank's weighted sum.
The steps are `pack`, `dispatch`, `unpack`, the experts, `combine` and `add`. Only `dispatch` and
`combine` communicate. It is numpy because a torch call costs several times more.
"""

from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray

from ..models.activations import Activations
from .lane import Collectives

_Rows = NDArray[np.float32]


class Dispatch:
    def __init__(self, owners: NDArray[np.intp], place: int, size: int) -> None:
        """`owners` has, for each expert, the place of the rank that holds it."""
        self._owners, self._place, self._size = owners, place, size
        self._memory: defaultdict[str, _Rows] = defaultdict(lambda: np.empty(0, np.float32))
        self._rows: list[NDArray[np.intp]] = []  # by place: which of ours go there
        self._going: list[int] = []
        self._coming: list[int] = []
        nothing: _Rows = np.empty((0, 0), np.float32)
        self._outgoing = self._incoming = self._sums = self._returned = nothing

    def pack(self, x: Activations) -> None:
        places = self._owners[x.chosen.numpy()]
        places[places == self._place] = -1
        self._rows = [np.flatnonzero((places == place).any(1)) for place in range(self._size)]
        self._going = [len(rows) for rows in self._rows]
        order, fields = np.concatenate(self._rows), _fields(x)
        self._outgoing = self._buffer("outgoing", len(order), sum(f.shape[1] for f in fields))
        np.concatenate([field[order] for field in fields], axis=1, out=self._outgoing)

    def dispatch(self, collectives: Collectives) -> None:
        self._coming = [count for (count,) in collectives.swap([[count] for count in self._going])]
        self._incoming = self._buffer("incoming", sum(self._coming), self._outgoing.shape[1])
        collectives.all_to_all(self._incoming, self._outgoing, self._coming, self._going)

    def unpack(
        self, x: Activations
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        """For `Experts.routed`: our rows and then the others', so weights are read once for all."""
        rows, column, joined = len(x.normed) + len(self._incoming), 0, []
        for index, own in enumerate(_fields(x)):
            others = self._incoming[:, column : column + own.shape[1]]
            joined.append(self._buffer(f"field {index}", rows, own.shape[1]))
            np.concatenate((own, others), out=joined[-1])
            column += own.shape[1]
        normed, chosen, weights = joined
        self._sums = self._buffer("sums", *normed.shape)
        self._sums.fill(0)
        tensor = torch.from_numpy
        return tensor(self._sums), tensor(normed), tensor(chosen.view(np.int32)), tensor(weights)

    def combine(self, collectives: Collectives) -> None:
        others = self._sums[len(self._sums) - len(self._incoming) :]
        self._returned = self._buffer("returned", len(self._outgoing), others.shape[1])
        collectives.all_to_all(self._returned, others, self._going, self._coming)

    def add(self, x: Activations) -> None:
        """In the order of the ranks, so that the result is the same on whichever a token runs."""
        residual, start = x.residual.numpy(), 0
        for place, rows in enumerate(self._rows):
            if place == self._place:
                residual += self._sums[: len(residual)]
            else:
                residual[rows] += self._returned[start : start + len(rows)]
                start += len(rows)

    def _buffer(self, name: str, rows: int, width: int) -> _Rows:
        if len(self._memory[name]) < rows * width:
            self._memory[name] = np.empty(2 * rows * width, np.float32)
        return self._memory[name][: rows * width].reshape(rows, width)


def _fields(x: Activations) -> tuple[_Rows, ...]:
    return x.normed.numpy(), x.chosen.numpy().view(np.float32), x.expert_weights.numpy()
