"""Builds what the workers run from a request: checked token ids, sampling parameters, a grammar."""

import secrets
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from ...wire import worker_pb2 as pb
from ..chat.conversation import ReplyRules
from ..chat.grammar import needs_grammar, reply_grammar
from ..limits import ContextOverflow, check_text
from ..model import Model
from ..requests.chat_turn import ChatTurn
from ..requests.prompt import Choice, Prompt
from ..text.detokenizer import Detokenizer
from ..text.stop_strings import StopStrings
from .bodies import SamplingBody, invalid, unsupported
from .hints import read_hints
from .job import JobContext

_Value = TypeVar("_Value")
_NEVER = -100.0  # as a logit bias


def encode_prompt(model: Model, text: str, add_special_tokens: bool, limit: int) -> list[int]:
    check_text(len(text), "prompt")
    if model.tokenizer.is_far_over(limit, text):
        raise ContextOverflow("prompt", limit)
    return model.tokenizer.encode(text, add_special_tokens)


def decode_prompt(model: Model, tokens: Sequence[int], param: str) -> str:
    # The text's size is checked before it is built, since a token may have hundreds of characters.
    counts = Counter(token for token in tokens)
    check_text(sum(len(model.tokenizer.piece(t)) * count for t, count in counts.items()), param)
    return model.tokenizer.decode(tokens, False)


def check_prompt(model: Model, tokens: Sequence[int], param: str) -> None:
    if not tokens:
        raise invalid(param, "it has no tokens")
    check_ids(model, tokens, param)


def check_ids(model: Model, tokens: Sequence[int], param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < model.vocabulary:
            raise invalid(param, f"token {token} is outside the vocabulary of {model.vocabulary}")


def read_sampling(model: Model, body: SamplingBody, logprobs: int | None) -> pb.Sampling:
    """The request's fields over the model's defaults. `max_tokens` is left to `token_budget`."""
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
        repetition_penalty=body.repetition_penalty
        or body.repeat_penalty
        or defaults.repetition_penalty,
        logit_bias=bias,
        stop_token_ids=sorted(
            {*body.stop_token_ids, *(() if body.ignore_eos else model.end_tokens)}
        ),
        seed=_first(body.seed, secrets.randbits(64)) % 2**64,
        logprobs=logprobs,
    )


def stop_strings(body: SamplingBody) -> StopStrings:
    return StopStrings([stop for stop in body.stop if stop], body.include_stop_str_in_output)


def token_budget(
    body: SamplingBody, prompt: int, asked: int | None, default: int, limit: int, param: str
) -> int:
    """How many tokens may follow a prompt of `prompt` tokens: no more than fit, whatever is asked.

    A `default` of 0 is all that fit.
    """
    if asked is not None and body.min_tokens > asked:
        raise invalid("min_tokens", f"it exceeds the {asked} tokens that may be generated")
    least = 0 if asked == 0 else max(body.min_tokens, 1)
    if prompt + least > limit:
        raise ContextOverflow(param, limit, prompt, least)
    return min(_first(asked, max(least, default or limit)), limit - prompt)


def grammar_end(model: Model, sampling: pb.Sampling, rules: ReplyRules) -> int:
    """The token that ends a grammar. Nothing can follow it, so it stops even under ignore_eos."""
    if not model.end_tokens:
        field = rules.answer.param if rules.answer else "tools"
        raise unsupported(field, "constrained output from a model with no end token")
    ignored = model.end_tokens.difference(sampling.stop_token_ids)
    sampling.stop_token_ids.extend(ignored)
    if rules.allows_prose:  # which ignore_eos must still make run to the limit
        sampling.logit_bias.update(dict.fromkeys(ignored, _NEVER))
    return min(model.end_tokens)


def _first(value: _Value | None, default: _Value) -> _Value:
    return default if value is None else value


def chat_prompt(
    context: JobContext,
    turn: ChatTurn,
    rules: ReplyRules,
    body: SamplingBody,
    param: str,
    *,
    max_tokens: int | None,
    n: int = 1,
    logprobs: int | None = None,
) -> Prompt:
    """Makes a conversation's turn into work for a decode worker."""
    model, tokens, limit = turn.model, turn.tokens, context.limit
    sampling = read_sampling(model, body, logprobs)
    default = model.defaults.max_new_tokens
    sampling.max_tokens = token_budget(body, len(tokens), max_tokens, default, limit, param)
    check_prompt(model, tokens and [max(tokens)], param)  # a tokenizer gives no negative id
    if rules.answer and (prefill := turn.conversation.prefill) and prefill.content:
        raise unsupported(rules.answer.param, "a constraint on an answer that is being continued")
    grammar = None
    if needs_grammar(rules):
        end = grammar_end(model, sampling, rules)
        grammar = reply_grammar(turn.chat_format, rules, turn.start, end)
    markers = turn.chat_format.tokens_to_parse(with_calls=bool(rules.allowed))
    # A stop string inside a forced call or a schema's JSON would leave it broken.
    stops = stop_strings(body) if rules.allows_prose else StopStrings(())
    # A continued answer keeps its leading space, which some decoders drop at the start of a text.
    after = tokens if turn.conversation.prefill else ()
    choices = []
    for index in range(n):
        detokenizer = Detokenizer(model.tokenizer, body.skip_special_tokens, after, markers)
        own = stops.for_choice()
        choices.append(
            Choice(index, detokenizer, own, body.min_tokens, turn.new_parser(rules, own))
        )
    hints = read_hints(context.headers, body.cache_salt, turn.follows_a_reply)
    return Prompt(
        *(tokens, sampling, choices, body.cache_salt, grammar),
        flexible=sampling.max_tokens != max_tokens,
        follows_a_reply=turn.follows_a_reply,
        may_be_later_turn=turn.follows_a_reply,
        end_turn=turn.end,
        hints=hints,
        resume_points=turn.resume_points,
        divergence=None if hints.supersedes else turn.divergence,  # compaction is no mistake
    )
