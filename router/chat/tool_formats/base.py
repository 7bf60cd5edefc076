"""The base class of tool formats."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from ..conversation import Call, ReplyRules, ReplyStart, Tool
from ..cursor import Reading
from ..lark import LarkWriter
from ..reasoning import ReasoningFormat
from ..reply_stream import ReplyStream

NamedCall = tuple[str, Any]  # a name, and arguments as a value


class ToolFormat(ABC):
    """How one family of models writes tool calls: detect it, write it, read it and enforce it."""

    name: str  # the value of --tool-call-parser
    parallel = True  # a message can have several calls
    reasoning: ReasoningFormat | None = None  # if the syntax has its own

    @abstractmethod
    def detect(self, template: str) -> bool:
        """Whether a chat template with this source uses the format."""

    def is_selected(self, parser: str, template: str) -> bool:
        return parser == self.name or (parser == "auto" and self.detect(template))

    @property
    @abstractmethod
    def syntax(self) -> Sequence[str]:
        """All the fixed text of calls. Special tokens in it must reach the reader."""

    @abstractmethod
    def write(self, calls: Sequence[NamedCall]) -> str:
        """Renders calls as the model would write them."""

    @abstractmethod
    def read_reply(self, reply: ReplyStream) -> Reading[None]:
        """Reads a whole reply as it arrives: its reasoning, its content and its calls."""

    @abstractmethod
    def reply_grammar(
        self, lark: LarkWriter, rules: ReplyRules, tags: ReasoningFormat | None, start: ReplyStart
    ) -> str:
        """The expression for a whole reply that keeps to `rules`."""

    @abstractmethod
    def openers(self, calls: int) -> tuple[str, int]:
        """The text that a template writes where calls begin, and how often for so many calls."""

    def write_remark(self, text: str) -> str:
        """Renders the text that a message has before its calls."""
        return text

    def call_id(self, call: Call, number: int) -> str:
        """The id to give the template, for the call with this number in the conversation."""
        return call.id

    def instructions(self, functions: Sequence[dict[str, Any]]) -> str:
        """Describes tools, for a template that does not."""
        listed = "\n".join(map(to_json, functions))
        example = self.write([("TOOL_NAME", {"PARAMETER": "VALUE"})])
        return (
            f"You can use these tools:\n<tools>\n{listed}\n</tools>\n"
            f"To use a tool, reply in this form:\n{example}"
        )


def names_of(tool: Tool, rules: ReplyRules) -> list[str]:
    """The names by which a model may call a tool."""
    aliases = [alias for alias, name in rules.aliases.items() if name == tool.name]
    return [tool.name, *(a for a in aliases if all(a != other.name for other in rules.offered))]


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_object(arguments: Any) -> dict[str, Any]:
    """Arguments for a syntax that has only named ones. Broken JSON is shown as it was written."""
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}
