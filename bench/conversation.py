"""What a workload asks for, before any of it is sent."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

from .words import Text, count_tokens

_NORMAL_P99 = NormalDist().inv_cdf(0.99)

# What a chat template adds is unknown to a client. These cover the common ones.
_TEMPLATE_TOKENS = 64
_TEMPLATE_TOKENS_PER_TURN = 12


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    median: float
    p99: float

    def seconds(self, deviate: float) -> float:
        """A log-normal time, cut at the p99 so that one draw cannot decide a run's length."""
        spread: float = (self.p99 / self.median) ** (min(deviate, _NORMAL_P99) / _NORMAL_P99)
        return self.median * spread


@dataclass(frozen=True, slots=True)
class Call:
    """The tool that a turn should call. `deviate` places its time among that tool's times."""

    tool: Tool
    deviate: float


@dataclass(frozen=True, slots=True)
class Turn:
    text: Text
    output_tokens: int | None
    think_time: float = 0.0  # after the reply
    call: Call | None = None

    @property
    def pause(self) -> float:
        return self.call.tool.seconds(self.call.deviate) if self.call else self.think_time


@dataclass(frozen=True, slots=True)
class Conversation:
    turns: tuple[Turn, ...]
    system: Text = ""
    tools: tuple[Tool, ...] = ()
    # From a request file: sent as it is. The one turn only describes it.
    body: dict[str, Any] | None = None
    # Seconds into the run. None starts it when a closed loop has a free user.
    arrival: float | None = None
    # A trace's session arrives as separate requests; this numbers them.
    first_turn: int = 1
    # False when --max-requests cut it short, so its time says nothing.
    whole: bool = True

    def prompt_lengths(self) -> list[int]:
        """Each turn's prompt with its history, if every reply runs to its limit."""
        lengths = []
        total = count_tokens(self.system)
        for turn in self.turns:
            total += count_tokens(turn.text)
            lengths.append(total)
            total += turn.output_tokens or 0
        return lengths

    def context_needed(self) -> int:
        template = _TEMPLATE_TOKENS + _TEMPLATE_TOKENS_PER_TURN * len(self.turns)
        return self.prompt_lengths()[-1] + (self.turns[-1].output_tokens or 1) + template
