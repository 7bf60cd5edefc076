"""Gives a chat template tools, calls and results, in the way that it takes them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import product
from typing import Any

from ...common.errors import RequestError
from ..text.chat_template import ChatTemplate
from .conversation import Call, Conversation, Message, Tool
from .json_schema import Json
from .normalize import one_call_each
from .tool_formats.base import ToolFormat, as_object
from .tool_formats.json_calls import JsonCalls

Mark = Callable[[str], str]  # wraps each text from the client, so that rendering can find it again

_EMPTY_REPLY = "(no reply)"


@dataclass(frozen=True)
class Marks:
    """How rendering finds its way in a template's output."""

    mark: Mark = str
    anchor: str = "an_anchor"  # no client can guess it
    stand_ins: Collection[int] = ()  # the replies that are rendered as the anchor alone


@dataclass(frozen=True)
class ToolLayout:
    """Each flag says what the template does itself. The layout writes the rest as text."""

    template: ChatTemplate
    format: ToolFormat
    lists_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    writes_remarks: bool = True  # the text that a message has before its calls
    takes_system_message: bool = True
    takes_empty_reply: bool = True
    takes_no_tools: bool = True  # a template that is meant only for tools wants an empty list
    moves_tools: bool = False  # to the latest user message, which would end all reuse there

    @classmethod
    def probe(cls, template: ChatTemplate, format: ToolFormat, is_known: bool) -> "ToolLayout":
        """Finds the layout that leaves most to the template, yet renders all of a sample.

        A template whose format is not known would ask the model for calls that cannot be read.
        """
        ours = cls(template, format)
        ours = replace(ours, takes_no_tools=ours.shows(_TWO_TURNS[:1]))
        ours = replace(
            ours,
            takes_system_message=ours.shows([Message("system", "a_rule"), *_TWO_TURNS]),
            takes_empty_reply=ours.shows([_TWO_TURNS[0], Message("assistant"), _TWO_TURNS[2]]),
        )
        ways = [
            replace(ours, writes_calls=True, writes_results=True),
            replace(ours, writes_calls=True, writes_results=True, writes_remarks=False),
            replace(ours, writes_results=True),
            ours,
        ]
        listings = [True] * is_known + [False] * format.detect(template.source)
        sample = _SAMPLE if format.parallel else one_call_each(_SAMPLE)
        for lists_tools, way in product(listings if is_known else (), ways):
            if (layout := replace(way, lists_tools=lists_tools)).shows(sample, [SAMPLE_TOOL]):
                text = layout.render(Conversation(_TWO_TURNS, [SAMPLE_TOOL]))
                return replace(layout, moves_tools=text.find("its_purpose") > text.find("a_reply"))
        return ours

    def fallbacks(self) -> list["ToolLayout"]:
        """For a template that fails on a request's own schemas or arguments."""
        unlisted = replace(self, lists_tools=False, moves_tools=False)
        as_text = replace(unlisted, writes_calls=False, writes_results=False, writes_remarks=True)
        return [each for each in dict.fromkeys([unlisted, as_text]) if each != self]

    def shows(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> bool:
        """Whether the prompt has the tools, and each text and call, once and in order."""
        try:
            text = self.render(Conversation(messages, tools))
        except RequestError:
            return False
        words = [
            m.content.split() + [c.parsed_arguments()["at"] for c in m.calls] for m in messages
        ]
        wanted = [word for each in words for word in each]
        is_whole = all(text.count(word) == 1 for word in wanted)
        has_tools = all(tool.description in text for tool in tools)
        return is_whole and has_tools and wanted == sorted(wanted, key=text.index)

    def render(
        self, conversation: Conversation, marks: Marks | None = None, now: datetime | None = None
    ) -> str:
        marks = marks or Marks()
        messages, remarks = self._messages(conversation.messages, marks)
        # As in transformers, a prefill ends the prompt wherever the template puts its end.
        end = f"{marks.anchor}_end "
        if prefill := conversation.prefill:
            messages.append({"role": "assistant", "content": prefill.content + end})
            messages[-1] |= self._reasoning(prefill.reasoning)
        tools = [_definition(tool, marks.mark) for tool in conversation.tools]
        if tools and not self.lists_tools:
            self._add_instructions(messages, [tool["function"] for tool in tools])
        listed = {"tools": tools} if tools and self.lists_tools else {}

        def run(given: list[Json], extra: Json, generate: bool = False) -> str:
            none: Json = {} if self.takes_no_tools else {"tools": []}
            variables = none | conversation.template_variables | extra
            return self.template.render(given, generate, variables, now)

        generate = conversation.add_generation_prompt and not prefill
        roles = [message["role"] for message in messages]
        if listed and self.moves_tools and roles.count("user") > 1:
            first = messages[: roles.index("user") + 1]
            text = run(first, listed) + run(messages, {}, generate).removeprefix(run(first, {}))
        else:
            text = run(messages, listed, generate)
        text = _cut_at(end, text) if prefill else text
        return self._put_back(remarks, text) if any(remarks) else text

    def _messages(self, messages: Sequence[Message], marks: Marks) -> tuple[list[Json], list[str]]:
        """Also returns the remark, if any, to put back before each of the calls' openers."""
        arranged: list[Json] = []
        remarks: list[str] = []
        called: dict[str | None, tuple[str, str]] = {}  # the template's id and the name, by id
        merged: dict[int, list[str]] = {}  # texts that join the arranged message at this index
        after_result, number = False, 0
        for index, message in enumerate(messages):
            ids = [self.format.call_id(c, n) for n, c in enumerate(message.calls, number)]
            called |= {c.id: (id_, c.name) for c, id_ in zip(message.calls, ids, strict=True)}
            number += len(ids)
            call_id, called_name = called.get(message.call_id, (message.call_id or "", ""))
            if message.role == "assistant":
                entry, remark = self._reply(message, ids, marks, index in marks.stand_ins)
                if "tool_calls" in entry:
                    remarks += [remark] + [""] * (self.format.openers(len(ids))[1] - 1)
            else:
                # Templates test a system message for being empty, and a mark would fill it.
                is_marked = message.content.strip() or message.role != "system"
                content = marks.mark(message.content) if is_marked else message.content
                entry = {"role": message.role, "content": content}
            if name := message.name or called_name:
                entry["name"] = name
            is_result = message.role == "tool" and not self.writes_results
            if is_result:
                entry = {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
            elif message.role == "tool":
                entry["tool_call_id"] = call_id
            # Many templates insist that the user and the assistant take turns.
            if after_result and entry["role"] == "user":
                merged.setdefault(len(arranged) - 1, []).append(entry["content"])
            else:
                arranged.append(entry)
            after_result = is_result
        for index, texts in merged.items():
            arranged[index]["content"] = "\n".join([arranged[index]["content"], *texts])
        return arranged, remarks

    def _reply(
        self, message: Message, ids: list[str], marks: Marks, stands_in: bool
    ) -> tuple[Json, str]:
        """The template's message, and the remark that it is not given."""
        entry: Json = {"role": "assistant"}
        if stands_in:
            if not (message.calls and self.writes_calls):
                return entry | {"content": marks.anchor}, ""
            # A template that writes calls may also look for them when it writes their results.
            content, values = "", [{"_": marks.anchor}] + [{}] * (len(ids) - 1)
        else:
            has_text = bool(message.content.strip())
            content = marks.mark(message.content) if has_text else message.content
            entry |= self._reasoning(message.reasoning and marks.mark(message.reasoning))
            if not message.calls:
                is_taken = has_text or self.takes_empty_reply
                return entry | {"content": content if is_taken else _EMPTY_REPLY}, ""
            values = [self._arguments(call, marks.mark) for call in message.calls]
        named = [(call.name, value) for call, value in zip(message.calls, values, strict=True)]
        if not self.writes_calls:
            return entry | {
                "content": "\n".join(filter(None, [content, self.format.write(named)]))
            }, ""
        entry["tool_calls"] = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id_, (name, arguments) in zip(ids, named, strict=True)
        ]
        if self.writes_remarks or not content.strip():
            return entry | {"content": content}, ""
        return entry | {"content": ""}, self.format.write_remark(content)

    def _arguments(self, call: Call, mark: Mark) -> Any:
        arguments = call.parsed_arguments()
        is_json = isinstance(self.format, JsonCalls)
        return _mark_strings(arguments if is_json else as_object(arguments), mark)

    def _reasoning(self, text: str) -> Json:
        source = self.template.source
        is_thinking = "message.thinking" in source and "reasoning_content" not in source
        return {"thinking" if is_thinking else "reasoning_content": text} if text else {}

    def _put_back(self, remarks: list[str], text: str) -> str:
        """Openers are counted from the end, since the tools' description may show one too."""
        opener = self.format.openers(1)[0]
        first, *rest = text.rsplit(opener, len(remarks))
        if len(rest) < len(remarks):
            raise RequestError("the model's chat template leaves out some calls", param="messages")
        return first + "".join(a + opener + b for a, b in zip(remarks, rest, strict=True))

    def _add_instructions(self, messages: list[Json], functions: list[Json]) -> None:
        first, instructions = messages[0], self.format.instructions(functions)
        if first["role"] == "system":
            first["content"] += "\n\n" + instructions
        elif self.takes_system_message:
            messages.insert(0, {"role": "system", "content": instructions})
        elif first["role"] == "user":
            first["content"] = f"{instructions}\n\n{first['content']}"
        else:
            messages.insert(0, {"role": "user", "content": instructions})


def _cut_at(end: str, text: str) -> str:
    """The text before `end`, trimmed if the template trimmed the space that `end` has."""
    if (at := text.rfind(end.strip())) < 0:
        message = (
            "the model's chat template does not show the last message, so it cannot be continued"
        )
        raise RequestError(message, param="messages")
    return text[:at] if text.startswith(end, at) else text[:at].rstrip()


def _definition(tool: Tool, mark: Mark) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": _mark_strings(function, mark, only="description")}


def _mark_strings(value: Any, mark: Mark, only: str | None = None, key: str | None = None) -> Any:
    if isinstance(value, dict):
        return {name: _mark_strings(item, mark, only, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_mark_strings(item, mark, only) for item in value]
    return mark(value) if value and isinstance(value, str) and only in (None, key) else value


def sample_calls(*numbers: int, remark: str = "") -> Message:
    calls = (Call(f"{number:09}", "look", f'{{"at": "place_{number}"}}') for number in numbers)
    return Message("assistant", remark, calls=tuple(calls))


def sample_result(number: int) -> Message:
    return Message("tool", f"result_{number}", call_id=f"{number:09}")


SAMPLE_TOOL = Tool(
    "look",
    "its_purpose",
    {"type": "object", "properties": {"at": {"type": "string", "description": "What"}}},
    strict=False,
    param="",
)
_TWO_TURNS = (
    Message("user", "question_1"),
    Message("assistant", "a_reply"),
    Message("user", "question_2"),
)
_SAMPLE = [
    _TWO_TURNS[0],
    *(sample_calls(1, 2, remark="remark_1"), sample_result(1), sample_result(2)),
    *(sample_calls(3, remark="remark_2"), sample_result(3)),
    *_TWO_TURNS[1:],
]
