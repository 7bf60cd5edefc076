"""Builds each request of a conversation from the server's earlier replies."""

import hashlib
from dataclasses import dataclass
from typing import Any

import orjson

from .conversation import Call, Conversation, Tool, Turn
from .reply import Reply, ToolCall
from .settings import CHAT, COMPLETIONS, Endpoint, Settings
from .words import Span, Wording

# A closed set of arguments, so that a forced call ends within a few tokens on any model.
_TARGETS = ["main", "tests", "docs"]


@dataclass(frozen=True, slots=True)
class Request:
    endpoint: Endpoint
    body: dict[str, Any]
    # Whether the reply should run to its limit. A tool call has to end where it ends.
    fixed_length: bool


@dataclass(frozen=True, slots=True)
class Outcome:
    """What follows from a reply."""

    pause: float
    tool: str | None = None
    missed_call: bool = False


class Dialogue:
    def __init__(self, conversation: Conversation, wording: Wording, settings: Settings) -> None:
        self._conversation = conversation
        self._wording = wording
        self._endpoint = settings.server.endpoint
        self._tool_choice = settings.workload.tool_choice
        self._tools = [self._declare(tool) for tool in conversation.tools]
        self._open_calls: list[str] = []
        system = wording.render(conversation.system)
        if self._tools and self._tool_choice == "text":
            system += "\n\nTools: " + orjson.dumps(self._tools).decode()
            self._tools = []
        self._messages: list[dict[str, Any]] = []
        if system:
            self._messages.append({"role": "system", "content": system})

    def ask(self, turn: Turn) -> Request:
        if self._conversation.body is not None:
            return self._from_file(self._conversation.body)
        text = self._wording.render(turn.text)
        for index, call_id in enumerate(self._open_calls):
            # The planned result goes to the first call, so parallel calls do not multiply it.
            content = "done" if index else text
            self._messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
        if not self._open_calls:
            self._messages.append({"role": "user", "content": text})
        messages = list(self._messages)
        if isinstance(turn.text, str):
            messages[0] = self._tagged(messages[0])
        body: dict[str, Any] = {"max_tokens": turn.output_tokens, "temperature": 0}
        if self._endpoint == COMPLETIONS:
            body["prompt"] = "".join(
                message["content"] + ("" if message["role"] == "assistant" else "\n")
                for message in messages
            )
        else:
            body["messages"] = messages
        if self._tools:
            body |= {"tools": self._tools, "tool_choice": self._choice(turn.call)}
        return Request(self._endpoint, body, fixed_length=not (self._tools and turn.call))

    def hear(self, turn: Turn, reply: Reply) -> Outcome:
        message: dict[str, Any] = {"role": "assistant", "content": "".join(reply.content)}
        if reply.reasoning:
            message["reasoning_content"] = "".join(reply.reasoning)
        self._messages.append(message)
        self._open_calls = []
        if turn.call is None or not self._tools:
            return Outcome(turn.pause)
        tools = {tool.name: tool for tool in self._conversation.tools}
        calls = [call for call in reply.calls.values() if call.name in tools and _is_whole(call)]
        missed = not calls
        if missed:
            # The job must keep its shape on every server, so the planned call is written in.
            arguments = orjson.dumps({"target": _TARGETS[0]}).decode()
            calls = [ToolCall("", turn.call.tool.name, arguments)]
        self._open_calls = [call.id or self._new_id(index) for index, call in enumerate(calls)]
        message["content"] = message["content"] or None
        message["tool_calls"] = [
            {
                "id": call_id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call_id, call in zip(self._open_calls, calls, strict=True)
        ]
        # The wait follows the tool that was really called: that is what a server can learn from.
        pause, name = max((tools[c.name].seconds(turn.call.deviate), c.name) for c in calls)
        return Outcome(pause, name, missed)

    def _new_id(self, index: int) -> str:
        # Mistral's template insists on nine letters or digits.
        return hashlib.sha256(f"{len(self._messages)}/{index}".encode()).hexdigest()[:9]

    def _choice(self, call: Call | None) -> str | dict[str, Any]:
        if call is None:
            return "none"
        if self._tool_choice == "named":
            return {"type": "function", "function": {"name": call.tool.name}}
        return self._tool_choice

    def _declare(self, tool: Tool) -> dict[str, Any]:
        return {
            "type": "function",
            "function": {
                "name": tool.name,
                # Salted, since some templates put the tools before the system prompt.
                "description": self._wording.render((Span(f"tool/{tool.name}", 6),)),
                "parameters": {
                    "type": "object",
                    "properties": {"target": {"type": "string", "enum": _TARGETS}},
                    "required": ["target"],
                    "additionalProperties": False,
                },
            },
        }

    def _from_file(self, body: dict[str, Any]) -> Request:
        if body.get("messages"):
            first, *rest = body["messages"]
            return Request(CHAT, body | {"messages": [self._tagged(first), *rest]}, False)
        prompt, wording = body["prompt"], self._wording
        prompt = wording.tagged(prompt) if isinstance(prompt, str) else wording.tagged_ids(prompt)
        return Request(COMPLETIONS, body | {"prompt": prompt}, False)

    def _tagged(self, message: dict[str, Any]) -> dict[str, Any]:
        content, tag = message.get("content"), self._wording.tagged("")
        if tag and isinstance(content, list):
            return message | {"content": [{"type": "text", "text": tag}, *content]}
        if tag and isinstance(content, str):
            return message | {"content": tag + content}
        return message


def _is_whole(call: ToolCall) -> bool:
    try:
        return isinstance(orjson.loads(call.arguments), dict)
    except ValueError:
        return False
