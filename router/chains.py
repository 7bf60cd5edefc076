"""Hashes a prompt's pages, and remembers them, so that a later turn hashes only its end."""

from array import array
from collections.abc import Sequence
from functools import lru_cache

from ..wire.pages import PAGE_TOKENS, extend_chain

_BLOCK_TOKENS = 64 * PAGE_TOKENS
_MOST_BLOCKS = 4096  # of 9 kB each


def chain_of(root: bytes, tokens: Sequence[int]) -> list[bytes]:
    """What `extend_chain([root], tokens)` gives."""
    chain, packed = [root], array("I", tokens)
    for end in range(_BLOCK_TOKENS, len(tokens) + 1, _BLOCK_TOKENS):
        chain += _block(chain[-1], packed[end - _BLOCK_TOKENS : end].tobytes())
    return extend_chain(chain, tokens)


@lru_cache(_MOST_BLOCKS)
def _block(parent: bytes, tokens: bytes) -> tuple[bytes, ...]:
    """The parent goes back to the root, so nothing is shared between salts."""
    return tuple(extend_chain([parent], array("I", tokens))[1:])
