"""Times one request's tokens."""

from .metrics import RouterMetrics
from .placement import Placement


class Meter:
    def __init__(self, metrics: RouterMetrics, arrived: float) -> None:
        self.ttft: float | None = None  # of the prompt that answered first
        self._metrics, self._arrived = metrics, arrived
        self._latest: dict[int, float] = {}  # by choice

    def prompt_answered(
        self, at: float, placement: Placement, route: str, tokens: int, reused: int
    ) -> None:
        metrics, labels = self._metrics, (route, "later" if placement.is_later else "first")
        if self.ttft is None:
            self.ttft = at - self._arrived
        metrics.first_token.labels(*labels).observe(at - self._arrived)
        metrics.prompt_tokens.labels(*labels).inc(tokens)
        metrics.reused_tokens.labels(*labels).inc(reused)
        # After a failed pull, the forecast was for another route.
        as_placed = (route == "remote") == (placement.route.prefill is not None)
        if as_placed and (forecast := placement.route.forecast.ttft) > 0:
            metrics.forecast.labels(route).observe((at - placement.at) / forecast)

    def tokens_came(self, at: float, choice: int, count: int) -> None:
        self._metrics.tokens.add(
            count, at - self._latest[choice] if choice in self._latest else None
        )
        self._latest[choice] = at

    def finished(self) -> None:
        self._metrics.latency.observe(max(self._latest.values()) - self._arrived)
