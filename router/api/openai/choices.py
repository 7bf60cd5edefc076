"""What the chat and completions routes share: an answer that is a list of choices."""

import secrets
from abc import abstractmethod
from functools import cache
from typing import Any, ClassVar

import orjson

from ....common.errors import RequestError
from ....wire import worker_pb2 as pb
from ...limits import check_answer_size
from ...model import Model
from ...requests.prompt import Delta, Prompt, TokenUsage
from ..answer import json_array
from ..errors import openai_error
from ..job import Job, Json, server_sent_event
from .schemas import ChoicesBody

# JSON has no infinities, and OpenAI uses this for a token that cannot occur.
_LOWEST_LOGPROB = -9999.0
_DONE = b"data: [DONE]\n\n"


class ChoicesJob(Job):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        model: Model,
        body: ChoicesBody,
        prompts: list[Prompt],
        top_logprobs: int,
        echo_size: int = 0,
    ) -> None:
        """Raises RequestError if the answer is certain to be too large."""
        super().__init__(f"{self.id_prefix}-{secrets.token_hex(12)}", prompts, body.stream)
        self.model, self.body = model, body
        self.token_size, self.echo_size = 1 + top_logprobs, echo_size
        self._has_token_ids = body.return_token_ids
        # By choice: the JSON of a plain chunk, before and after its text.
        self._frames: dict[int, tuple[bytes, bytes]] = {}
        self.name_of = cache(lambda token: _token_name(model.tokenizer.bytes_of(token)))
        fewest = 0 if body.stream else sum(_fewest_tokens(p.sampling, body) for p in prompts)
        check_answer_size(echo_size + fewest * body.n * self.token_size)

    @abstractmethod
    def whole_choice(self, delta: Delta) -> Json: ...

    @abstractmethod
    def streamed_choices(self, delta: Delta) -> list[Json]:
        """One entry for each chunk to send."""

    @abstractmethod
    def plain_text(self, delta: Delta) -> str:
        """The delta's text if it makes one chunk with nothing else in it; otherwise empty."""

    def whole(self, choices: list[Delta]) -> Json:
        body = self._envelope(self.whole_object, [self.whole_choice(delta) for delta in choices])
        return body | {"usage": self._usage()}

    def events(self, deltas: list[Delta]) -> bytes:
        return b"".join(map(self._events, deltas))

    def last_events(self) -> bytes:
        if not self.body.stream_options.include_usage:
            return _DONE
        total = self._envelope(self.chunk_object, []) | {"usage": self._usage()}
        return server_sent_event(total) + _DONE

    def failure_events(self, error: RequestError) -> bytes:
        return server_sent_event(openai_error(error)) + _DONE

    def choice(self, delta: Delta, logprobs: Json | None, /, **content: Any) -> Json:
        choice = {
            "index": delta.index,
            **content,
            "logprobs": logprobs,
            "finish_reason": delta.finish,
        }
        if self.body.return_token_ids:
            choice["token_ids"] = json_array(delta.tokens.__getitem__, len(delta.tokens))
        return choice

    def _events(self, delta: Delta) -> bytes:
        """Most chunks differ only in their text, so the JSON around it is serialized only once."""
        has_more = delta.finish or delta.logprobs or self._has_token_ids
        text = "" if has_more else self.plain_text(delta)
        if text and (frame := self._frames.get(delta.index)):
            return orjson.dumps(text).join(frame)
        no_usage_yet = {"usage": None} if self.body.stream_options.include_usage else {}
        events = b"".join(
            server_sent_event(self._envelope(self.chunk_object, [choice]) | no_usage_yet)
            for choice in self.streamed_choices(delta)
        )
        # A text that is spelled like one of the chunk's keys is found twice, and makes no frame.
        if text and len(around := events.split(orjson.dumps(text))) == 2:
            self._frames[delta.index] = around[0], around[1]
        return events

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.body.model or self.model.name,
            "choices": choices,
        }

    def _usage(self) -> Json:
        usage = TokenUsage.of(self.prompts)
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }


def _fewest_tokens(sampling: pb.Sampling, body: ChoicesBody) -> int:
    return sampling.min_tokens if sampling.stop_token_ids or body.stop else sampling.max_tokens


def alternatives(logprobs: pb.Logprobs) -> list[tuple[int, float]]:
    return list(zip(logprobs.top_ids[:], map(finite, logprobs.top_values[:]), strict=True))


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def _token_name(data: bytes) -> str:
    """A token's text, or its bytes as OpenAI spells them if they are not whole characters."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
