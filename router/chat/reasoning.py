"""How a model marks its reasoning, and how a request's wish for it reaches the chat template."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, get_args

from ...common.errors import RequestError
from ..text.chat_template import ChatTemplate


@dataclass(frozen=True)
class ReasoningFormat:
    """The tags around a model's reasoning, and those that it may put around its answer."""

    name: str
    opener: str
    closer: str
    answer_opener: str = ""
    answer_closer: str = ""


THINK = ReasoningFormat("think", "<think>", "</think>")
_GRANITE = ReasoningFormat("granite", "<think>", "</think>", "<response>", "</response>")
_MISTRAL = ReasoningFormat("mistral", "[THINK]", "[/THINK]")
_GEMMA4 = ReasoningFormat("gemma4", "<|channel>thought", "<channel|>")


def find_reasoning_format(template: str, added_tokens: Collection[str]) -> ReasoningFormat | None:
    if "<response></response>" in template:
        return _GRANITE
    formats = THINK, _MISTRAL, _GEMMA4
    return next((f for f in formats if f.closer in template or f.closer in added_tokens), None)


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_SWITCHES, _EFFORT = ("enable_thinking", "thinking"), "reasoning_effort"
# They may change from turn to turn without making it another conversation.
REASONING_VARIABLES = (*_SWITCHES, _EFFORT)


@dataclass(frozen=True)
class ReasoningWish:
    """What a request asks for. "adaptive" is on, unless the server's default says otherwise."""

    switch: bool | Literal["adaptive"] | None = None
    effort: Effort | None = None


@dataclass(frozen=True)
class ReasoningControl:
    """The variables by which one template switches reasoning, and the efforts that it takes."""

    switches: tuple[str, ...]
    efforts: tuple[Effort, ...]

    @classmethod
    def probe(cls, template: ChatTemplate) -> "ReasoningControl":
        now = datetime.now()

        def render(**variables: Any) -> str | None:
            try:
                return template.render([{"role": "user", "content": "Hi"}], True, variables, now)
            except RequestError:
                return None

        switches = tuple(s for s in _SWITCHES if render(**{s: True}) != render(**{s: False}))
        if _EFFORT not in template.source:
            return cls(switches, ())
        if "an_effort" in (render(**{_EFFORT: "an_effort"}) or ""):  # it prints whatever it gets
            return cls(switches, ("low", "medium", "high"))
        named = (e for e in _EFFORTS if re.search(f"['\"]{e}['\"]", template.source))
        return cls(switches, tuple(e for e in named if render(**{_EFFORT: e}) is not None))

    def variables(self, wish: ReasoningWish, defaults: dict[str, Any]) -> dict[str, Any]:
        """The server's `defaults`, overridden by what the request asks for."""
        switch, effort = wish.switch, wish.effort
        if switch is False or effort == "none":
            off: dict[str, Any] = dict.fromkeys(self.switches, False)
            if "none" in self.efforts or (self.efforts and not self.switches):
                off[_EFFORT] = self.efforts[0]
            return defaults | off
        if switch is None and effort is None:
            return defaults
        on: dict[str, Any] = dict.fromkeys(self.switches, True)
        if positive := [e for e in reversed(self.efforts) if e != "none"]:
            if effort:
                distance = _EFFORTS.index
                on[_EFFORT] = min(positive, key=lambda e: abs(distance(e) - distance(effort)))
            elif "none" in self.efforts and defaults.get(_EFFORT, "none") == "none":
                on[_EFFORT] = positive[-1]
        return on | defaults if switch == "adaptive" else defaults | on
