"""A step's inputs on a GPU: a pinned buffer, uploaded in one copy to a buffer that never moves."""

from itertools import accumulate

import numpy as np
import torch

from ..kernels.interface import PADDING, StateTables
from ..runner import flatten, most_state_blocks, write_state_tables, write_window_pages
from ..spec import ModelSpec
from ..step import Chunk
from .device import Device

# The fields of a row are its id, position, table and source. With async scheduling, the source is
# the row of the previous step that samples the id, or _KNOWN if the host has the id already.
_KNOWN = -1
_FIELDS = 4
_PADDING_ROW = np.array([[0], [PADDING], [0], [_KNOWN]], np.int32)


class _StateInputs:
    def __init__(self, device: Device, rows: int, state_pages: int) -> None:
        self._rows, self._width = rows, state_pages
        size = 2 * rows + most_state_blocks(rows) * state_pages
        self._host = device.pinned(4 * size).view(torch.int32)
        self._on_device = torch.zeros(size, dtype=torch.int32, device=device.torch_device)
        by_row, pages = self._on_device[: 2 * rows], self._on_device[2 * rows :]
        self.tables = StateTables(pages.view(-1, state_pages), *by_row.view(2, -1))

    def fill(self, chunks: list[Chunk], cache_pages: int) -> None:
        by_row, pages = np.split(self._host.numpy(), [2 * self._rows])
        spare = range(cache_pages - self._width, cache_pages)
        tables = pages.reshape(-1, self._width), by_row.reshape(2, -1)
        used = len(by_row) + self._width * write_state_tables(chunks, spare, *tables)
        self._on_device[:used].copy_(self._host[:used], non_blocking=True)


class CudaInputs:
    def __init__(
        self, device: Device, spec: ModelSpec, rows: int, pages: int, state_pages: int
    ) -> None:
        self._device, self._ropes = device, spec.ropes
        size, torch_device = _FIELDS * rows, device.torch_device
        self._host = device.pinned(4 * (size + pages)).view(torch.int32)
        self._on_device = torch.zeros(size + pages, dtype=torch.int32, device=torch_device)
        self._host_rows, self._host_pages = self._host[:size].view(_FIELDS, -1), self._host[size:]
        self.ids, self.positions, self.tables, self._sources = self._on_device[:size].view(
            _FIELDS, -1
        )
        self.pages = self._on_device[size:]
        groups = spec.cache_groups.count - 1
        self.window_pages = torch.zeros(groups, pages, dtype=torch.int32, device=torch_device)
        self._host_windows = None
        if groups:
            self._host_windows = (
                device.pinned(4 * groups * pages).view(torch.int32).view(groups, -1)
            )
            self._host_windows.numpy()[:] = 0
        self._states = _StateInputs(device, rows, state_pages) if state_pages else None
        halves = [len(rope.frequencies) for rope in spec.ropes]
        self.rotations = [torch.zeros(rows, 2 * half, device=torch_device) for half in halves]
        # The tokens that the previous step sampled, by its rows.
        self.sampled = torch.zeros(rows, dtype=torch.int32, device=torch_device)
        frequencies = device.pinned(4 * sum(halves)).view(torch.float32)
        frequencies.numpy()[:] = [each for rope in spec.ropes for each in rope.frequencies]
        on_device = torch.empty(frequencies.shape, device=torch_device)
        self._frequencies = on_device.copy_(frequencies, non_blocking=True).split(halves)
        self._sent = device.record_event()
        self._page_count = 0
        self._last_rows: list[int] = []  # the last row of each chunk of the previous step

    def fill(self, chunks: list[Chunk], padded: int, cache_pages: int) -> int:
        """Queue the upload of the chunks' rows, padded up to `padded`. Returns the real count."""
        ids, positions, tables, pages = flatten(chunks)
        rows, earlier = len(ids), self._last_rows
        self._last_rows = [end - 1 for end in accumulate(len(chunk.tokens) for chunk in chunks)]
        # The last upload must have read the pinned buffer. It was queued before the layers of the
        # running step, so this does not wait for them.
        self._sent.synchronize()
        table = self._host_rows.numpy()
        table[:] = _PADDING_ROW
        table[:3, :rows] = (ids, positions, tables)
        for chunk, row in zip(chunks, self._last_rows, strict=True):
            if chunk.follows is not None:
                table[3, row] = earlier[chunk.follows]
        self._host_pages.numpy()[: len(pages)] = pages
        self._page_count, used = len(pages), table.size + len(pages)
        self._on_device[:used].copy_(self._host[:used], non_blocking=True)
        if self._host_windows is not None:
            write_window_pages(chunks, self._host_windows.numpy())
            for target, source in zip(self.window_pages, self._host_windows, strict=True):
                target[: len(pages)].copy_(source[: len(pages)], non_blocking=True)
        if self._states:
            self._states.fill(chunks, cache_pages)
        self._sent = self._device.record_event()
        self._rotate(max(rows, padded))
        return rows

    def fill_sampled(self, rows: int) -> None:
        """Copy in, on the device, the ids that the previous step samples."""
        ids, sources = self.ids[:rows], self._sources[:rows]
        ids.copy_(torch.where(sources == _KNOWN, ids, self.sampled.index_select(0, sources.relu())))

    def states(self, rows: slice) -> StateTables | None:
        return self._states.tables.rows(rows) if self._states else None

    def on_host(self, rows: slice) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns the host's positions, tables and pages, for `AttentionPlan.update`."""
        pages = self._host_pages[: self._page_count]
        return self._host_rows[1, rows], self._host_rows[2, rows], pages

    def _rotate(self, rows: int) -> None:
        for index, rope in enumerate(self._ropes):
            angles = self.positions[:rows, None] * self._frequencies[index]
            rotation = self.rotations[index][:rows]
            torch.cat((angles.cos(), angles.sin()), dim=1, out=rotation)
            if rope.magnitude != 1:
                rotation.mul_(rope.magnitude)
