"""Finds, for each decode worker, the prefill worker that would serve it soonest."""

import logging
import math
import time
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from ..wire.pages import format_difference
from . import forecast
from .figures import Each, cheapest, entry, highest, where
from .holding import Holding
from .pool import Pool
from .turns import Turn

log = logging.getLogger(__name__)


class PrefillChoice(NamedTuple):
    found: Each  # where it is not, the other fields mean nothing
    place: Each  # among the prefill workers
    held: Each
    forecast: forecast.Prefill


def choose_prefill(turn: Turn, prefills: Pool, holding: Holding) -> PrefillChoice:
    """Decode workers that look the same from the prefill pool, as most do, share a row."""
    decoders, histories = holding.decoders, holding.histories()
    kinds, now = histories, time.monotonic()
    is_avoiding = highest(holding.pool.avoids_until) > now
    if is_avoiding or len(decoders.formats) > 1:
        kinds = _kinds(holding, histories, holding.pool.avoids_until > now)
    examples, row = _rows(kinds)

    def by_row(values: Each) -> Each:
        return entry(values, examples[0]) if len(examples) == 1 else _column(values, examples)

    pool, held, length = prefills.figures(), turn.held(prefills), len(turn.prompt)
    can_serve = prefills.takes(length - 1)
    if len(decoders.formats | prefills.formats) > 1:
        can_serve = can_serve & (pool.kv_format == by_row(holding.pool.kv_format))
        _warn_of_formats(prefills, decoders)
    if is_avoiding:
        is_paired = np.ones((len(examples), len(prefills.links)), bool)
        for number, example in enumerate(examples):
            for prefill_id in prefills.places.keys() & decoders.links[example].load.avoided():
                is_paired[number, prefills.places[prefill_id]] = False
        can_serve = can_serve & is_paired
    through = forecast.prefill(pool, held, by_row(histories), length)
    costs = where(can_serve, through.seconds, math.inf)
    place = entry(cheapest(costs, pool), row)

    def chosen(values: Each) -> Each:
        is_table = isinstance(values, np.ndarray) and values.ndim == 2
        return values[row, place] if is_table else entry(values, place)

    return PrefillChoice(
        chosen(can_serve), place, chosen(held), forecast.Prefill._make(map(chosen, through))
    )


def _kinds(holding: Holding, histories: Each, avoids: Each) -> Each:
    """A number that two decode workers share only if all of the prefill pool serves them alike."""
    formats = np.searchsorted(sorted(holding.decoders.formats), holding.pool.kv_format)
    kinds = histories * len(holding.decoders.formats) + formats
    return np.where(avoids, -1 - np.arange(len(holding.decoders.links)), kinds)


def _rows(kinds: Each) -> tuple[list[int], Each]:
    """A decode worker of each kind, and the kind of each."""
    if not isinstance(kinds, np.ndarray):
        return [0], 0
    examples = dict(zip(kinds.tolist(), range(len(kinds)), strict=True))
    ordered = sorted(examples)
    row = np.array(ordered).searchsorted(kinds) if len(ordered) > 1 else 0
    return [examples[kind] for kind in ordered], row


def _column(values: Each, places: list[int]) -> Each:
    return values[places, None] if isinstance(values, np.ndarray) else values


def _warn_of_formats(prefills: Pool, decoders: Pool) -> None:
    for prefill, decode in product(prefills.formats.values(), decoders.formats.values()):
        if difference := format_difference(prefill.report.format, decode.report.format):
            _warn_once(f"{prefill.report.id} and {decode.report.id} are not paired: {difference}")


@lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    log.warning("%s", message)
