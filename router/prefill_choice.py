"""Finds, for each decode worker, the prefill worker that would serve it soonest."""

import logging
import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from ..wire.pages import format_difference
from . import forecast
from .figures import Each, cheapest, each, entry, figures_of, where
from .link import Link
from .turns import Turn

log = logging.getLogger(__name__)


class PrefillChoice(NamedTuple):
    found: Each  # where it is not, the other fields mean nothing
    place: Each  # among the prefill workers
    held: Each
    forecast: forecast.Prefill


def choose_prefill(
    turn: Turn, prefills: Sequence[Link], decoders: Sequence[Link], histories: Sequence[int]
) -> PrefillChoice:
    """`histories` has, for each decode worker, how many tokens its prefill worker could pull.

    Decode workers that look the same from the prefill pool, as most do, share one row of forecasts.
    """
    rows: dict[tuple[int, int, frozenset[str]], int] = {}
    row_of = [
        rows.setdefault((history, link.load.kv_format, link.load.avoided()), len(rows))
        for history, link in zip(histories, decoders, strict=True)
    ]
    offered, formats, avoided = zip(*rows, strict=True)
    pool, held, length = figures_of(prefills), each(turn.held(prefills)), len(turn.prompt)
    can_serve = (pool.kv_format == _column(formats)) & (pool.max_model_len >= length - 1)
    if any(avoided):
        ids = [link.report.id for link in prefills]
        can_serve = can_serve & np.array([[id_ not in them for id_ in ids] for them in avoided])
    if len({*formats, *[link.load.kv_format for link in prefills]}) > 1:
        _warn_of_formats(prefills, decoders)
    through = forecast.prefill(pool, held, _column(offered), length)
    costs = where(can_serve, through.seconds, math.inf)
    row = np.array(row_of) if len(rows) > 1 else 0
    place = entry(cheapest(costs, pool), row)

    def chosen(values: Each) -> Each:
        is_table = isinstance(values, np.ndarray) and values.ndim == 2
        return values[row, place] if is_table else entry(values, place)

    return PrefillChoice(
        chosen(can_serve), place, chosen(held), forecast.Prefill._make(map(chosen, through))
    )


def _column(values: Sequence[float]) -> Each:
    return values[0] if len(values) == 1 else np.array(values, float)[:, None]


def _warn_of_formats(prefills: Sequence[Link], decoders: Sequence[Link]) -> None:
    """One worker of each format speaks for it."""
    first, second = ({link.load.kv_format: link for link in pool} for pool in (prefills, decoders))
    for prefill, decode in product(first.values(), second.values()):
        if difference := format_difference(prefill.report.format, decode.report.format):
            _warn_once(f"{prefill.report.id} and {decode.report.id} are not paired: {difference}")


@lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    log.warning("%s", message)
