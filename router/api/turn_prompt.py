"""Makes a turn of a conversation into work for a decode worker."""

import numpy as np

from ...wire import worker_pb2 as pb
from ..chat.conversation import Rules
from ..chat.grammar import Grammar, build_grammar, needs_grammar
from ..chat.turn import Turn
from ..choice import Choice
from ..generation import Prompt
from ..text.detokenizer import Detokenizer
from ..text.stop_strings import StopStrings
from .prompts import check_prompt
from .sampling import read_sampling, stop_strings, token_budget
from .schemas import SamplingBody, unsupported

_NEVER = -100.0  # as a logit bias
_LONG = 2048  # tokens


def turn_prompt(
    turn: Turn,
    rules: Rules,
    body: SamplingBody,
    *,
    choices: int,
    max_tokens: int | None,
    limit: int,
    param: str,
) -> Prompt:
    model = turn.model
    sampling = read_sampling(model, body)
    sampling.max_tokens = token_budget(
        len(turn.tokens),
        asked=max_tokens,
        default=model.defaults.max_new_tokens,
        min_tokens=body.min_tokens,
        limit=limit,
        param=param,
    )
    start = pb.Start(
        prompt=turn.tokens,
        sampling=sampling,
        choices=choices,
        cache_salt=body.cache_salt,
        flexible=max_tokens is None,
    )
    check_prompt(model, turn.tokens if len(turn.tokens) < _LONG else _highest(start), param)
    if needs_grammar(rules):
        if not model.end_tokens:
            field = rules.answer.param if rules.answer else "tools"
            raise unsupported(field, "constrained output from a model with no end token")
        grammar = build_grammar(turn.dialect, rules, turn.thinking)
        _constrain(start, grammar, model.end_tokens, body.ignore_eos)
    markers = turn.dialect.tokens_to_parse(with_calls=bool(rules.allowed))
    made = [
        Choice(
            index,
            Detokenizer(model.tokenizer, body.skip_special_tokens, never_skip=markers),
            # A stop string inside a call or a schema's JSON would leave it broken.
            StopStrings(()) if rules.must_call or rules.answer else stop_strings(body),
            body.min_tokens,
            turn.new_parser(rules),
        )
        for index in range(choices)
    ]
    return Prompt(turn.tokens, start, made, turn.follows_a_reply, turn.end)


def _highest(start: pb.Start) -> list[int]:
    """One copy of memory, where a list has an object for each id."""
    return [int(np.asarray(start.prompt).max())]


def _constrain(start: pb.Start, grammar: Grammar, ends: frozenset[int], ignore_eos: bool) -> None:
    """Nothing can follow an end token in a grammar, so it stops a reply even under ignore_eos."""
    start.grammar.source, start.grammar.end_token = grammar.source, min(ends)
    if ignore_eos:
        ignored = ends.difference(start.sampling.stop_token_ids)
        start.sampling.stop_token_ids.extend(ignored)
        if grammar.open_ended:  # prose still runs to the limit
            start.sampling.logit_bias.update(dict.fromkeys(ignored, _NEVER))
