"""Chooses the decode worker for a prompt, and where the tokens that it lacks are computed."""

import logging
from dataclasses import replace
from functools import lru_cache

from ..wire import worker_pb2 as pb
from ..wire.pages import format_difference
from ..wire.settings import RouterSettings
from . import forecast
from .cluster import Cluster, NoDecodeWorker
from .link import Link
from .placement import Placement, Route
from .turns import Turn, Turns

log = logging.getLogger(__name__)

# A conversation leaves its worker only for a gain that is clearly more than the forecasts' noise.
_MOVE_FACTOR, _MOVE_SECONDS = 1.5, 0.25
_FIT_NOISE = 1.3
# A first turn stops waiting for the prefill pool at this many times its local TTFT.
_BACKED_UP_FACTOR, _BACKED_UP_SECONDS = 2.0, 1.0


class Placer:
    def __init__(self, cluster: Cluster, settings: RouterSettings) -> None:
        self._cluster, self._settings = cluster, settings
        self._turns = Turns()

    async def recognise(self, turn: Turn) -> None:
        """Before `place`, for a prompt that may continue what another router served."""
        if decoders := self._cluster.lending_decoders():
            await self._turns.learn(turn, decoders)

    def place(self, start: pb.Start, turn: Turn, use_prefill: bool = True) -> Placement:
        """Fills in the addresses of `start`. Raises NoDecodeWorker."""
        decoders = self._cluster.ready_decoders()
        sampling, longest = start.sampling, len(start.prompt) + start.sampling.max_tokens
        if start.flexible:  # it is all that the roomiest worker allows, and half of that will do
            longest -= min(sampling.max_tokens // 2, sampling.max_tokens - sampling.min_tokens)
        for resumed in start.resumed:
            if resumed.generated:
                longest = max(longest, len(start.prompt) + len(resumed.generated) + 1)
        fitting = [link for link in decoders if link.report.max_model_len >= longest]
        if not fitting:
            raise NoDecodeWorker(f"no ready decode worker holds {longest} tokens")
        lenders = self._cluster.lending_decoders()
        self._turns.begin(turn, lenders)
        holder = max(fitting, key=turn.held)
        # It may be draining, or too small for the turn, and still have the history.
        lender = max([holder, *lenders], key=turn.held) if turn.is_later else holder
        # Logprobs of the prompt need its logits, which only decode workers make.
        prefills = self._cluster.prefill if use_prefill and not sampling.prompt_logprobs else []
        routes = (self._route(turn, link, holder, lender, prefills) for link in fitting)
        best = min(filter(None, routes), key=lambda route: self._cost(turn, route, holder))
        room = best.decode.report.max_model_len - len(start.prompt)
        sampling.max_tokens = min(sampling.max_tokens, room)
        return Placement(best, start, turn, self._turns)

    def _route(
        self, turn: Turn, decode: Link, holder: Link, lender: Link, prefills: list[Link]
    ) -> Route | None:
        # History on a worker that cannot take the turn is pulled straight from it.
        borrows = lender is not holder and lender.report.format == decode.report.format
        held, length = turn.held(lender if borrows else decode), len(turn.prompt)
        local = forecast.local(decode, held, length, self._turns.reply_tokens)
        here = Route(decode, None, lender if borrows else None, turn.chain(decode), local, None)
        source = lender if turn.is_later and turn.held(decode) < turn.held(lender) else decode
        remotes = [
            _through(here, turn, prefill, source)
            for prefill in prefills
            if _can_serve(prefill, decode, length)
        ]
        there = min(remotes, key=_remote_cost, default=None)
        if _moves(turn, decode, holder) and not borrows:
            # Only with its history: no token is computed twice for the sake of balance.
            if there is None or there.prefill is None or self._settings.routing == "local":
                return None
            return there if there.history or turn.held(there.prefill) >= turn.held(holder) else None
        if there is None:
            return here
        return replace(here, remote=there.remote) if self._stays(turn, held, there) else there

    def _stays(self, turn: Turn, held: int, there: Route) -> bool:
        routing, local, remote = self._settings.routing, there.local, there.forecast
        if routing == "pd":
            return False
        if routing == "local" and turn.is_later:
            return True
        weights = (self._settings.ttft_weight, self._settings.tpot_weight)
        if not forecast.group_streams(there.decode):
            # Here an append slows nobody, so it leaves only for a gain that cannot be fit noise.
            margin = max(local.ttft * (1 - 1 / _FIT_NOISE), there.decode.report.costs.step_budget)
            local = replace(local, ttft=max(local.ttft - margin, 0))
        favours_local = forecast.score(local, remote, *weights) > 0
        # A template's opening, which every prompt shares, is not a first turn's history.
        has_history = held > 0 if turn.is_later else 2 * held >= len(turn.prompt)
        backed_up = remote.wait > max(_BACKED_UP_FACTOR * local.ttft, _BACKED_UP_SECONDS)
        return favours_local and (backed_up or (has_history and routing == "ppd"))

    def _cost(self, turn: Turn, route: Route, holder: Link) -> tuple[float, float]:
        """The predicted time to the end of a typical reply. Ties go to the longest unused."""
        decode, held = route.decode, turn.held(route.decode)
        kv, needed = decode.report.kv, len(turn.prompt) - held
        # Only the slowdown is compared: over a whole reply, the noise between two workers' fits
        # would outweigh their caches.
        pace = forecast.lone_step(holder, len(turn.prompt)) / forecast.lone_step(
            decode, len(turn.prompt)
        )
        reply = route.forecast.tpot * pace * self._turns.reply_tokens
        # Without room it waits for a reply to end, or breaks a pin.
        seconds = route.forecast.ttft + reply * (2 if needed > kv.free + kv.cached else 1)
        if _moves(turn, decode, holder):
            seconds = seconds * _MOVE_FACTOR + _MOVE_SECONDS
        return seconds, decode.load.last_used


def _moves(turn: Turn, decode: Link, holder: Link) -> bool:
    """An assistant message alone makes no conversation: it may be an example that all share."""
    return turn.known > 0 and turn.held(decode) < turn.held(holder)


def _through(here: Route, turn: Turn, prefill: Link, source: Link) -> Route:
    prefill_held, history = turn.held(prefill), turn.held(source)
    pulls = (
        history > prefill_held
        and prefill.report.format == source.report.format
        and forecast.pulling_beats_computing(prefill, prefill_held, history)
    )
    remote = forecast.remote(
        here.decode,
        turn.held(here.decode),
        len(turn.prompt),
        prefill,
        prefill_held,
        history * pulls,
    )
    return replace(here, prefill=prefill, history=source if pulls else None, remote=remote)


def _remote_cost(route: Route) -> tuple[float, float]:
    return route.forecast.ttft, route.prefill.load.last_used if route.prefill else 0.0


def _can_serve(prefill: Link, decode: Link, prompt: int) -> bool:
    if not prefill.ready or prefill.report.max_model_len < prompt - 1:
        return False
    if decode.load.avoids(prefill.report.id):
        return False
    if prefill.report.format == decode.report.format:
        return True
    difference = format_difference(prefill.report.format, decode.report.format)
    _warn_once(f"{prefill.report.id} and {decode.report.id} are not paired: {difference}")
    return False


@lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    log.warning("%s", message)
