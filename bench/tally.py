"""Adds requests up into a summary as they end, keeping none of them."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from .distribution import Distribution
from .errors import BenchError
from .result import Failure, RequestRecord, Summary

_TURNS_TOLD_APART = 50


@dataclass(frozen=True)
class Targets:
    """The latencies, in milliseconds, within which a request counts as good."""

    ttft: float = math.inf
    tpot: float = math.inf
    e2el: float = math.inf

    def met_by(self, record: RequestRecord) -> bool:
        return (
            (record.ttft_ms or 0) <= self.ttft
            and (record.tpot_ms or 0) <= self.tpot
            and record.e2el_ms <= self.e2el
        )


def parse_targets(texts: list[str]) -> Targets | None:
    limits = {}
    for item in " ".join(texts).replace(",", " ").lower().split():
        name, _, number = item.partition(":")
        try:
            limits[name] = float(number.removesuffix("ms"))
        except ValueError:
            limits[name] = 0
        if name not in ("ttft", "tpot", "e2el") or not limits[name] > 0:
            raise BenchError(f"--goodput '{item}': expected ttft:MS, tpot:MS or e2el:MS")
    return Targets(**limits) if limits else None


class _Turns:
    """What is reported apart for first turns and for later ones."""

    def __init__(self) -> None:
        self.ttft = Distribution()
        self.routes: Counter[str] = Counter()
        self.cached = 0
        # Only of replies that said what was cached: silence is not a miss.
        self.prompt = 0

    def add(self, record: RequestRecord) -> None:
        self.ttft.add(record.ttft_ms)
        if record.route is not None:
            self.routes[record.route] += 1
        if record.cached_tokens is not None:
            self.cached += record.cached_tokens
            self.prompt += record.prompt_tokens

    @property
    def hit_rate(self) -> float | None:
        return self.cached / self.prompt if self.prompt else None


class Tally:
    def __init__(self, targets: Targets | None) -> None:
        self._targets = targets
        self.requests = 0
        self.succeeded = 0
        self.abandoned = 0
        self.conversation_seconds = Distribution()
        self._failures: dict[str, Failure] = {}
        self._good = self._prompt_tokens = self._output_tokens = 0
        self._missed_calls = self._short = self._without_usage = 0
        self._tool_calls: Counter[str] = Counter()
        self._all, self._first, self._later = _Turns(), _Turns(), _Turns()
        self._by_turn: defaultdict[int, Distribution] = defaultdict(Distribution)
        self._tpot, self._itl, self._e2el = Distribution(), Distribution(), Distribution()
        self._queue, self._send_lag = Distribution(), Distribution()

    def add(self, record: RequestRecord) -> None:
        self.requests += 1
        self._queue.add(record.queue_ms)
        self._send_lag.add(record.send_lag_ms)
        if record.error is not None:
            first = Failure(count=0, example=record.error_detail or "")
            self._failures.setdefault(record.error, first).count += 1
            return
        self.succeeded += 1
        self._good += self._targets is not None and self._targets.met_by(record)
        self._prompt_tokens += record.prompt_tokens
        self._output_tokens += record.output_tokens
        self._short += record.short
        self._without_usage += not record.has_usage
        self._missed_calls += record.missed_tool_call
        if record.tool is not None and not record.missed_tool_call:
            self._tool_calls[record.tool] += 1
        self._all.add(record)
        (self._first if record.turn == 1 else self._later).add(record)
        if record.turn <= _TURNS_TOLD_APART:
            self._by_turn[record.turn].add(record.ttft_ms)
        self._tpot.add(record.tpot_ms)
        self._itl.extend(record.itl_ms)
        self._e2el.add(record.e2el_ms)

    def summary(self, seconds: float) -> Summary:
        conversations = self.conversation_seconds.statistics()
        wanted = self.requests + self.abandoned
        return Summary(
            requests=self.requests,
            succeeded=self.succeeded,
            failed=self.requests - self.succeeded,
            abandoned=self.abandoned,
            failures=self._failures,
            duration_s=seconds,
            prompt_tokens=self._prompt_tokens,
            output_tokens=self._output_tokens,
            requests_per_s=self.succeeded / seconds,
            prompt_tokens_per_s=self._prompt_tokens / seconds,
            output_tokens_per_s=self._output_tokens / seconds,
            goodput_per_s=self._good / seconds if self._targets else None,
            attainment=self._good / wanted if self._targets and wanted else None,
            conversations=conversations.count,
            conversations_per_minute=60 * conversations.count / seconds,
            cache_hit_rate=self._all.hit_rate,
            first_turn_cache_hit_rate=self._first.hit_rate,
            later_turn_cache_hit_rate=self._later.hit_rate,
            routes=self._all.routes,
            later_turn_routes=self._later.routes,
            tool_calls=self._tool_calls,
            missed_tool_calls=self._missed_calls,
            short_replies=self._short,
            replies_without_usage=self._without_usage,
            ttft_ms=self._all.ttft.statistics(),
            first_turn_ttft_ms=self._first.ttft.statistics(),
            later_turn_ttft_ms=self._later.ttft.statistics(),
            ttft_ms_by_turn={
                turn: self._by_turn[turn].statistics() for turn in sorted(self._by_turn)
            },
            tpot_ms=self._tpot.statistics(),
            itl_ms=self._itl.statistics(),
            e2el_ms=self._e2el.statistics(),
            conversation_s=conversations,
            queue_ms=self._queue.statistics(),
            send_lag_ms=self._send_lag.statistics(),
        )
