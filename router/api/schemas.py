"""Request bodies. Unknown fields are ignored, and a null is the same as an absent field."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ...wire.errors import RequestError
from ..chat.conversation import MAX_JSON_DEPTH, too_deep

MAX_CHOICES = 128
MAX_PROMPTS = 1024
MAX_LOGPROBS = 20
MAX_TOOLS = 512

TokenId = Annotated[int, Field(ge=0)]
TokenCount = Annotated[int, Field(ge=0, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
StopString = Annotated[str, Field(max_length=4096)]
CacheSalt = Annotated[str, Field(max_length=4096)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


class ModelBody(Body):
    model: str | None = None


class Function(Body):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class JsonSchemaFormat(Body):
    value: dict[str, Any] = Field(alias="schema")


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
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    function_call: Any = None


class ToolFields(Body):
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True


class TemplateFields(Body):
    chat_template_kwargs: dict[str, Any] = {}


class ChatFields(ToolFields, TemplateFields):
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    add_generation_prompt: bool = True
    cache_salt: CacheSalt = ""
    functions: list[Any] = []
    function_call: Any = None


class StreamOptions(Body):
    include_usage: bool = False


class SamplingBody(ModelBody):
    # Other servers and routes act on these, so to ignore them would give a wrong answer.
    foreign_fields: ClassVar[dict[str, str]] = {
        "continue_final_message": "continuing the last message",
        **dict.fromkeys(
            (
                "structured_outputs",
                "guided_json",
                "guided_regex",
                "guided_choice",
                "guided_grammar",
            ),
            "this field; ask for a json_schema format",
        ),
    }

    stream: bool = False
    min_tokens: TokenCount = 0
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: Annotated[list[StopString], Field(max_length=64)] = []
    stop_token_ids: Annotated[list[TokenId], Field(max_length=1024)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: CacheSalt = ""

    @model_validator(mode="before")
    @classmethod
    def _refuse_foreign_fields(cls, data: Any) -> Any:
        for name, feature in cls.foreign_fields.items():
            if isinstance(data, dict) and data.get(name):
                raise unsupported(name, feature)
        return data

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class ChoicesBody(SamplingBody):
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: TokenCount | None = None
    return_token_ids: bool = False
    response_format: dict[str, Any] = {}


class ChatBody(ChoicesBody, ChatFields):
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    modalities: list[Literal["text"]] = []


class CompletionBody(ChoicesBody):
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
    tokens: list[TokenId]


_Body = TypeVar("_Body", bound=Body)


def parse(kind: type[_Body], data: dict[str, Any], within: str = "") -> _Body:
    try:
        return kind.model_validate(data)
    except ValidationError as invalid:
        error = invalid.errors(include_url=False, include_input=False)[0]
        steps = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error["loc"])
        path = (within + steps).removeprefix(".")
        if error["type"] == "missing":
            message, code = f"'{path}' is required", "missing_required_parameter"
        else:
            problem = "Input should be an object" if error["type"] == "model_type" else error["msg"]
            message, code = f"invalid '{path}': {problem}", "invalid_value"
        raise RequestError(message, param=path, code=code) from invalid


def invalid(param: str, problem: str) -> RequestError:
    return RequestError(f"invalid '{param}': {problem}", param=param, code="invalid_value")


def check_depth(value: Any, param: str) -> None:
    if too_deep(value):
        raise invalid(param, f"it is nested more than {MAX_JSON_DEPTH} deep")


def unsupported(param: str, feature: str) -> RequestError:
    message = f"'{param}': this server does not support {feature}"
    return RequestError(message, param=param, code="unsupported_parameter")
