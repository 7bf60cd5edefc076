"""What the chat and completions routes share: a validated request, and how its answer looks."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ...wire import worker_pb2 as pb
from ..choice import Choice, Delta
from ..generation import Generation, Prompt
from ..model import Model
from ..text.detokenizer import Detokenizer
from ..text.stop_strings import StopStrings
from .prompts import check_ids
from .schemas import GenerationBody, invalid

Json = dict[str, Any]

# JSON has no infinities, and OpenAI uses this for a token that cannot occur.
_LOWEST_LOGPROB = -9999.0


class Job(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_param: ClassVar[str]

    def __init__(self, model: Model, body: GenerationBody) -> None:
        self.id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self.model = model
        self.body = body
        self.prompts: list[Prompt] = []
        self._created = int(time.time())

    @abstractmethod
    def whole_choice(self, delta: Delta) -> Json: ...

    @abstractmethod
    def streamed_choices(self, delta: Delta) -> list[Json]:
        """One entry for each chunk to send."""

    def add_prompt(
        self, tokens: list[int], sampling: pb.Sampling, *, continues: bool, follows_a_reply: bool
    ) -> None:
        """If the answer `continues` the prompt's text, it keeps its leading space."""
        body = self.body
        if not tokens:
            raise invalid(self.prompt_param, "it has no tokens")
        check_ids(self.model, tokens, self.prompt_param)
        context, stops = tokens if continues else [], [stop for stop in body.stop if stop]
        choices = [
            Choice(
                len(self.prompts) * body.n + index,
                Detokenizer(self.model.tokenizer, body.skip_special_tokens, context),
                StopStrings(stops, body.include_stop_str_in_output),
                body.min_tokens,
            )
            for index in range(body.n)
        ]
        start = pb.Start(
            prompt=tokens, sampling=sampling, choices=body.n, cache_salt=body.cache_salt
        )
        self.prompts.append(Prompt(tokens, start, choices, follows_a_reply))

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self._created,
            "model": self.model.name,
            "choices": choices,
        }

    def choice(self, delta: Delta, logprobs: Json | None, /, **content: Any) -> Json:
        choice = {
            "index": delta.index,
            **content,
            "logprobs": logprobs,
            "finish_reason": delta.finish,
        }
        if self.body.return_token_ids:
            choice["token_ids"] = delta.tokens
        return choice


def usage(generation: Generation) -> Json:
    return {
        "prompt_tokens": generation.prompt_tokens,
        "completion_tokens": generation.completion_tokens,
        "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }


def alternatives(logprobs: pb.Logprobs) -> list[tuple[int, float]]:
    return list(zip(logprobs.top_ids, map(finite, logprobs.top_values), strict=True))


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def token_name(data: bytes) -> str:
    """A token's text, or its bytes as OpenAI spells them if they are not whole characters."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
