"""Percentiles of any number of samples, in bounded memory."""

import math
from array import array
from collections.abc import Iterable

import numpy as np

from .result import Statistics

EXACT_SAMPLES = 20_000
# Past that, samples are counted in buckets 0.1% wide. The mean and the extremes stay exact.
_GROWTH = math.log(1.001)
_SMALLEST = 1e-3
_BUCKETS = math.ceil(math.log(1e9 / _SMALLEST) / _GROWTH)
_SHARES = np.linspace(0, 1, 101)


class Distribution:
    def __init__(self) -> None:
        self._samples = array("d")
        self._buckets: np.ndarray | None = None
        self._sum = 0.0
        self._least = math.inf
        self._most = -math.inf

    def add(self, value: float | None) -> None:
        if value is not None:
            self.extend((value,))

    def extend(self, values: Iterable[float]) -> None:
        self._samples.extend(values)
        if len(self._samples) > EXACT_SAMPLES:
            self._fold()

    def statistics(self) -> Statistics:
        if self._buckets is not None:
            totals = self._fold().cumsum()
            count, total = int(totals[-1]), self._sum
            buckets = np.searchsorted(totals, np.round(_SHARES * (count - 1)), side="right")
            values = np.clip(_SMALLEST * np.exp(buckets * _GROWTH), self._least, self._most)
            values[0], values[-1] = self._least, self._most
        elif self._samples:
            count, total = len(self._samples), math.fsum(self._samples)
            values = np.quantile(np.array(self._samples), _SHARES)
        else:
            return Statistics()
        percentiles = [round(float(value), 4) for value in values]
        return Statistics(
            count=count,
            mean=round(total / count, 4),
            p50=percentiles[50],
            p90=percentiles[90],
            p99=percentiles[99],
            max=percentiles[100],
            percentiles=percentiles,
        )

    def _fold(self) -> np.ndarray:
        if self._buckets is None:
            self._buckets = np.zeros(_BUCKETS, np.int64)
        samples, self._samples = np.array(self._samples), array("d")
        self._sum += float(samples.sum())
        self._least = float(samples.min(initial=self._least))
        self._most = float(samples.max(initial=self._most))
        index = np.round(np.log(np.maximum(samples, _SMALLEST) / _SMALLEST) / _GROWTH)
        self._buckets += np.bincount(np.minimum(index, _BUCKETS - 1).astype(int), None, _BUCKETS)
        return self._buckets
