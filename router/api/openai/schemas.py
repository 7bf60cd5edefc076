"""The bodies of OpenAI's routes, and of vLLM's that sit beside them."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from ... import limits
from ..bodies import (
    Alternatives,
    AtMost,
    Body,
    Items,
    ModelBody,
    SamplingBody,
    ShortString,
    TemplateFields,
    TokenCount,
    TokenId,
    unsupported,
)


class Function(Body):
    name: str
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False
    defer_loading: bool = False


class CustomFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Body):
    name: str
    description: str = ""
    format: CustomFormat = CustomFormat()
    defer_loading: bool = False


class Namespace(Body):
    name: str
    description: str = ""
    tools: Annotated[list[dict[str, Any]], AtMost(limits.MAX_TOOLS, "tools")]


class JsonSchemaFormat(Body):
    value: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False


class CalledFunction(Body):
    name: str
    arguments: Any = ""


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None
    name: str | None = None
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Annotated[Items[ToolCall], AtMost(limits.MAX_CALLS, "calls")] = Field(
        default_factory=list
    )
    tool_call_id: str | None = None
    function_call: Any = None


class ToolFields(Body):
    tools: Annotated[list[dict[str, Any]], AtMost(limits.MAX_TOOLS, "tools")] = Field(
        default_factory=list
    )
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True


class ChatFields(ToolFields, TemplateFields):
    messages: Annotated[
        Items[ChatMessage], Field(min_length=1), AtMost(limits.MAX_MESSAGES, "messages")
    ]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    documents: Items[dict[str, Any]] = Field(default_factory=list)
    cache_salt: ShortString = ""
    functions: list[Any] = Field(default_factory=list)
    function_call: Any = None


class StreamOptions(Body):
    model_config = ConfigDict(frozen=True)  # so that its default is not copied for each request

    include_usage: bool = False


class ChoicesBody(SamplingBody):
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1), AtMost(limits.MAX_CHOICES, "choices")] = 1
    max_tokens: TokenCount | None = None
    n_predict: Annotated[int, Field(lt=2**31)] = -1  # llama.cpp's name for it; negative is no limit
    return_token_ids: bool = False
    response_format: dict[str, Any] = Field(default_factory=dict)

    @property
    def token_limit(self) -> int | None:
        return (
            self.n_predict if self.max_tokens is None and self.n_predict >= 0 else self.max_tokens
        )


class ChatBody(ChoicesBody, ChatFields):
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    modalities: Items[Literal["text"]] = Field(default_factory=list)


class CompletionBody(ChoicesBody):
    foreign_fields: ClassVar[dict[str, str]] = SamplingBody.foreign_fields | dict.fromkeys(
        ("continue_final_message", "documents"), "this field on this route; use chat"
    )

    prompt: Any
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True
    suffix: str = ""
    best_of: int | None = None


class TokenizeBody(ModelBody):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: Items[TokenId]


class TextOptions(Body):
    format: dict[str, Any] = Field(default_factory=dict)


class ResponsesBody(SamplingBody, ToolFields, TemplateFields):
    foreign_fields: ClassVar[dict[str, str]] = SamplingBody.foreign_fields | {
        "response_format": "this field on this route; use 'text.format'",
        "max_tokens": "this field on this route; use 'max_output_tokens'",
        "n_predict": "this field on this route; use 'max_output_tokens'",
        "continue_final_message": "this field on this route; use chat",
        "documents": "this field on this route; use chat",
    }

    input: Any = None
    instructions: str | None = None
    previous_response_id: ShortString | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    text: TextOptions = TextOptions()
    metadata: Annotated[dict[ShortString, ShortString], AtMost(limits.MAX_METADATA, "entries")] = (
        Field(default_factory=dict)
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
    namespace: str = ""
    arguments: str


class CustomCallItem(Body):
    call_id: str
    name: str
    namespace: str = ""
    input: str


class ResultItem(Body):
    call_id: str | None = None
    name: str | None = None
    output: Any


class ToolSearchItem(Body):
    """A search for tools, what it found, or tools that the client adds."""

    call_id: str | None = None
    arguments: Any = None
    tools: Annotated[list[dict[str, Any]], AtMost(limits.MAX_TOOLS, "tools")] = Field(
        default_factory=list
    )


class ReasoningItem(Body):
    content: Any = None
    encrypted_content: str = ""


class ReferenceItem(Body):
    id: ShortString
