"""What all request bodies share. Unknown fields are ignored, and a null is an absent field."""

from collections.abc import Sequence, Sized
from dataclasses import asdict, dataclass
from typing import Annotated, Any, ClassVar, TypeVar

import orjson
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import CoreSchema, PydanticCustomError
from pydantic_core.core_schema import no_info_before_validator_function

from ...common.errors import RequestError
from .. import limits
from ..limits import deeper_than, over_limit

_LONGEST_PARAM = 200  # an error's `param` may quote a key that the client chose
_JSON_SCHEMA_LIMITS = {
    "integer": "maximum",
    "string": "maxLength",
    "array": "maxItems",
    "object": "maxProperties",
}


@dataclass(frozen=True)
class AtMost:
    """A limit on a number or a length. It is checked before any item, so a refusal is quick."""

    limit: int
    unit: str

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return no_info_before_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        described = handler(schema)
        return described | {_JSON_SCHEMA_LIMITS[described["type"]]: self.limit}

    def _check(self, value: Any) -> Any:
        size = len(value) if isinstance(value, Sized) else value
        if isinstance(size, int) and size > self.limit:
            raise PydanticCustomError("limit", "over a limit", asdict(self))
        return value


TokenId = Annotated[int, Field(ge=0)]
TokenCount = Annotated[int, Field(ge=0, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Alternatives = Annotated[int, Field(ge=0), AtMost(limits.MAX_LOGPROBS, "alternatives")]
ShortString = Annotated[str, AtMost(limits.MAX_SHORT_STRING, "characters")]


_Item = TypeVar("_Item")
# A list that stops at its first bad item: a million errors would take seconds to collect.
Items = Annotated[list[_Item], Field(fail_fast=True)]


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


class TemplateFields(Body):
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    # Each API has one of these, and clients send them to the others too.
    reasoning_effort: Any = None
    reasoning: Any = None
    thinking: Any = None


class SamplingBody(ModelBody):
    # Other servers and routes act on these, so to ignore them would give a wrong answer.
    foreign_fields: ClassVar[dict[str, str]] = {
        "bad_words": "banning words; use 'logit_bias'",
        "allowed_token_ids": "a list of allowed tokens; use 'structured_outputs'",
        "prompt_logprobs": "this field; use 'echo' and 'logprobs' on /v1/completions",
        "prompt_embeds": "embeddings as a prompt",
        "truncate_prompt_tokens": "cutting a prompt by tokens",
        "chat_template": "a template in a request; use --chat-template",
        "structural_tag": "structural tags",
        "logits_processors": "logits processors",
        "use_beam_search": "beam search",
        **dict.fromkeys(
            ("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), "this sampler"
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
    repeat_penalty: Annotated[float, Field(gt=0)] | None = None  # llama.cpp's name for it
    logit_bias: Annotated[dict[str, Bias], AtMost(limits.MAX_BIASES, "tokens")] = Field(
        default_factory=dict
    )
    seed: int | None = None
    stop: Annotated[list[ShortString], AtMost(limits.MAX_STOPS, "strings")] = Field(
        default_factory=list
    )
    stop_token_ids: Annotated[list[TokenId], AtMost(limits.MAX_STOP_TOKENS, "tokens")] = Field(
        default_factory=list
    )
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: ShortString = ""
    # vLLM's constraints, then their older names, and then llama.cpp's.
    structured_outputs: dict[str, Any] = Field(default_factory=dict)
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    json_schema: Any = None
    grammar: Any = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_foreign_fields(cls, data: Any) -> Any:
        for name, feature in cls.foreign_fields.items():
            value = data.get(name) if isinstance(data, dict) else None
            if value or (name == "prompt_logprobs" and type(value) is int):
                raise unsupported(name, feature)
        return data

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


_Body = TypeVar("_Body", bound=Body)
_ModelBody = TypeVar("_ModelBody", bound=ModelBody)


def parse(kind: type[_Body], data: dict[str, Any], within: str = "") -> _Body:
    try:
        return kind.model_validate(data)
    except ValidationError as invalid:
        error = invalid.errors(include_url=False, include_input=False)[0]
        steps = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error["loc"])
        path = (within + steps).removeprefix(".")[:_LONGEST_PARAM]
        if error["type"] == "limit":
            raise over_limit(path, **error["ctx"]) from invalid
        if error["type"] == "missing":
            message, code = f"'{path}' is required", "missing_required_parameter"
        else:
            problem = "Input should be an object" if error["type"] == "model_type" else error["msg"]
            message, code = f"invalid '{path}': {problem}", "invalid_value"
        raise RequestError(message, param=path, code=code) from invalid


def parse_for(served: Sequence[str], kind: type[_ModelBody], data: dict[str, Any]) -> _ModelBody:
    """Parses a whole request's body, which may name no model but a `served` one."""
    check_model(served, (body := parse(kind, data)).model)
    return body


def check_model(served: Sequence[str], name: str | None) -> None:
    if name and name not in served:
        names = ", ".join(f"'{each}'" for each in served)
        message = f"the model '{name[:200]}' does not exist; this server has {names}"
        raise RequestError(message, status=404, param="model", code="model_not_found")


def invalid(param: str, problem: str) -> RequestError:
    return RequestError(f"invalid '{param}': {problem}", param=param, code="invalid_value")


def check_json(value: Any, param: str, most_bytes: int = limits.MAX_SCHEMA_BYTES) -> None:
    """Bounds JSON that is passed on as it is: to a template, a grammar or back to the client."""
    if deeper_than(limits.MAX_SCHEMA_DEPTH, value):
        raise over_limit(param, limits.MAX_SCHEMA_DEPTH, "levels of nesting")
    check_bytes(value, param, most_bytes)


def check_bytes(value: Any, param: str, most: int) -> None:
    if len(orjson.dumps(value)) > most:
        raise over_limit(param, most, "bytes of JSON")


def name_of(kind: Any) -> str:
    """Quotes an unsupported `type` field in an error message."""
    return f"'{kind[:40]}'" if isinstance(kind, str) else "such"


def unsupported(param: str, feature: str) -> RequestError:
    message = f"'{param}': this server does not support {feature}"
    return RequestError(message, param=param, code="unsupported_parameter")
