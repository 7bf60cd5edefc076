"""Builds one choice's text from its tokens, and decides where it ends."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ..wire import worker_pb2 as pb
from .chat.conversation import Message
from .chat.parts import Part, append_parts
from .chat.reply_parser import ReplyParser
from .text.detokenizer import Detokenizer
from .text.stop_strings import StopStrings


@dataclass(slots=True)
class Delta:
    """What a choice has gained. A whole answer is all of its deltas, merged."""

    index: int
    text: str = ""
    parts: list[Part] = field(default_factory=list)  # what a parser made of the text
    tokens: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token starts in the choice's text
    logprobs: list[pb.Logprobs] = field(default_factory=list)
    finish: str | None = None

    def merge(self, later: "Delta") -> None:
        self.text += later.text
        self.parts += later.parts
        self.tokens += later.tokens
        self.offsets += later.offsets
        self.logprobs += later.logprobs
        self.finish = later.finish


class Choice:
    def __init__(
        self,
        index: int,
        detokenizer: Detokenizer,
        stops: StopStrings,
        min_tokens: int,
        parser: ReplyParser | None = None,
    ) -> None:
        self.index = index
        self.tokens: list[int] = []
        self.reasoning_tokens = 0
        self.finish: str | None = None
        self._detokenizer, self._stops, self._min_tokens = detokenizer, stops, min_tokens
        self._parser = parser
        self._length = 0
        self._has_stops = bool(stops.strings)
        self._offsets: list[int] = []  # only to find where a stop string cut the text
        self._given: list[str] = []

    def add(self, tokens: Sequence[int], logprobs: Sequence[pb.Logprobs], finish: str) -> Delta:
        """Takes the tokens up to the one that completes a stop string."""
        delta, parser, stops = Delta(self.index, "", [], [], [], []), self._parser, self._stops
        for token in tokens:
            self.tokens.append(token)
            delta.tokens.append(token)
            delta.offsets.append(self._length)
            if finish == "stop" and len(delta.tokens) == len(tokens):
                break  # a stop token has no text
            was_thinking = parser is not None and parser.thinking
            self._give(delta, self._pass(self._detokenizer.add(token)))
            if parser is not None and (was_thinking or parser.thinking):
                self.reasoning_tokens += 1
            if stops.stopped:
                break
        if self._has_stops:
            self._offsets += delta.offsets
        if logprobs:
            delta.logprobs += logprobs[: len(delta.tokens)]
        if finish or stops.stopped:
            self._end(delta, finish)
        return delta

    def message(self) -> Message:
        """The reply so far."""
        return self._parser.message() if self._parser else Message("assistant", self._text)

    def tokens_as_seen(self, end_tokens: Collection[int]) -> list[int] | None:
        """The sampled tokens, less a stop string or stop token that the client did not get.

        None if no tokens are known that spell what it got.
        """
        if not self._stops.stopped:
            by_stop_token = self.finish != "length" and self.tokens[-1] not in end_tokens
            return self.tokens[:-1] if by_stop_token else self.tokens
        text = self._text
        return self._detokenizer.respell(self.tokens[: bisect_left(self._offsets, len(text))], text)

    @property
    def _text(self) -> str:
        return "".join(self._given)

    def _end(self, delta: Delta, finish: str) -> None:
        if not self._stops.stopped:
            self._give(delta, self._pass(self._detokenizer.flush()) + self._stops.flush())
        finish = "stop" if self._stops.stopped else finish
        if self._parser:
            append_parts(delta.parts, self._parser.finish(cut=finish == "length"))
            finish = "tool_calls" if finish == "stop" and self._parser.called else finish
        self.finish = delta.finish = finish

    def _pass(self, text: str) -> str:
        self._length += len(text)
        may_stop = self._has_stops and len(self.tokens) >= self._min_tokens
        return self._stops.add(text) if may_stop else text

    def _give(self, delta: Delta, text: str) -> None:
        delta.text += text
        if self._has_stops or not self._parser:
            self._given.append(text)
        if self._parser and delta.parts:
            append_parts(delta.parts, self._parser.add(text))
        elif self._parser:
            delta.parts = self._parser.add(text)
