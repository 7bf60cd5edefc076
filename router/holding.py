"""Which decode workers can take a turn, and where its history is."""

from .cluster import NoDecodeWorker
from .figures import Each, cheapest, each, entry, figures_of, where
from .link import Link
from .turns import Turn


class Holding:
    """`decoders` are the ready ones, and the first of `lenders`. Each lender has `held` tokens."""

    def __init__(
        self, turn: Turn, decoders: list[Link], lenders: list[Link], held: list[int], longest: int
    ) -> None:
        self.decoders, self._own, self._is_later = decoders, held[: len(decoders)], turn.is_later
        self.pool, self.held = figures_of(decoders), each(self._own)
        self.fits: Each = self.pool.max_model_len >= longest
        self.holder = int(cheapest(where(self.fits, -self.held, 1), self.pool))
        if not entry(self.fits, self.holder):
            raise NoDecodeWorker(f"no ready decode worker holds {longest} tokens")
        self.most = self._own[self.holder]
        # A worker may be draining, or too small for the turn, and still have the history.
        self._lent = max(held) if turn.is_later else self.most
        is_elsewhere = self._lent > self.most
        self.lender = lenders[held.index(self._lent) if is_elsewhere else self.holder]
        # It is then pulled straight from there.
        self.borrows: Each = is_elsewhere and self.pool.kv_format == self.lender.load.kv_format
        self.usable = where(self.borrows, self._lent, self.held)
        # An assistant message alone makes no conversation: it may be an example that all share.
        self.moves: Each = turn.known > 0 and self.held < self.most
        self.needs_prefill = where(self.borrows, False, self.moves)

    def source(self, place: int) -> Link:
        """Where a prefill worker would pull history from, for this decode worker."""
        is_behind = self._is_later and self._own[place] < self._lent
        return self.lender if is_behind else self.decoders[place]

    def histories(self) -> list[int]:
        """How many tokens each decode worker's source has, in a format that it can use."""
        if not self._is_later:
            return self._own
        lent, kv_format = self._lent, self.lender.load.kv_format
        return [
            lent if own == lent or link.load.kv_format == kv_format else 0
            for own, link in zip(self._own, self.decoders, strict=True)
        ]
