"""Page tables as FlashInfer reads them: exactly the pages in use, end to end, with offsets."""

import torch

from ....wire.pages import PAGE_TOKENS
from .plan import pinned
from .sequences import Sequences


class PageLists:
    """Its fields are views of pinned memory, which each `fill` overwrites."""

    row_offsets: torch.Tensor
    page_offsets: torch.Tensor
    lengths: torch.Tensor
    last_page_tokens: torch.Tensor
    pages: torch.Tensor

    def __init__(self, device: torch.device, rows: int, pages: int) -> None:
        self._by_sequence = pinned(device, 4, rows + 1)
        self.capacity = pages + rows
        self._pages = pinned(device, self.capacity)

    def fill(self, sequences: Sequences, pages: torch.Tensor, padding: int = 0) -> None:
        """A row of padding becomes a sequence of one token, which only reads page 0."""
        ones = sequences.rows.new_ones(padding)
        rows, lengths = torch.cat((sequences.rows, ones)), torch.cat((sequences.lengths, ones))
        count, sizes = len(rows), (lengths + PAGE_TOKENS - 1) // PAGE_TOKENS
        self.row_offsets, self.page_offsets = self._by_sequence[:2, : count + 1]
        self.lengths, self.last_page_tokens = self._by_sequence[2:, :count]
        self.row_offsets[1:], self.page_offsets[1:] = rows.cumsum(0), sizes.cumsum(0)
        self.lengths[:], self.last_page_tokens[:] = lengths, (lengths - 1) % PAGE_TOKENS + 1

        # A table may go on past the sequence's end: a prompt takes all its pages at once.
        real = len(sequences)
        shifts = (sequences.tables - self.page_offsets[:real]).repeat_interleave(sizes[:real])
        used = len(shifts)
        if used + padding > self.capacity:
            raise ValueError(f"the batch reads {used} pages, more than its plan was made for")
        self.pages = self._pages[: used + padding]
        entries = shifts + torch.arange(used, device="cpu")
        torch.index_select(pages, 0, entries, out=self.pages[:used])
        self.pages[used:] = 0
