"""A request's tools and its calls' results, checked alike for every API."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..chat.conversation import Message, ReplyRules, Schema, TextConstraint, Tool
from ..chat.tool_formats.base import to_json
from ..limits import MAX_TOOLS, over_limit
from .bodies import check_json, invalid

_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}}


def check_name(name: str, param: str) -> str:
    if not _NAME.fullmatch(name):
        raise invalid(param, "expected 1 to 128 letters, digits or any of _-.:/")
    return name


def function_tool(
    name: str, description: str, parameters: dict[str, Any], strict: bool, param: str
) -> Tool:
    """`param` is the path of `parameters`."""
    check_json(parameters, param)
    if parameters.get("type", "object") != "object":
        raise invalid(param, "its type must be 'object'")
    return Tool(name, description, parameters or _NO_PARAMETERS, strict, param)


class ToolSet:
    """A deferred tool is described in the message that loads it, so earlier tokens do not move."""

    def __init__(self) -> None:
        self.listed: list[Tool] = []  # at the start of the prompt
        self._known: dict[str, Tool] = {}
        self._offered: dict[str, Tool] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._known

    def add(self, tool: Tool, param: str, deferred: bool = False) -> None:
        """`param` is the path of its name."""
        if tool.name in self._known:
            raise invalid(param, f"two tools are named '{tool.name}'")
        if len(self._known) == MAX_TOOLS:
            raise over_limit("tools", MAX_TOOLS, "tools")
        self._known[tool.name] = tool
        if not deferred:
            self.listed.append(tool)
            self._offered[tool.name] = tool

    def load(self, name: str) -> str:
        """Lets the model call a tool from here on. Returns the text that tells it so."""
        if (tool := self._known.get(name)) is None:
            return f"The tool {name} is not available."
        if name in self._offered:
            return f"You can use the tool {name}."
        self._offered[name] = tool
        function = {"name": name, "description": tool.description, "parameters": tool.parameters}
        return f"You can now use this tool: {to_json(function)}"

    def find(self, name: str, param: str) -> Tool:
        if name not in self._offered:
            raise invalid(param, f"'{name[:128]}' is not among the tools")
        return self._offered[name]

    def rules(
        self,
        only: Iterable[Tool] | None,
        must_call: bool,
        parallel: bool,
        answer: Schema | TextConstraint | None,
        aliases: Mapping[str, str] | None = None,
    ) -> ReplyRules:
        offered = list(self._offered.values())
        names = self._offered.keys() if only is None else {tool.name for tool in only}
        allowed = [tool for tool in offered if tool.name in names]
        if must_call and not allowed:
            raise invalid("tool_choice", "a call is required, but there is no tool to call")
        usable = {short: name for short, name in (aliases or {}).items() if name in self._offered}
        return ReplyRules(offered, allowed, must_call, parallel, answer, usable)


class OpenCalls:
    """Refuses a tool result that answers no call, since a model would take it for another's."""

    def __init__(self, where: str, earlier: Sequence[Message] = ()) -> None:
        self._where = where
        self._waiting: Counter[str | None] = Counter()  # some clients give calls the same id
        for message in earlier:
            self._waiting.update(call.id for call in message.calls)
            if self._waiting[message.call_id]:
                self._waiting[message.call_id] -= 1

    def see(self, message: Message, param: str, may_repeat: bool = False) -> None:
        """Takes the next message. `param` names the field with its call id, for errors."""
        self._waiting.update(call.id for call in message.calls)
        if (call_id := message.call_id) is None:
            return
        if self._waiting[call_id]:
            self._waiting[call_id] -= 1
        elif call_id not in self._waiting:
            raise invalid(param, f"the call '{call_id[:128]}' is not in {self._where}")
        elif not may_repeat:
            raise invalid(param, f"the call '{call_id[:128]}' already has a result")
