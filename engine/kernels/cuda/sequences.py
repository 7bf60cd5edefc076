"""A batch's rows as sequences, on the host."""

from dataclasses import dataclass

import torch

from ..interface import PADDING


@dataclass(frozen=True)
class Sequences:
    rows: torch.Tensor  # how many each has in this batch
    lengths: torch.Tensor  # its tokens, up to its last row here
    tables: torch.Tensor  # where its page table starts

    @classmethod
    def read(cls, positions: torch.Tensor, tables: torch.Tensor) -> "Sequences":
        """Padding is left out."""
        starts, rows = tables[positions != PADDING].unique_consecutive(return_counts=True)
        return cls(rows, positions[rows.cumsum(0) - 1] + 1, starts)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def all_rows(self) -> int:
        return int(self.rows.sum())

    def split(self, most_rows: int) -> tuple["Sequences", "Sequences"]:
        """Before the first that has more rows than this. Running streams come first in a step."""
        count = int((self.rows <= most_rows).cumprod(0).sum())
        return (
            Sequences(self.rows[:count], self.lengths[:count], self.tables[:count]),
            Sequences(self.rows[count:], self.lengths[count:], self.tables[count:]),
        )
