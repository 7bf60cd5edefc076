"""One prompt's place in the cluster, from the decision until its last choice has ended."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from ..wire import worker_pb2 as pb
from ..wire.pages import PAGE_TOKENS, extend_chain
from .forecast import Forecast
from .link import Link
from .turns import Turn, Turns


@dataclass(frozen=True)
class Route:
    decode: Link
    prefill: Link | None
    history: Link | None  # where the worker that computes the prompt pulls from
    chain: list[bytes]  # hashed for this decode worker's KV format
    local: Forecast
    remote: Forecast | None

    @property
    def forecast(self) -> Forecast:
        return self.remote if self.prefill and self.remote else self.local


class Placement:
    """It counts as load on its workers, and its prompt as cached there, until it is released."""

    def __init__(self, route: Route, start: pb.Start, turn: Turn, turns: Turns) -> None:
        self.route, self.at = route, time.monotonic()
        self.is_later = turn.is_later
        self._turn, self._turns = turn, turns
        self._streams = (len(start.resumed) or start.choices, len(turn.prompt))
        computing = route.prefill or route.decode
        self._decode_load, self._prompt_load = route.decode.load, computing.load
        caches = {route.decode.cache, computing.cache}
        self._expected = {cache: cache.expect(route.chain) for cache in caches}
        self._computing, self._pull_failed = True, False
        self._prefill_id = route.prefill.report.id if route.prefill else ""
        # A decode worker lends its cache by the same call as a prefill worker.
        lenders = [link.address for link in (route.prefill, route.history) if link]
        start.prefill_address, start.history_address = [*lenders, "", ""][:2]
        self._decode_load.add_streams(*self._streams)
        self._prompt_load.add_prompt(route.forecast.compute)

    def prompt_computed(self, pull_failed: bool) -> None:
        if self._computing:
            self._computing, self._pull_failed = False, pull_failed
            if pull_failed:
                self._decode_load.avoid(self._prefill_id)
            self._prompt_load.remove_prompt(self.route.forecast.compute, computed=True)
            for expected in self._expected.values():
                expected.computed()

    def finish(self, prompt: Sequence[int], reply: Sequence[int]) -> pb.Record:
        """Index a finished choice. Returns the note that tells other routers of it."""
        tokens = [*prompt, *reply[:-1]]  # the last was sampled but never computed
        # A resumed turn's chains run on into the reply of one choice, which may be another.
        shared = len(prompt) // PAGE_TOKENS + 1
        decode = self.route.decode
        chain = extend_chain(self.route.chain[:shared], tokens)
        decode.cache.expect(chain).computed()
        if self._turn.own_chain is not self.route.chain:
            chain = extend_chain(self._turn.own_chain[:shared], tokens)
        return self._turns.finish(chain, tokens, len(reply), decode.report.id)

    def release(self) -> None:
        if self._computing:
            self._prompt_load.remove_prompt(self.route.forecast.compute, computed=False)
            for cache, expected in self._expected.items():  # its pages will come now or never
                cache.withdraw(expected)
        self._decode_load.remove_streams(*self._streams)

    def explain(self, cached_tokens: int) -> str:
        """For the log: what was predicted, and why history was not reused."""
        route, turn = self.route, self._turn
        forecasts = (("local", route.local), ("remote", route.remote))
        text = "predicted TTFT/TPOT ms " + ", ".join(
            f"{name} {forecast.ttft * 1000:.0f}/{forecast.tpot * 1000:.1f}"
            for name, forecast in forecasts
            if forecast
        )
        if self._pull_failed:
            text += f"; the pull from {self._prefill_id} failed"
        if not turn.is_later or cached_tokens >= (turn.known or len(turn.prompt) - 1):
            return text
        if not route.decode.report.prefix_caching:
            return f"{text}; miss: prefix caching is off"
        if not turn.known:
            return f"{text}; miss: diverged at token {cached_tokens}"
        cause = (
            "recomputed" if route.prefill and not route.history and turn.still_held else "evicted"
        )
        return f"{text}; miss: {cause} from token {cached_tokens} of {turn.known}"
