"""The numbers that placement reads of a pool of workers, in a form to compute with all at once.

Each is an array with an entry for every worker. For a pool of one it is a plain number, since
numpy's fixed cost would then be most of a placement's. The functions here take either.
"""

import math
import struct
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from .link import Link

Each: TypeAlias = Any  # an array, or one number or truth that holds for all


class Figures(NamedTuple):
    # The cost model of wire/costs.py: the terms of a step, and then the other fields.
    step: Each
    first_token: Each
    token: Each
    attention: Each
    context_token: Each
    draw: Each
    pull_latency: Each
    pull_seconds_per_token: Each
    step_budget: Each
    max_step_tokens: Each

    max_model_len: Each
    kv_format: Each  # equal where the formats are
    room: Each  # tokens that are free or only cached
    streams: Each
    context: Each
    prompts: Each
    last_used: Each
    busy_until: Each
    # Expert-parallel ranks step together, so these are over a worker's group.
    prompt_seconds: Each
    group_streams: Each
    most_streams: Each
    most_context: Each


ROW = struct.Struct(f"{len(Figures._fields)}d")
_COST_FIELDS = Figures._fields.index("max_model_len")


def figures_of(links: Sequence["Link"]) -> Figures:
    """With each of `links` must come the rest of its group."""
    if len(links) == 1:
        pool = Figures._make(ROW.unpack(links[0].load.row))
    else:
        table = np.frombuffer(b"".join([link.load.row for link in links]))
        pool = Figures._make(table.reshape(len(links), -1).T.copy())
    seconds = larger(pool.prompt_seconds, pool.busy_until - time.monotonic())
    pool = pool._replace(prompt_seconds=seconds)
    return _in_groups(pool, links) if max([len(link.group) for link in links]) > 1 else pool


def _in_groups(pool: Figures, links: Sequence["Link"]) -> Figures:
    places = {link: place for place, link in enumerate(links)}
    first = np.array([places[link.group[0]] for link in links])

    def over_group(combine: np.ufunc, values: Each) -> Each:
        combined = np.zeros(len(links))
        combine.at(combined, first, values)
        return combined[first]

    # A group's ranks time the same steps, so whatever differs between their fits is noise.
    costs = [values[first] for values in pool[:_COST_FIELDS]]
    return Figures(*costs, *pool[_COST_FIELDS:])._replace(
        prompt_seconds=over_group(np.add, pool.prompt_seconds),
        group_streams=over_group(np.add, pool.streams),
        most_streams=over_group(np.maximum, pool.streams),
        most_context=over_group(np.maximum, pool.context),
    )


def each(values: Sequence[float]) -> Each:
    return values[0] if len(values) == 1 else np.array(values, float)


def entry(values: Each, place: Each) -> Any:
    return values[place] if isinstance(values, np.ndarray) else values


def where(condition: Each, if_so: Each, if_not: Each) -> Each:
    if isinstance(condition, np.ndarray):
        return np.where(condition, if_so, if_not)
    return if_so if condition else if_not


def larger(first: Each, second: Each) -> Each:
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.maximum(first, second)
    return first if first > second else second


def smaller(first: Each, second: Each) -> Each:
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.minimum(first, second)
    return first if first < second else second


def ceiling(values: Each) -> Each:
    return np.ceil(values) if isinstance(values, np.ndarray) else math.ceil(values)


def cheapest(costs: Each, pool: Figures) -> Each:
    """Where the least cost of each row is. Ties go to the worker that was longest unused."""
    if not isinstance(costs, np.ndarray):
        return 0
    return np.where(costs == costs.min(-1, keepdims=True), pool.last_used, np.inf).argmin(-1)
