"""A step's inputs on a CPU, in buffers that never move, so that recorded programs can read them.

They are written through memoryviews. Each step flushes the processor's caches, and from cold a
torch call costs several of numpy's, and one of numpy's costs several of a memoryview's.
"""

from array import array

import numpy as np
import torch

from ..kernels.interface import Batch, StateTables
from ..memory import lazy_zeros
from ..runner import flatten, most_state_blocks, write_state_tables, write_window_pages
from ..spec import ModelSpec
from ..step import Chunk


class CpuInputs:
    def __init__(self, spec: ModelSpec, rows: int, pages: int, spare: range) -> None:
        """`spare` has the pages of the runner's own state block."""
        self._ropes, sizes = spec.ropes, [2 * len(rope.frequencies) for rope in spec.ropes]
        self._rows = np.zeros((5, rows), np.int32)  # ids, positions, tables, and two of StateTables
        self._spare = spare
        self._state_pages = np.zeros((most_state_blocks(rows), len(spare)), np.int32)
        by_group = lazy_zeros((spec.cache_groups.count, pages), torch.int32)
        self._pages, self._window_pages = by_group[0], by_group[1:]
        self._windows = self._window_pages.numpy()
        self._views = [values.data for values in (*self._rows[:3], self._pages.numpy())]
        self._rotation = [torch.empty(rows, size).numpy() for size in sizes]
        # The rotary cosines and sines by rope and position. It grows as sequences get longer.
        self._rotations = [np.empty((0, size), np.float32) for size in sizes]

    def batch(self, rows: slice, cache: torch.Tensor) -> Batch:
        ids, positions, tables, *blocks = torch.from_numpy(self._rows)[:, rows]
        rotation, *others = (torch.from_numpy(each[rows]) for each in self._rotation)
        return Batch(
            *(ids, positions, tables, self._pages, rotation, cache),
            window_rotation=others[0] if others else None,
            window_pages=self._window_pages,
            states=StateTables(torch.from_numpy(self._state_pages), *blocks),
        )

    def fill(self, chunks: list[Chunk], may_be_cut: bool) -> int:
        """Write the chunks' rows to the buffers. Returns the number of rows."""
        fields = flatten(chunks)
        for view, values in zip(self._views, fields, strict=True):
            view[: len(values)] = array("i", values)
        if len(self._windows):
            write_window_pages(chunks, self._windows)
        if self._spare:
            spare = self._spare if may_be_cut else None
            write_state_tables(chunks, spare, self._state_pages, self._rows[3:])
        rows, last = len(fields[1]), max(fields[1], default=0)
        if last >= len(self._rotations[0]):
            self._extend_rotations(last + 1024)
        for table, rotation in zip(self._rotations, self._rotation, strict=True):
            table.take(self._rows[1, :rows], 0, rotation[:rows], "clip")
        return rows

    def keep(self, rows: list[int]) -> None:
        """Move these rows to the front of the batch, so that a layer can run on them alone."""
        self._rows[:, : len(rows)] = self._rows[:, rows]
        for rotation in self._rotation:
            rotation[: len(rows)] = rotation[rows]

    def _extend_rotations(self, length: int) -> None:
        positions = np.arange(len(self._rotations[0]), length, dtype=np.float32)
        for index, rope in enumerate(self._ropes):
            angles = np.multiply.outer(positions, np.array(rope.frequencies, np.float32))
            more = np.concatenate((np.cos(angles), np.sin(angles)), axis=1) * rope.magnitude
            self._rotations[index] = np.concatenate(
                (self._rotations[index], more), dtype=np.float32
            )
