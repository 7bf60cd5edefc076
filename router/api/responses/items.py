"""Reads a request's input items as messages."""

from dataclasses import replace
from typing import Any

from ...chat.conversation import Call, Message
from ..messages import read_text
from ..schemas import invalid, parse, unsupported
from .body import CallItem, MessageItem, ReasoningItem, ResultItem

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "text")


def read_items(given: Any) -> list[Message]:
    """One reply may have come as several items: its reasoning, its text and each call."""
    if isinstance(given, str):
        return [Message("user", given)]
    if not isinstance(given, list):
        raise invalid("input", "expected a string or a list of items")
    messages: list[Message] = []
    for index, item in enumerate(given):
        message = _read_item(item, f"input[{index}]")
        if message is None:
            continue
        if messages and _continues(messages[-1], message):
            last = messages.pop()
            message = replace(
                last, content=last.content + message.content, calls=last.calls + message.calls
            )
        messages.append(message)
    return messages


def _continues(last: Message, message: Message) -> bool:
    if not (last.role == message.role == "assistant") or message.reasoning:
        return False
    return bool(message.calls or last.calls or not last.content)


def _read_item(item: Any, param: str) -> Message | None:
    if not isinstance(item, dict):
        raise invalid(param, "expected an object")
    match item.get("type") or "message":
        case "message":
            message = parse(MessageItem, item, param)
            content = read_text(message.content, f"{param}.content", _TEXT_PARTS)
            return Message("system" if message.role == "developer" else message.role, content)
        case "function_call":
            call = parse(CallItem, item, param)
            return Message("assistant", calls=(Call(call.call_id, call.name, call.arguments),))
        case "function_call_output":
            result = parse(ResultItem, item, param)
            output = read_text(result.output, f"{param}.output", _TEXT_PARTS)
            return Message("tool", output, call_id=result.call_id)
        case "reasoning":
            content = parse(ReasoningItem, item, param).content
            reasoning = read_text(content, f"{param}.content", _TEXT_PARTS)
            # Without content the client has stripped it: a summary is not what the model wrote.
            return Message("assistant", reasoning=reasoning) if reasoning else None
        case kind:
            raise unsupported(f"{param}.type", f"'{str(kind)[:40]}' items")
