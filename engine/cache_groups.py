"""How a model's layers share the pool's pages. It needs no torch, so a pool is sized early."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from ..common.errors import StartupError
from ..wire.pages import PAGE_TOKENS, pages_for

# Kept before a window, so that a sequence can be resumed a little before its end: a worker runs
# on past a stop string, and a template may rewrite the end of a prompt.
_SLACK_PAGES = 8
_MOST_GROUPS_WITHOUT_FULL = 8
# The most state blocks that one sequence needs at once: one to resume from, and two to take turns.
SEQUENCE_BLOCKS = 3


@dataclass(frozen=True)
class CacheGroups:
    """Layers in groups of one size, so that all pages are alike and come from one pool.

    Group 0 keeps every token, and has all the layers with full attention. The other groups keep
    only a window. If no layer is full, group 0 has a few windowed ones, since its pages are what
    the prefix cache indexes.
    """

    places: tuple[tuple[int, int], ...]  # each attention layer's group, and its index in a page
    layers_per_page: int  # of the size of group 0's
    window: int  # the longest

    @classmethod
    def of(cls, windows: Sequence[int | None], full_size: int = 1, window_size: int = 1) -> Self:
        """`windows` has each layer's, and the sizes are of one full and one windowed layer's KV.

        If those are equal, too few windowed layers to fill a group are kept whole.
        """
        count, full = len(windows), windows.count(None)
        size = count if 2 * full > count else full or math.ceil(count / _MOST_GROUPS_WITHOUT_FULL)
        first = others = size  # the layers in group 0, and in each other group
        if full_size != window_size:
            first, size = full, max(full, math.ceil(window_size / full_size))
            others = size * full_size // window_size
        order = sorted(range(count), key=lambda index: first < count and windows[index] is not None)
        ranks = (order.index(layer) for layer in range(count))
        places = ((0, n) if n < first else divmod(n - first + others, others) for n in ranks)
        return cls(tuple(places), size, max(window or 0 for window in windows))

    @property
    def count(self) -> int:
        return 1 + max(group for group, _ in self.places)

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


class StateLayout(NamedTuple):
    """Where the parts of one recurrent layer start in its stretch of a state block, in floats.

    A block belongs to one page of tokens. It has the state before that page, and a log of what
    each of the page's tokens added. So it gives the state after any of them, and a step never
    overwrites what it reads. The layers follow one another, in fp32, over the block's pages.
    """

    # The state is first, as [heads, key_dim, value_dim].
    keys: int  # [tokens, key heads, key_dim]
    updates: int  # [heads, tokens, value_dim]
    decays: int  # [heads, tokens]: the log of the decay since the page's start
    inputs: int  # [conv_size - 1 + tokens, qkv_size]: of the convolution, from before the page on
    size: int
    row: int  # value_dim. No row of the state is split between two pages.

    @classmethod
    def of(
        cls, heads: int, key_dim: int, value_dim: int, keys_size: int, qkv_size: int, conv_size: int
    ) -> Self:
        keys = heads * key_dim * value_dim
        updates = keys + PAGE_TOKENS * keys_size
        decays = updates + heads * PAGE_TOKENS * value_dim
        inputs = decays + heads * PAGE_TOKENS
        rows = math.ceil((inputs + (conv_size - 1 + PAGE_TOKENS) * qkv_size) / value_dim)
        return cls(keys, updates, decays, inputs, rows * value_dim, value_dim)

    def page_floats(self, page_bytes: int) -> int:
        """How much of each page is used."""
        if page_bytes < 4 * self.row:
            raise StartupError(f"a KV page of {page_bytes} bytes is too small for recurrent state")
        return page_bytes // 4 // self.row * self.row

    def pages(self, layers: int, page_bytes: int) -> int:
        return math.ceil(layers * self.size / self.page_floats(page_bytes))
