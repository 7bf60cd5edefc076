"""Chooses the rates that a sweep tries."""

import math
from collections.abc import Sequence

FIRST_RATE = 1.0
STEP_SECONDS = 20.0
_CLOSE_ENOUGH = 1.1


def next_rate(tried: Sequence[tuple[float, bool]]) -> float | None:
    """Double or halve until one rate passes and one fails, then bisect. None ends the search."""
    passing = max((rate for rate, passed in tried if passed), default=None)
    failing = min((rate for rate, passed in tried if not passed), default=None)
    if failing is None:
        return passing and passing * 2
    if passing is None:
        return failing / 2
    return None if failing <= passing * _CLOSE_ENOUGH else math.sqrt(passing * failing)
