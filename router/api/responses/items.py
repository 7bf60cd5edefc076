"""Reads a request's input items as messages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...chat.conversation import Call, Message
from ...request_limits import MAX_CALLS, MAX_MESSAGES, check_text, over_limit
from ..messages import read_text
from ..open_calls import OpenCalls
from ..schemas import invalid, name_of, parse, unsupported
from .body import CallItem, MessageItem, ReasoningItem, ResultItem

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "text")


def read_items(given: Any, earlier: Sequence[Message]) -> list[Message]:
    """One reply may have come as several items: its reasoning, its text and each call."""
    if isinstance(given, str):
        return [Message("user", given)]
    if not isinstance(given, list):
        raise invalid("input", "expected a string or a list of items")
    if len(given) > MAX_MESSAGES:
        raise over_limit("input", MAX_MESSAGES, "items")
    messages: list[Message] = []
    calls = OpenCalls("the input before it, or in the previous response")
    for stored in earlier:
        calls.see(stored, "previous_response_id")
    for index, item in enumerate(given):
        message = _read_item(item, f"input[{index}]")
        if message is None:
            continue
        calls.see(message, f"input[{index}].call_id")
        if messages and _continues(messages[-1], message):
            last = messages.pop()
            message = replace(
                last, content=last.content + message.content, calls=last.calls + message.calls
            )
            if len(message.calls) > MAX_CALLS:
                raise over_limit(f"input[{index}]", MAX_CALLS, "calls in a row")
            check_text(len(message.content), "input")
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
            raise unsupported(f"{param}.type", f"{name_of(kind)} items")
