"""Reads a Messages request's system prompt, messages and tools as a conversation."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from ....common.errors import RequestError
from ...chat.conversation import Call, Conversation, Message, ReplyRules, Schema, Tool
from ...chat.history import History
from ...chat.tool_formats.base import to_json
from ...limits import MAX_CALLS, MAX_TOOLS_BYTES, over_limit
from ...model import Model
from ...requests.chat_turn import read_history
from ..bodies import check_bytes, check_json, invalid, parse
from ..constraints import Constraint
from ..content import LeftOutMedia, continuing, reasoning_wish, template_variables, unseal
from ..errors import THREAD_CODE
from ..job import Json
from ..tools import OpenCalls, ToolSet, check_name, function_tool
from .blocks import read_input
from .schemas import CountTokensBody, ThinkingBlock, ToolDefinition, ToolResultBlock, ToolUseBlock

Blocks = Iterable[tuple[Json, str]]  # each with its path

# Claude Code starts its system prompt with this line, which differs from request to request.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_REMINDER = "<system-reminder>"


class MessagesReader:
    def __init__(self, model: Model, body: CountTokensBody) -> None:
        if body.thread:
            message = "'thread': this server keeps no threads; send the whole conversation"
            raise RequestError(message, param="thread", code=THREAD_CODE)
        self._body, self._tools, self._media = body, ToolSet(), LeftOutMedia()
        self._calls = OpenCalls("an assistant message before it")
        self._read_tools()
        effort = body.output_config.effort if body.output_config else None
        wish = reasoning_wish(body, effort)
        self.history: History = read_history(model, self._conversation(), wish)

    def format(self) -> Schema | None:
        config, older = self._body.output_config, self._body.output_format
        if not (format := (config and config.format) or older):
            return None
        param = "output_format.schema" if format is older else "output_config.format.schema"
        check_json(format.value, param)
        return Schema(format.value, param, strict=False)

    def rules(self, answer: Constraint | None) -> ReplyRules:
        if (choice := self._body.tool_choice) is None:
            return self._tools.rules(None, False, True, answer)
        only: list[Tool] | None = None if choice.type != "none" else []
        if choice.type == "tool":
            only = [self._tools.find(choice.name, "tool_choice.name")]
        parallel = not (choice.disable_parallel_tool_use or only)
        return self._tools.rules(only, choice.type in ("any", "tool"), parallel, answer)

    def _read_tools(self) -> None:
        """A tool with a type of its own is one that Anthropic runs or defines, and is left out."""
        given = self._body.tools
        check_bytes(given, "tools", MAX_TOOLS_BYTES)
        # With Anthropic's own search left out, nothing could load a deferred tool.
        can_load = not any(str(entry.get("type")).startswith("tool_search") for entry in given)
        for index, entry in enumerate(given):
            param = f"tools[{index}]"
            if entry.get("type") == "function":
                raise invalid(f"{param}.type", "this route takes a name and an input_schema")
            if entry.get("type") in (None, "custom"):
                tool = parse(ToolDefinition, entry, param)
                examples = "".join(f"\nExample input: {to_json(x)}" for x in tool.input_examples)
                name, description = (
                    check_name(tool.name, f"{param}.name"),
                    tool.description + examples,
                )
                read = function_tool(
                    name, description, tool.input_schema, tool.strict, f"{param}.input_schema"
                )
                self._tools.add(read, f"{param}.name", tool.defer_loading and can_load)

    def _conversation(self) -> Conversation:
        body = self._body
        texts = (_BILLING.sub("", self._text(*each)) for each in _blocks(body.system, "system"))
        system = "\n\n".join(filter(None, texts))
        messages = [Message("system", system, param="system")] if system else []
        # Consecutive messages of one role are one turn.
        for role, run in groupby(enumerate(body.messages), lambda entry: entry[1].role):
            contents = [(message.content, f"messages[{index}]") for index, message in run]
            blocks = (
                x for content, param in contents for x in _blocks(content, f"{param}.content")
            )
            param = contents[0][1]
            if role == "assistant":
                messages.append(self._reply(blocks, param))
            elif role == "user":
                messages += self._user_turn(blocks, param)
            else:
                messages.append(Message("system", self._join(blocks), param=param))
        self._media.check(messages, bool(body.tools))
        variables, last = template_variables(body), messages[-1]
        is_prefill = last.role == "assistant" and not last.calls
        if is_prefill and not last.content and len(messages) > 1:
            messages, is_prefill = messages[:-1], False
        conversation = Conversation(messages, self._tools.listed, variables, True, body.cache_salt)
        return continuing(conversation) if is_prefill else conversation

    def _reply(self, blocks: Blocks, within: str) -> Message:
        texts, thoughts, calls = [], [], []
        for block, param in blocks:
            if block["type"] == "thinking":
                thought = parse(ThinkingBlock, block, param)
                thoughts.append(unseal(thought.signature) or thought.thinking)
            elif block["type"] == "tool_use":
                use = parse(ToolUseBlock, block, param)
                calls.append(Call(use.id, use.name, read_input(use.input)))
            elif block["type"] != "redacted_thinking":
                texts.append(self._text(block, param))
        if len(calls) > MAX_CALLS:
            raise over_limit(f"{within}.content", MAX_CALLS, "calls")
        reply = Message("assistant", "".join(texts), "".join(thoughts), tuple(calls), param=within)
        self._calls.see(reply, within)
        return reply

    def _user_turn(self, blocks: Blocks, within: str) -> list[Message]:
        results, texts = [], []
        for block, param in blocks:
            if block["type"] != "tool_result":
                texts.append(self._text(block, param))
                continue
            result = parse(ToolResultBlock, block, param)
            text = self._join(_blocks(result.content, f"{param}.content"))
            if result.is_error and "error" not in text[:20].lower():
                text = f"Error: {text}"
            results.append(Message("tool", text, call_id=result.tool_use_id, param=param))
            self._calls.see(results[-1], f"{param}.tool_use_id")
        # As a user's turn, Claude Code's reminders would make some templates drop all reasoning.
        if results and all(text.lstrip().startswith(_REMINDER) for text in texts):
            last = replace(results[-1], content="\n\n".join([results[-1].content, *texts]))
            return [*results[:-1], last]
        return [*results, Message("user", "\n".join(texts), param=within)]

    def _join(self, blocks: Blocks) -> str:
        return "\n".join(self._text(block, param) for block, param in blocks)

    def _text(self, block: Json, param: str) -> str:
        """Any block but a thought, a call or a result, as text."""
        match block:
            case {"type": "text", "text": str(text)}:
                return text
            case {"type": "text"}:
                raise invalid(f"{param}.text", "expected a string")
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return _titled(block, text)
            case {"type": "document", "source": {"type": "content", "content": inner}}:
                return _titled(block, self._join(_blocks(inner, f"{param}.source.content")))
            case {"type": "search_result" | "compaction"}:
                return _titled(block, self._join(_blocks(block.get("content"), f"{param}.content")))
            case {"type": "tool_reference", "tool_name": str(name)}:
                return self._tools.load(name)
            case {"type": "tool_addition", "tool": {"name": str(name)}}:
                return self._tools.load(name)
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                return f"The tool {name} can no longer be used."
            case {"type": kind} if kind.endswith(("_tool_use", "_tool_result")):
                return f"[{kind[:40]}: {to_json(_readable(block))}]"
        return self._media.note(block["type"], f"{param}.type")


def _blocks(content: Any, param: str) -> Iterator[tuple[Json, str]]:
    if isinstance(content, str):
        yield {"type": "text", "text": content}, param
    elif isinstance(content, list):
        for index, block in enumerate(content):
            if not (isinstance(block, dict) and isinstance(block.get("type"), str)):
                raise invalid(f"{param}[{index}]", "expected an object with a type")
            yield block, f"{param}[{index}]"
    elif content is not None:
        raise invalid(param, "expected a string or a list of blocks")


def _titled(block: Json, text: str) -> str:
    about = (block.get(name) for name in ("title", "source", "context"))
    return "\n".join([*(line for line in about if isinstance(line, str)), text])


def _readable(value: Any) -> Any:
    """The work of a tool that Anthropic ran, without its encrypted and encoded parts."""
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    hidden = {"cache_control", "encrypted_content", "encrypted_stdout"}
    hidden |= {"data"} if value.get("type") == "base64" else set()
    return {name: _readable(item) for name, item in value.items() if name not in hidden}
