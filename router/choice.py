"""Builds one choice's text from its tokens, and decides where it ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..wire import worker_pb2 as pb
from .text.detokenizer import Detokenizer
from .text.stop_strings import StopStrings


@dataclass(slots=True)
class Delta:
    """What a choice has gained. A whole answer is all of its deltas, merged."""

    index: int
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token starts in the choice's text
    logprobs: list[pb.Logprobs] = field(default_factory=list)
    finish: str | None = None

    def merge(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.offsets += later.offsets
        self.logprobs += later.logprobs
        self.finish = later.finish


class Choice:
    def __init__(
        self, index: int, detokenizer: Detokenizer, stops: StopStrings, min_tokens: int
    ) -> None:
        self.index = index
        self.tokens: list[int] = []
        self.finish: str | None = None
        self._detokenizer, self._stops, self._min_tokens = detokenizer, stops, min_tokens
        self._length = 0

    def add(self, tokens: Sequence[int], logprobs: Sequence[pb.Logprobs], finish: str) -> Delta:
        """Takes the tokens up to the one that completes a stop string."""
        delta = Delta(self.index)
        for count, token in enumerate(tokens, 1):
            self.tokens.append(token)
            delta.tokens.append(token)
            delta.offsets.append(self._length)
            is_stop_token = finish == "stop" and count == len(tokens)
            delta.text += "" if is_stop_token else self._pass(self._detokenizer.add(token))
            if self._stops.stopped:
                break
        if finish and not self._stops.stopped:
            delta.text += self._pass(self._detokenizer.flush()) + self._stops.flush()
        delta.logprobs = list(logprobs[: len(delta.tokens)])
        self.finish = delta.finish = "stop" if self._stops.stopped else finish or None
        return delta

    def _pass(self, text: str) -> str:
        self._length += len(text)
        return self._stops.add(text) if len(self.tokens) >= self._min_tokens else text
