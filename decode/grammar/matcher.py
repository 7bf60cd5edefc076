"""The jobs that run llguidance in sandboxes: load the tokenizer, compile a grammar, make masks.

Each job's process is forked from the one before. docs/api.md lists the limits.
"""

import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

from .sandbox import Channel, cpu_limit, limit_memory, memory_used

COMPILE_SECONDS = 5
TOKEN_SECONDS = 1
MEMORY_BYTES = 512 << 20

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
# A request whose masks take longer than this on average gets only the CPU time that is spare.
_FAIR_SECONDS = 0.01
# llguidance's own limits suit a process that must not stall, and refuse 500 optional properties.
_LIMITS = LLParserLimits(
    max_items_in_row=20_000, step_max_items=2_000_000, step_lexer_fuel=2_000_000
)


@dataclass(frozen=True)
class Loaded:
    bytes: int  # the memory that the job's result takes


@dataclass(frozen=True)
class Refused:
    problem: str


@dataclass(frozen=True)
class Mask:
    choice: int
    bits: bytes  # one for each token id, lowest first
    seconds: float  # of CPU time


class _PlainText:
    """Encodes text that a grammar forces, and never as a special token, which it would refuse."""

    def __init__(self, inner: LLTokenizer) -> None:
        ids = range(inner.vocab_size)
        self._inner, self.eos_token_id, self.bos_token_id = inner, inner.eos_token, None
        self.tokens = [inner.decode_bytes([token]) for token in ids]
        self.special_token_ids = list(filter(inner.is_special_token, ids))
        self._spelled = {
            token: inner.greedy_tokenize(inner.decode_str([token]))
            for token in self.special_token_ids
        }

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._inner.tokenize_bytes(text)
        return [plain for token in tokens for plain in self._spelled.get(token, [token])]


def read_tokenizer(path: Path, vocab_size: int, end_token: int) -> LLTokenizer:
    inner = LLTokenizer(path.read_text(encoding="utf-8-sig"), vocab_size, end_token, slices=[])
    return LLTokenizer(TokenizerWrapper(_PlainText(inner)))


def load_tokenizer(
    path: Path, vocab_size: int, end_token: int, channel: Channel, _: None
) -> LLTokenizer:
    try:
        tokenizer = read_tokenizer(path, vocab_size, end_token)
    except (OSError, ValueError) as error:
        _refuse(channel, str(error))
    limit_memory(MEMORY_BYTES)
    channel.send(Loaded(0))
    return tokenizer


def compile_grammar(
    source: str, client_grammar: str, seconds: float, channel: Channel, tokenizer: LLTokenizer
) -> LLMatcher:
    before = memory_used()
    with cpu_limit(seconds):
        matcher = _compile(source, client_grammar, channel, tokenizer)
    channel.send(Loaded(memory_used() - before))
    return matcher


def check_each(
    sources: Sequence[str],
    client_grammar: str,
    seconds: float,
    channel: Channel,
    tokenizer: LLTokenizer,
) -> None:
    """Sends one `Loaded` for each grammar that compiles, up to the first that does not."""
    with cpu_limit(seconds):
        for source in sources:
            _compile(source, client_grammar, channel, tokenizer)
            channel.send(Loaded(0))


def serve_masks(
    replies: Mapping[int, Sequence[int]],
    stop_tokens: Sequence[int],
    channel: Channel,
    fresh: LLMatcher,
) -> NoReturn:
    """Sends each choice's first mask, and then its next one for each token that it is sent."""
    matchers: dict[int, LLMatcher] = {}

    def send_mask(choice: int, tokens: Sequence[int]) -> float:
        began, matcher = time.process_time(), matchers[choice]
        for token in tokens:
            matcher.consume_token(token)
        bits = bytearray(matcher.compute_bitmask())
        if matcher.is_error():
            _refuse(channel, _problem(matcher))
        had_any, may_stop = bits.count(0) < len(bits), matcher.is_accepting()
        for token in stop_tokens:
            bits[token // 8] = bits[token // 8] & ~(1 << token % 8) | may_stop << token % 8
        if bits.count(0) == len(bits):
            needed = "it needs a token that is in 'stop_token_ids'"
            _refuse(channel, needed if had_any else "no text can fit it")
        seconds = time.process_time() - began
        channel.send(Mask(choice, bytes(bits), seconds))
        return seconds

    with cpu_limit(COMPILE_SECONDS + _FAIR_SECONDS * sum(map(len, replies.values()))):
        for choice, reply in replies.items():
            matchers[choice] = fresh if len(replies) == 1 else fresh.deep_copy()
            send_mask(choice, reply)
    credit: float = TOKEN_SECONDS
    while True:
        choice, token = channel.receive()
        with cpu_limit(TOKEN_SECONDS):
            credit += _FAIR_SECONDS - send_mask(choice, [token])
        if credit < 0:
            os.nice(19)


def with_client_grammar(source: str, client_grammar: str) -> str:
    """Joins our Lark with a client's Lark or GBNF, which it refers to as @client."""
    if not (client_grammar and "@client" in source):
        return source
    lark = gbnf_to_lark(client_grammar) if _GBNF_RULE.search(client_grammar) else client_grammar
    grammars = [{"lark_grammar": source}, {"name": "client", "lark_grammar": lark}]
    return json.dumps({"grammars": grammars})


def _compile(
    source: str, client_grammar: str, channel: Channel, tokenizer: LLTokenizer
) -> LLMatcher:
    try:
        source = with_client_grammar(source, client_grammar)
    except Exception as error:  # the converter raises nothing more specific
        _refuse(channel, f"it is not valid GBNF: {error}")
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # some faults only show here
    if matcher.is_error():  # llguidance raises nothing
        _refuse(channel, _problem(matcher))
    return matcher


def _problem(matcher: LLMatcher) -> str:
    # After the problem, llguidance quotes the grammar in numbered lines, or dumps its state.
    lines = matcher.get_error().partition("<state>")[0].splitlines()
    problem = " ".join(line.strip() for line in lines if "|" not in line[:7]).strip()
    return "no text can fit it" if problem.startswith("NoExtension") else problem


def _refuse(channel: Channel, problem: str) -> NoReturn:
    channel.send(Refused(problem[:300]))
    raise SystemExit
