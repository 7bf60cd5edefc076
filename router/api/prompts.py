"""Turns the prompt of a completion, in any of its forms, into token ids, and checks ids."""

from collections.abc import Sequence
from typing import Any

from ..model import Model
from .schemas import MAX_PROMPTS, CompletionBody, invalid


async def completion_tokens(
    model: Model, body: CompletionBody
) -> list[tuple[list[int], str | None]]:
    """Each prompt's ids, with its text if it came as text."""
    several = isinstance(body.prompt, list) and body.prompt and not _is_ids(body.prompt)
    given = body.prompt if several else [body.prompt]
    if not all(isinstance(prompt, str) or _is_ids(prompt) for prompt in given):
        raise invalid("prompt", "expected a string, a list of token ids, or a list of either")
    if len(given) * body.n > MAX_PROMPTS:
        raise invalid("prompt", f"the number of prompts times n exceeds {MAX_PROMPTS}")
    return [
        (await model.tokenizer.encode(prompt, body.add_special_tokens), prompt)
        if isinstance(prompt, str)
        else (prompt, None)
        for prompt in given
    ]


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
