"""Reads a workload through without sending it: for --dry-run, and to find bad input early."""

import itertools
from dataclasses import dataclass

from .distribution import Distribution
from .result import Skipped, Statistics
from .workload import Workload

_SAMPLE_OF_ENDLESS = 100


@dataclass(frozen=True)
class Plan:
    conversations: int
    requests: int
    prompt_tokens: Statistics
    output_tokens: Statistics
    pause_seconds: Statistics
    last_arrival: float | None
    skipped: list[Skipped]


def make_plan(workload: Workload, time_scale: float) -> Plan:
    prompts, outputs, pauses = Distribution(), Distribution(), Distribution()
    conversations = requests = 0
    last_arrival = None
    most = _SAMPLE_OF_ENDLESS if workload.endless else None
    for conversation in itertools.islice(workload.conversations(), most):
        conversations += 1
        requests += len(conversation.turns)
        last_arrival = conversation.arrival
        prompts.extend(conversation.prompt_lengths())
        outputs.extend(turn.output_tokens for turn in conversation.turns if turn.output_tokens)
        pauses.extend(turn.pause * time_scale for turn in conversation.turns[:-1])
    return Plan(
        conversations,
        requests,
        prompts.statistics(),
        outputs.statistics(),
        pauses.statistics(),
        last_arrival,
        workload.skipped,
    )
