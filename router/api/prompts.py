"""Turns the prompt of a completion, in any of its forms, into token ids, and checks ids."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..model import Model
from ..request_limits import (
    MAX_PROMPTS,
    MAX_REQUEST_TOKENS,
    check_text,
    far_over_context,
    over_limit,
)
from .schemas import CompletionBody, invalid


def read_prompts(
    model: Model, body: CompletionBody, limit: int
) -> list[tuple[list[int], str | None]]:
    """Each prompt's ids, with its text if it came as text."""
    several = isinstance(body.prompt, list) and body.prompt and not _is_ids(body.prompt)
    given = body.prompt if several else [body.prompt]
    if len(given) * body.n > MAX_PROMPTS:
        raise over_limit("prompt", MAX_PROMPTS, "prompts times n")
    if not all(isinstance(prompt, str) or _is_ids(prompt) for prompt in given):
        raise invalid("prompt", "expected a string, a list of token ids, or a list of either")
    check_text(sum(len(prompt) for prompt in given if isinstance(prompt, str)), "prompt")
    prompts, total, most = [], 0, max(MAX_REQUEST_TOKENS, limit)
    for prompt in given:
        text = prompt if isinstance(prompt, str) else None
        tokens = (
            prompt if text is None else encode_prompt(model, text, body.add_special_tokens, limit)
        )
        prompts.append((tokens, text))
        if len(tokens) > limit:
            break  # it is refused, with its length, when the job is made
        # Each choice has its own echo.
        if (total := total + len(tokens) * (body.n if body.echo else 1)) > most:
            raise over_limit("prompt", most, "tokens in all")
    return prompts


def encode_prompt(model: Model, text: str, add_special_tokens: bool, limit: int) -> list[int]:
    check_text(len(text), "prompt")
    if model.tokenizer.is_far_over(limit, text):
        raise far_over_context("prompt", limit)
    return model.tokenizer.encode(text, add_special_tokens)


def decode_prompt(model: Model, tokens: Sequence[int], param: str) -> str:
    # A token may have hundreds of characters.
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


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)
