"""Reads the input items of /v1/responses as messages."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...chat.conversation import Call, Message
from ...chat.tool_formats.base import to_json
from ...limits import MAX_CALLS, MAX_MESSAGES, over_limit
from ..bodies import invalid, name_of, parse, unsupported
from ..content import LeftOutMedia, unseal
from ..job import Json
from ..tools import OpenCalls
from .messages import read_text
from .schemas import (
    CallItem,
    CustomCallItem,
    MessageItem,
    ReasoningItem,
    ReferenceItem,
    ResultItem,
    ToolSearchItem,
)
from .tools import OpenAiTools, flat_name

# What a hosted tool's item says of its work. Its other fields may hold whole images.
_HOSTED_FIELDS = "name", "action", "operation", "queries", "arguments", "code", "output", "error"


def read_list(given: Any) -> list[Any]:
    if given is None or isinstance(given, str):
        return [] if given is None else [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise invalid("input", "expected a string or a list of items")
    if len(given) > MAX_MESSAGES:
        raise over_limit("input", MAX_MESSAGES, "items")
    return given


def find_references(items: Sequence[Any]) -> dict[int, str]:
    """The id that each `item_reference` names, by its index."""
    return {
        index: parse(ReferenceItem, item, f"input[{index}]").id
        for index, item in enumerate(items)
        if isinstance(item, dict) and _kind(item) == "item_reference"
    }


def read_items(
    items: Sequence[Any],
    referenced: Mapping[int, Json],
    earlier: Sequence[Message],
    tools: OpenAiTools,
    media: LeftOutMedia,
) -> list[Message]:
    """One reply's reasoning, text and calls are separate items, which are joined again."""
    runs: list[_ItemRun] = []
    calls = OpenCalls("the input before it, or in the previous response", earlier)
    for index, given in enumerate(items):
        item, param = referenced.get(index, given), f"input[{index}]"
        if not isinstance(item, dict):
            raise invalid(param, "expected an object")
        if (message := _read_item(item, param, tools, media)) is None:
            continue
        calls.see(message, f"{param}.call_id", may_repeat=_kind(item) == "custom_tool_call_output")
        if not (runs and runs[-1].take(message, param)):
            runs.append(_ItemRun(message, param))
    messages: list[Message] = []
    for run in runs:
        message = run.message()
        if messages and _is_second_thought(messages[-1], message):
            first = messages.pop()
            thought = first.reasoning + message.reasoning
            message = replace(first, reasoning=thought, calls=message.calls)
        messages.append(message)
    return messages


def _is_second_thought(first: Message, then: Message) -> bool:
    """gpt-oss may say what it will do, think again, and only then call."""
    return first.role == "assistant" and bool(then.calls) and not (first.calls or then.content)


class _ItemRun:
    """Consecutive items that make one message."""

    def __init__(self, first: Message, param: str) -> None:
        self._first, self._param, self._calls = first, param, list(first.calls)
        self._texts = [first.content] if first.content else []

    def take(self, item: Message, param: str) -> bool:
        """Adds the item if it continues this message."""
        if not (self._first.role == item.role == "assistant") or item.reasoning:
            return False
        if self._texts and not (item.calls or self._calls):
            return False
        self._texts += filter(None, [item.content])
        self._calls += item.calls
        if len(self._calls) > MAX_CALLS:
            raise over_limit(param, MAX_CALLS, "calls in a row")
        return True

    def message(self) -> Message:
        content, calls = "".join(self._texts), tuple(self._calls)
        return replace(self._first, content=content, calls=calls, param=self._param)


def _kind(item: Json) -> Any:
    is_reference = "id" in item and not item.keys() & {"role", "content"}
    return item.get("type") or ("item_reference" if is_reference else "message")


def _read_item(item: Json, param: str, tools: OpenAiTools, media: LeftOutMedia) -> Message | None:
    def calling(id_: str, name: str, arguments: str) -> Message:
        return Message("assistant", calls=(Call(id_, name, arguments),))

    match _kind(item):
        case "message":
            message = parse(MessageItem, item, param)
            content = read_text(message.content, f"{param}.content", media)
            return Message("system" if message.role == "developer" else message.role, content)
        case "function_call":
            call = parse(CallItem, item, param)
            return calling(call.call_id, flat_name(call.namespace, call.name), call.arguments)
        case "custom_tool_call":
            custom = parse(CustomCallItem, item, param)
            name = flat_name(custom.namespace, custom.name)
            return calling(custom.call_id, name, to_json({"input": custom.input}))
        case "function_call_output" | "custom_tool_call_output":
            result = parse(ResultItem, item, param)
            output = read_text(result.output, f"{param}.output", media)
            call_id = result.call_id or None  # Codex sends an empty one for a call it cannot read
            return Message("tool", output, name=None if call_id else result.name, call_id=call_id)
        case "tool_search_call":
            search = parse(ToolSearchItem, item, param)
            arguments = (
                search.arguments if isinstance(search.arguments, str) else to_json(search.arguments)
            )
            return calling(search.call_id, "tool_search", arguments) if search.call_id else None
        case "tool_search_output" | "additional_tools":
            found = parse(ToolSearchItem, item, param)
            text = tools.load_all(found.tools, f"{param}.tools")
            return Message("tool" if found.call_id else "system", text, call_id=found.call_id)
        case "reasoning":
            thought = parse(ReasoningItem, item, param)
            text = read_text(thought.content, f"{param}.content", media)
            # With neither, the client has stripped it: a summary is not what the model wrote.
            text = text or unseal(thought.encrypted_content)
            return Message("assistant", reasoning=text) if text else None
        case str(kind) if kind.endswith(("_call", "_call_output")) or kind.startswith("mcp_"):
            work = {name: item[name] for name in _HOSTED_FIELDS if item.get(name) is not None}
            return Message("tool", to_json(work), name=kind[:40])
        case kind:
            raise unsupported(f"{param}.type", f"{name_of(kind)} items")
