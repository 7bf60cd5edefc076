"""Workers of one role, laid out so that placing a prompt need not visit them one by one."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from ..wire.pages import PAGE_TOKENS
from .figures import COST_FIELDS, Each, Figures, larger
from .link import Link


class Pool:
    """It is made anew when any worker's state, id or group changes. Each worker is in one pool."""

    def __init__(self, links: Sequence[Link]) -> None:
        self.links = links
        self.places = {link.report.id: place for place, link in enumerate(links)}
        self.ready = sum(link.ready for link in links)
        # The longest sequence that each will take: none unless it is ready.
        lengths = [link.report.max_model_len * link.ready for link in links]
        self._lengths, self.longest = np.array(lengths), max(lengths, default=0)
        self._shortest = min(lengths, default=0)
        self.formats = {link.load.kv_format: link for link in links}  # a worker of each
        self._caching = dict.fromkeys(self.formats, 0)  # the bits of those that cache
        self._table = np.zeros((len(Figures._fields), len(links)))
        self._figures = Figures._make(self._table)
        for place, link in enumerate(links):
            link.load.write_to(self._table[:, place])
            self._caching[link.load.kv_format] |= link.cache.bit * link.report.prefix_caching
        self._bits = np.array([link.cache.bit.bit_length() - 1 for link in links], int)
        self._bytes = int(self._bits.max(initial=0)) // 8 + 1
        self._firsts = None  # of each one's group
        if any(len(link.group) > 1 for link in links):
            self._firsts = np.array([self.places[link.group[0].report.id] for link in links])

    def takes(self, tokens: int) -> Each:
        if tokens <= self._shortest or tokens > self.longest:
            return tokens <= self._shortest
        return self._lengths >= tokens

    def figures(self) -> Figures:
        """Valid until a worker's load next changes."""
        figures = (
            self._figures if len(self.links) > 1 else Figures._make(self._table[:, 0].tolist())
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
        if len(self.links) == 1:
            return max([pages for _, pages in found], default=0) * PAGE_TOKENS
        if not (found := [pair for pair in found if pair[1]]):
            return np.zeros(len(self.links))
        packed = b"".join([workers.to_bytes(self._bytes, "little") for workers, _ in found])
        is_in = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
        tokens = np.array([[float(pages * PAGE_TOKENS)] for _, pages in found])
        return np.maximum.reduce(is_in.reshape(len(found), -1) * tokens).take(self._bits)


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
