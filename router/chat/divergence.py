"""Says what a client changed since its last turn, from hashes, so that no content is quoted."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from .conversation import Conversation

ChangedPart = Literal["tools", "messages", "reasoning", "template_variables"]


@dataclass(frozen=True)
class Outline:
    """A short hash of each thing that decides a prompt."""

    variables: str
    tools: Sequence[str]
    messages: Sequence[str]
    reasonings: Sequence[str]  # of each message; empty for one that has none


@dataclass(frozen=True)
class Divergence:
    part: ChangedPart
    cause: str  # as in "messages[3] changed"
    reusable: int  # the tokens that the previous turn left in the cache, up to this prompt's length
    at: int | None = None  # the index of the first message that differs

    def cost(self, cached_tokens: int) -> int:
        return max(self.reusable - cached_tokens, 0)

    def describe(self, cached_tokens: int) -> str:
        return f"{self.cause}; {self.cost(cached_tokens)} tokens not reused"


def find_divergence(
    old: Outline, new: Outline, conversation: Conversation, restored: Collection[int], reusable: int
) -> Divergence | None:
    """The first difference. A `restored` reply has its old ids, however the client wrote it."""
    tools = [tool.param.partition(".")[0] for tool in conversation.tools]
    if cause := _difference(old.tools, new.tools, tools, "a tool", may_grow=False):
        return Divergence("tools", cause, reusable)
    params = [message.param or "a message" for message in conversation.messages]
    seen = [
        old.messages[index] if index in restored and index < len(old.messages) else hash_
        for index, hash_ in enumerate(new.messages)
    ]
    at = _first_difference(old.messages, seen)
    for index in range(at):
        if old.reasonings[index] != new.reasonings[index]:
            change = "has other reasoning" if new.reasonings[index] else "lost its reasoning"
            return Divergence("reasoning", f"{params[index]} {change}", reusable)
    if cause := _difference(old.messages, seen, params, "a message", may_grow=True):
        return Divergence("messages", cause, reusable, at)
    if old.variables != new.variables:
        cause = "the reasoning setting or chat_template_kwargs changed"
        return Divergence("template_variables", cause, reusable)
    return None


def _first_difference(old: Sequence[str], new: Sequence[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((i for i, (before, now) in pairs if before != now), min(len(old), len(new)))


def _difference(
    old: Sequence[str], new: Sequence[str], params: Sequence[str], one: str, may_grow: bool
) -> str:
    at = _first_difference(old, new)
    if at == len(old):
        return "" if may_grow or at == len(new) else f"{params[at]} was added"
    if at == len(new):
        return f"{one} was removed after {params[-1]}" if new else f"{one} was removed"
    return {
        (False, False): f"{params[at]} changed",
        (True, False): f"{params[at]} was added",
        (False, True): f"{one} was removed before {params[at]}",
        (True, True): f"{params[at]} was moved",
    }[old[at] in new[at:], new[at] in old[at:]]
