"""The bodies of /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ... import limits
from ..bodies import (
    AtMost,
    Body,
    Items,
    ModelBody,
    SamplingBody,
    ShortString,
    TemplateFields,
    TokenCount,
)


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Any


class ToolDefinition(Body):
    name: str
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[Any] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputFormat(Body):
    type: Literal["json_schema"]
    value: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class ToolUseBlock(Body):
    id: str
    name: str
    input: Any


class ToolResultBlock(Body):
    tool_use_id: str
    content: Any = None
    is_error: bool = False


class ThinkingBlock(Body):
    thinking: str = ""
    signature: str = ""


class CountTokensBody(ModelBody, TemplateFields):
    messages: Annotated[
        Items[InputMessage], Field(min_length=1), AtMost(limits.MAX_MESSAGES, "messages")
    ]
    system: Any = None
    tools: Annotated[list[dict[str, Any]], AtMost(limits.MAX_TOOLS, "tools")] = Field(
        default_factory=list
    )
    tool_choice: ToolChoice | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # where the format was before `output_config`
    cache_salt: ShortString = ""
    thread: Any = None


class MessagesBody(CountTokensBody, SamplingBody):
    foreign_fields: ClassVar[dict[str, str]] = SamplingBody.foreign_fields | {
        "response_format": "this field on this route; use 'output_config.format'"
    }

    max_tokens: TokenCount
    stop_sequences: Annotated[list[ShortString], AtMost(limits.MAX_STOPS, "strings")] = Field(
        default_factory=list
    )
