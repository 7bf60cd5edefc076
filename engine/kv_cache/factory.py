"""Chooses the KV cache manager that a model's layers need."""

from collections.abc import Callable

from ..cache_groups import CacheGroups
from .manager import KVCacheManager
from .recurrent import RecurrentKVCacheManager
from .windows import WindowedKVCacheManager


def new_kv_cache(
    groups: CacheGroups,
    pages: int,
    step_tokens: int,
    prefix_caching: bool = True,
    on_release: Callable[[], None] = lambda: None,
    state_pages: int = 0,
) -> KVCacheManager:
    """`pages` are all of the runner's, and `state_pages` those of one block of recurrent state."""
    if state_pages:
        return RecurrentKVCacheManager(state_pages, pages - state_pages, prefix_caching, on_release)
    if groups.count > 1:
        return WindowedKVCacheManager(groups, pages, step_tokens, prefix_caching, on_release)
    return KVCacheManager(pages, prefix_caching, on_release)
