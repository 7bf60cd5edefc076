"""Reads the conversation of a chat request."""

from collections.abc import Collection
from typing import Any

from ..chat.conversation import Call, Conversation, Message
from ..chat.formats import to_json
from ..request_limits import MAX_TEXT_CHARACTERS
from .open_calls import OpenCalls
from .schemas import (
    ChatFields,
    ChatMessage,
    TemplateFields,
    ToolCall,
    check_json,
    invalid,
    unsupported,
)
from .tools import read_tools

_DEPRECATED = "the deprecated form of function calling; use 'tools'"


def read_conversation(body: ChatFields) -> Conversation:
    for name in ("functions", "function_call"):
        if getattr(body, name):
            raise unsupported(name, _DEPRECATED)
    messages, calls = [], OpenCalls("the assistant message that it follows")
    for index, given in enumerate(body.messages):
        messages.append(message := _message(given, f"messages[{index}]"))
        if message.role != "tool":
            calls.clear()
        calls.see(message, f"messages[{index}].tool_call_id")
    return Conversation(
        messages,
        read_tools(body.tools, nested=True),
        template_variables(body),
        body.add_generation_prompt,
        body.cache_salt,
    )


def template_variables(body: TemplateFields) -> dict[str, Any]:
    check_json(body.chat_template_kwargs, "chat_template_kwargs", MAX_TEXT_CHARACTERS)
    return body.chat_template_kwargs


def read_text(content: Any, param: str, kinds: Collection[str] = ("text",)) -> str:
    """Templates expect a string. `kinds` are the types of part that hold text."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise invalid(param, "expected a string or a list of text parts")
    parts = []
    for index, part in enumerate(content):
        match part:
            case {"type": str(kind)} if kind not in kinds and kind != "refusal":
                raise unsupported(f"{param}[{index}].type", f"'{kind[:40]}' parts, only text")
            case {"type": "refusal", "refusal": str(text)} | {"type": str(), "text": str(text)}:
                parts.append(text)
            case _:
                raise invalid(f"{param}[{index}]", "expected an object with a type and a text")
    return "\n".join(parts)


def _message(message: ChatMessage, param: str) -> Message:
    role = message.role
    if role == "function":
        raise unsupported(f"{param}.role", _DEPRECATED)
    if message.function_call:
        raise unsupported(f"{param}.function_call", _DEPRECATED)
    content = read_text(message.content, f"{param}.content")
    if role == "assistant":
        calls = (
            _call(call, f"{param}.tool_calls[{i}]") for i, call in enumerate(message.tool_calls)
        )
        reasoning = message.reasoning_content or message.reasoning
        return Message(role, content, reasoning, tuple(calls), message.name)
    if message.content is None:
        raise invalid(f"{param}.content", f"a {role} message needs content")
    if message.tool_calls:
        raise invalid(f"{param}.tool_calls", "only an assistant message can have calls")
    if role == "tool" and message.tool_call_id is None:
        raise invalid(f"{param}.tool_call_id", "a tool message must name the call that it answers")
    return Message(
        "system" if role == "developer" else role,
        content,
        name=message.name,
        call_id=message.tool_call_id if role == "tool" else None,
    )


def _call(call: ToolCall, param: str) -> Call:
    arguments = call.function.arguments
    if isinstance(arguments, dict):
        arguments = to_json(arguments)
    if not isinstance(arguments, str):
        raise invalid(f"{param}.function.arguments", "expected a string of JSON")
    return Call(call.id, call.function.name, arguments)
