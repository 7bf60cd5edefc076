"""Workers of one role, laid out so that placing a prompt need not visit them one by one."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from ..wire.pages import PAGE_TOKENS
from .figures import COST_FIELDS, ROW, Each, Figures, larger
from .link import Link


class Pool:
    """It is made anew when any worker's state, id or group changes. Each worker is in one pool."""

    def __init__(self, links: Sequence[Link]) -> None:
        self.links = links
        self.places = {link.report.id: place for place, link in enumerate(links)}
        self.ready = sum(link.ready for link in links)
        self.longest = max((link.report.max_model_len for link in links if link.ready), default=0)
        self.is_ready: Each = self.ready == len(links) or np.array([x.ready for x in links])
        self.formats = {link.load.kv_format: link for link in links}  # a worker of each
        self._caching = dict.fromkeys(self.formats, 0)  # the bits of those that cache
        self._table = bytearray(ROW.size * len(links))
        for place, link in enumerate(links):
            link.load.write_to(memoryview(self._table)[place * ROW.size :])
            self._caching[link.load.kv_format] |= link.cache.bit * link.report.prefix_caching
        self._bits = np.array([link.cache.bit.bit_length() - 1 for link in links], int)
        self._bytes = int(self._bits.max(initial=0)) // 8 + 1
        self._firsts = None  # of each one's group
        if any(len(link.group) > 1 for link in links):
            self._firsts = np.array([self.places[link.group[0].report.id] for link in links])

    def figures(self) -> Figures:
        if len(self.links) == 1:
            figures = Figures._make(ROW.unpack(self._table))
        else:
            figures = Figures._make(
                np.frombuffer(self._table).reshape(len(self.links), -1).T.copy()
            )
        seconds = larger(figures.prompt_seconds, figures.busy_until - time.monotonic())
        figures = figures._replace(prompt_seconds=seconds)
        return figures if self._firsts is None else _in_groups(figures, self._firsts)

    def held(self, chain_for: Callable[[Link], Sequence[bytes]]) -> Each:
        """The tokens that each has in full pages."""
        found = []
        for kv_format, link in self.formats.items():
            if workers := self._caching[kv_format]:
                found += link.cache.index.held(chain_for(link), workers)
        found.sort(key=lambda pair: pair[1])
        if len(self.links) == 1:
            return found[-1][1] * PAGE_TOKENS if found else 0
        by_bit = np.zeros(8 * self._bytes)
        for workers, pages in found:
            if pages and workers.bit_count() == 1:
                by_bit[workers.bit_length() - 1] = pages * PAGE_TOKENS
            elif pages:
                packed = np.frombuffer(workers.to_bytes(self._bytes, "little"), np.uint8)
                by_bit[np.unpackbits(packed, bitorder="little").view(bool)] = pages * PAGE_TOKENS
        return by_bit[self._bits]


def _in_groups(figures: Figures, firsts: Each) -> Figures:
    def over_group(combine: np.ufunc, values: Each) -> Each:
        combined = np.zeros(len(firsts))
        combine.at(combined, firsts, values)
        return combined[firsts]

    # A group's ranks time the same steps, so whatever differs between their fits is noise.
    costs = [values[firsts] for values in figures[:COST_FIELDS]]
    return Figures._make([*costs, *figures[COST_FIELDS:]])._replace(
        prompt_seconds=over_group(np.add, figures.prompt_seconds),
        group_streams=over_group(np.add, figures.streams),
        most_streams=over_group(np.maximum, figures.streams),
        most_context=over_group(np.maximum, figures.context),
    )
