"""The request body of /v1/responses."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ...request_limits import MAX_METADATA
from ..schemas import (
    AtMost,
    Body,
    Items,
    SamplingBody,
    ShortString,
    TemplateFields,
    ToolFields,
    unsupported,
)


class TextOptions(Body):
    format: dict[str, Any] = Field(default_factory=dict)


class ResponsesBody(SamplingBody, ToolFields, TemplateFields):
    foreign_fields: ClassVar[dict[str, str]] = SamplingBody.foreign_fields | {
        "response_format": "this field on this route; use 'text.format'",
        "max_tokens": "this field on this route; use 'max_output_tokens'",
    }

    input: Any = None
    instructions: str | None = None
    previous_response_id: ShortString | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    text: TextOptions = TextOptions()
    metadata: Annotated[dict[ShortString, ShortString], AtMost(MAX_METADATA, "entries")] = Field(
        default_factory=dict
    )
    include: Items[str] = Field(default_factory=list)
    truncation: Literal["auto", "disabled"] = "disabled"
    background: bool = False
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None
    top_logprobs: int = 0

    def check_supported(self) -> None:
        for param, asked, feature in (
            ("background", self.background, "background responses"),
            ("conversation", self.conversation, "conversation objects; use previous_response_id"),
            ("prompt", self.prompt, "stored prompts"),
            ("context_management", self.context_management, "compaction"),
            ("truncation", self.truncation == "auto", "truncating the input"),
            ("top_logprobs", self.top_logprobs, "logprobs on this route"),
            ("include", "message.output_text.logprobs" in self.include, "logprobs on this route"),
        ):
            if asked:
                raise unsupported(param, feature)


class MessageItem(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any


class CallItem(Body):
    call_id: str
    name: str
    arguments: str


class ResultItem(Body):
    call_id: str
    output: Any


class ReasoningItem(Body):
    content: Any = None
