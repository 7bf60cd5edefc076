"""Combines a request's sampling fields with the model's defaults and the context limit."""

import secrets
from typing import TypeVar

from ...wire import worker_pb2 as pb
from ..model import Model
from ..request_limits import over_context
from ..text.stop_strings import StopStrings
from .prompts import check_ids
from .schemas import SamplingBody, invalid

_Value = TypeVar("_Value")


def read_sampling(model: Model, body: SamplingBody) -> pb.Sampling:
    """Everything but `max_tokens` and the logprobs, which depend on the prompt and the route."""
    if not all(key.isascii() and key.isdecimal() and len(key) < 10 for key in body.logit_bias):
        raise invalid("logit_bias", "its keys must be token ids")
    bias = {int(key): value for key, value in body.logit_bias.items()}
    check_ids(model, list(bias), "logit_bias")
    check_ids(model, body.stop_token_ids, "stop_token_ids")
    defaults = model.defaults
    return pb.Sampling(
        min_tokens=body.min_tokens,
        temperature=_first(body.temperature, defaults.temperature),
        top_p=_first(body.top_p, defaults.top_p),
        top_k=max(_first(body.top_k, defaults.top_k), 0),
        min_p=_first(body.min_p, min(defaults.min_p, 1.0)),
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=_first(body.repetition_penalty, defaults.repetition_penalty),
        logit_bias=bias,
        stop_token_ids=sorted(
            {*body.stop_token_ids, *(() if body.ignore_eos else model.end_tokens)}
        ),
        seed=_first(body.seed, secrets.randbits(64)) % 2**64,
    )


def stop_strings(body: SamplingBody) -> StopStrings:
    return StopStrings([stop for stop in body.stop if stop], body.include_stop_str_in_output)


def token_budget(
    prompt: int, *, asked: int | None, default: int, min_tokens: int, limit: int, param: str
) -> int:
    """How many tokens may follow the prompt. A `default` of 0 is all that fit."""
    least = _first(asked, max(min_tokens, 1))
    if min_tokens > least:
        raise invalid("min_tokens", f"it exceeds the {least} tokens that may be generated")
    if prompt + least > limit:
        raise over_context(
            param,
            f"This model's maximum context length is {limit} tokens, but '{param}' has {prompt} "
            f"and the answer needs room for {least}.",
        )
    return _first(asked, max(least, min(default or limit, limit - prompt)))


def _first(value: _Value | None, default: _Value) -> _Value:
    return default if value is None else value
