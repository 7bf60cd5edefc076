"""How a model's layers share KV pages. It needs no torch, so that a pool can be sized early."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ..wire.pages import PAGE_TOKENS, pages_for

# Kept before a window, so that a sequence can be resumed a little before its end: a worker runs
# on past a stop string, and a template may rewrite the end of a prompt.
_SLACK_PAGES = 8
_MOST_GROUPS_WITHOUT_FULL = 8


@dataclass(frozen=True)
class CacheGroups:
    """Layers in groups of one size, so that all pages are alike and come from one pool.

    Group 0 keeps every token, and has all the layers with full attention. The other groups keep
    only a window. If no layer is full, group 0 has a few windowed ones, since its pages are what
    the prefix cache indexes.
    """

    places: tuple[tuple[int, int], ...]  # each layer's group, and its index within a page
    layers_per_page: int
    window: int  # the longest

    @classmethod
    def of(cls, windows: Sequence[int | None]) -> Self:
        """`windows` has each layer's. Too few windowed layers to fill a group are kept whole."""
        count, full = len(windows), windows.count(None)
        size = count if 2 * full > count else full or math.ceil(count / _MOST_GROUPS_WITHOUT_FULL)
        order = sorted(range(count), key=lambda index: size < count and windows[index] is not None)
        places = tuple(divmod(order.index(layer), size) for layer in range(count))
        return cls(places, size, max(window or 0 for window in windows))

    @property
    def count(self) -> int:
        return math.ceil(len(self.places) / self.layers_per_page)

    @property
    def needed_behind(self) -> int:
        """The pages before a page boundary that the token after it attends to."""
        return pages_for(self.window - 1)

    @property
    def kept_behind(self) -> int:
        return self.needed_behind + _SLACK_PAGES

    def kept_ahead(self, step_tokens: int) -> int:
        """Pages for two steps in flight, or for a window that is pulled from another worker."""
        return max(pages_for(2 * step_tokens), self.kept_behind) + 2

    def longest(self, kv_tokens: int, step_tokens: int) -> int:
        """The longest sequence in a pool that could hold `kv_tokens` tokens of every layer."""
        return max(kv_tokens, kv_tokens * self.count - self._window_tokens(step_tokens))

    def kv_tokens_for(self, length: int, step_tokens: int) -> int:
        """The inverse of `longest`."""
        return min(length, math.ceil((length + self._window_tokens(step_tokens)) / self.count))

    def _window_tokens(self, step_tokens: int) -> int:
        """The most that a sequence has in the other groups. A failed pull leaves one window."""
        pages = 2 * self.kept_behind + 1 + self.kept_ahead(step_tokens)
        return (self.count - 1) * pages * PAGE_TOKENS
