"""Turns the prompt of a request, in any of its forms, into token ids."""

from collections.abc import Sequence
from typing import Any

from ...wire.errors import RequestError
from ..model import Model
from .schemas import MAX_PROMPTS, CompletionBody, Conversation, Message, invalid, unsupported


async def conversation_tokens(model: Model, conversation: Conversation) -> list[int]:
    # Answering without the tools that were offered would look like a model that ignored them.
    if conversation.tool_choice not in ("auto", "none"):
        raise unsupported("tool_choice", "tool calling")
    for name in ("tools", "functions"):
        if getattr(conversation, name) and conversation.tool_choice != "none":
            raise unsupported(name, "tool calling")
    if model.template is None:
        raise RequestError(
            f"{model.name} has no chat template: use /v1/completions, or start the server with "
            "--chat-template",
            param="messages",
        )
    messages = [_message(m, f"messages[{i}]") for i, m in enumerate(conversation.messages)]
    text = model.template.render(
        messages, conversation.add_generation_prompt, conversation.chat_template_kwargs
    )
    # The template writes the special tokens itself.
    return await model.tokenizer.encode(text, add_special_tokens=False)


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


def check_ids(model: Model, tokens: Sequence[int], param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < model.vocabulary:
            raise invalid(param, f"token {token} is outside the vocabulary of {model.vocabulary}")


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _message(message: Message, param: str) -> dict[str, Any]:
    if message.role in ("tool", "function"):
        raise unsupported(f"{param}.role", "tool calling")
    if message.tool_calls or message.function_call:
        raise unsupported(f"{param}.tool_calls", "tool calling")
    if message.content is None and message.role != "assistant":
        raise invalid(f"{param}.content", f"a {message.role} message needs content")
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": _text(message.content, f"{param}.content"),
        **message.model_dump(include={"name", "reasoning_content"}, exclude_none=True),
    }


def _text(content: Any, param: str) -> str:
    """Templates expect a string."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise invalid(param, "expected a string or a list of text parts")
    parts = []
    for index, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                parts.append(text)
            case {"type": str(kind)} if kind not in ("text", "refusal"):
                raise unsupported(f"{param}[{index}].type", f"'{kind[:40]}' parts, only text")
            case _:
                raise invalid(f"{param}[{index}]", 'expected {"type": "text", "text": "..."}')
    return "\n".join(parts)
