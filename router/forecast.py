"""Predicts a request's latencies on each route, from the workers' own cost models."""

from dataclasses import dataclass

from ..wire import costs
from ..wire import worker_pb2 as pb
from .link import Link


@dataclass(frozen=True, slots=True)
class Forecast:
    ttft: float
    tpot: float  # the mean over the streams of all the decode worker's ranks, this one included
    wait: float  # the part of `ttft` that is spent behind other prompts
    compute: float  # what the prompt adds to its worker's queue


def local(decode: Link, held: int, length: int, reply_tokens: float) -> Forecast:
    """The decode worker appends the prompt in chunks beside its streams."""
    model, streams, count = _model(decode), group_streams(decode), length - held
    if streams:
        compute = costs.append_seconds(model, held, count)
        steps = costs.steps_for(model, count, compute) + 0.5  # it arrives in mid-step
        running = compute + steps * _step(decode)
    else:
        running = compute = costs.prefill_seconds(model, held, count)
    wait = _wait(decode, compute)
    # Each running stream loses the whole append once, spread over its reply.
    slowdown = streams / (streams + 1) * compute / reply_tokens
    return Forecast(wait + running, _joined_step(decode, length) + slowdown, wait, compute)


def remote(
    decode: Link, held: int, length: int, prefill: Link, prefill_held: int, history: int
) -> Forecast:
    """The prefill worker pulls the first `history` tokens, if it lacks some, and computes on."""
    model = _model(decode)
    start = max(prefill_held, history)
    compute = costs.prefill_seconds(_model(prefill), start, length - 1 - start)
    pulls = costs.pull_seconds(_model(prefill), history - prefill_held)
    pulls += costs.pull_seconds(model, length - held)
    # It meets the decode worker in mid-step twice: to reserve its pages, and to run.
    step = _step(decode) + min(_prompt_seconds(decode), model.step_budget)
    wait, joined = _wait(prefill, compute), _joined_step(decode, length)
    return Forecast(wait + compute + pulls + step + joined, joined, wait, compute)


def pulling_beats_computing(prefill: Link, start: int, end: int) -> bool:
    """Token for token: the one extra round trip is small beside the lease that is made anyway."""
    model, count = _model(prefill), max(end - start, 1)
    return count * model.pull_seconds_per_token < costs.prefill_seconds(model, start, count)


def score(local: Forecast, remote: Forecast, ttft_weight: float, tpot_weight: float) -> float:
    """The PPD score. Above zero, the turn stays on its decode worker."""
    gain = (remote.ttft - local.ttft) / remote.ttft
    loss = (local.tpot - remote.tpot) / remote.tpot
    return ttft_weight * gain - tpot_weight * loss


def lone_step(decode: Link, length: int) -> float:
    return max(costs.stream_seconds(_model(decode), 1, length), 1e-6)


def group_streams(worker: Link) -> int:
    """The streams that an append there slows: expert-parallel ranks step together."""
    return sum(rank.load.streams for rank in worker.group)


def _model(worker: Link) -> pb.Costs:
    """A group's ranks time the same steps, so whatever differs between their fits is noise."""
    return worker.group[0].report.costs


def _step(decode: Link, more_streams: int = 0, more_context: int = 0) -> float:
    ranks = []
    for rank in decode.group:
        streams, context = rank.load.streams, rank.load.context
        if rank is decode:
            streams, context = streams + more_streams, context + more_context
        ranks.append(costs.Work(streams, context, context, streams))
    work = costs.Work.of_group(ranks)
    return costs.step_seconds(_model(decode), work) if work.tokens else 0.0


def _joined_step(decode: Link, length: int) -> float:
    return max(_step(decode, 1, length), 1e-6)


def _prompt_seconds(worker: Link) -> float:
    return sum(rank.load.prompt_seconds for rank in worker.group)


def _wait(worker: Link, compute: float) -> float:
    """Shorter prompts go first, so only those and the step under way are waited for."""
    step = _model(worker).step_budget * (1 if group_streams(worker) else costs.IDLE_BUDGET_FACTOR)
    return min(_prompt_seconds(worker), step / 2 + worker.load.prompts * compute)
