"""Which decode workers can take a turn, and where its history is."""

from .cluster import NoDecodeWorker
from .figures import Each, entry, highest, place_of_highest, where
from .link import Link
from .pool import Pool
from .turns import Turn


class Holding:
    def __init__(self, turn: Turn, decoders: Pool, held: Each, longest: int) -> None:
        """Each worker has `held` of the turn's tokens, and must have room for `longest`."""
        self.decoders, self.held, self._is_later = decoders, held, turn.is_later
        self.pool = pool = decoders.figures()
        if longest > decoders.longest:
            raise NoDecodeWorker(f"no ready decode worker holds {longest} tokens")
        self.fits = decoders.takes(longest)
        self.holder = place_of_highest(where(self.fits, held, -1))
        self.most = self._lent = float(entry(held, self.holder))
        self.lender = decoders.links[self.holder]
        self.borrows: Each = False
        # A worker may be draining, or too small for the turn, and still have the history.
        if turn.is_later and highest(held) > self.most:
            self.lender, self._lent = decoders.links[place_of_highest(held)], highest(held)
            # It is then pulled straight from there.
            self.borrows = pool.kv_format == self.lender.load.kv_format
        self.usable = where(self.borrows, self._lent, held)
        # An assistant message alone makes no conversation: it may be an example that all share.
        self.moves: Each = turn.known > 0 and held < self.most
        self.needs_prefill = where(self.borrows, False, self.moves)

    def source(self, place: int) -> Link:
        """Where a prefill worker would pull history from, for this decode worker."""
        is_behind = self._is_later and entry(self.held, place) < self._lent
        return self.lender if is_behind else self.decoders.links[place]

    def histories(self) -> Each:
        """How many tokens each decode worker's source has, in a format that it can use."""
        if not self._is_later:
            return self.held
        if len(self.decoders.formats) == 1:
            return self._lent
        can_use = (self.held == self._lent) | (self.pool.kv_format == self.lender.load.kv_format)
        return self._lent * can_use
