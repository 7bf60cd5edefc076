"""The OpenAPI document, made from the request bodies.

Fields that take several shapes are typed `Any` and read by hand, so that errors can name the exact
field. Their schemas are therefore written out here.
"""

from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any, get_args

from fastapi import Request, Response
from pydantic.json_schema import models_json_schema

from ..chat.reasoning import Effort
from ..limits import MAX_MESSAGES, MAX_PROMPTS, MAX_TOOLS
from .anthropic import schemas as anthropic
from .bodies import Body, ModelBody, SamplingBody
from .job import Json
from .middleware import OPEN_PATHS, json_response
from .openai import schemas
from .openai.messages import TEXT_PARTS


class TokenizeChatBody(ModelBody, schemas.ChatFields):
    return_token_strs: bool = False


_POSTS: dict[str, tuple[str, list[type[Body]]]] = {
    "/v1/chat/completions": ("Answers a conversation", [schemas.ChatBody]),
    "/v1/responses": ("Answers in the Responses format", [schemas.ResponsesBody]),
    "/v1/messages": ("Answers in Anthropic's Messages format", [anthropic.MessagesBody]),
    "/v1/messages/count_tokens": ("Counts a Messages prompt", [anthropic.CountTokensBody]),
    "/v1/completions": ("Continues a text or token ids", [schemas.CompletionBody]),
    "/tokenize": (
        "Gives the ids of a text or of messages",
        [schemas.TokenizeBody, TokenizeChatBody],
    ),
    "/detokenize": ("Gives the text of token ids", [schemas.DetokenizeBody]),
}
_GETS = {
    "/v1/models": "Lists the model under each of its names",
    "/v1/models/{name}": "Describes the model",
    "/v1/responses/{id}": "Gives a stored response",
    "/tokenizer_info": "The special tokens and the chat template",
    "/health": "Answers while the router runs",
    "/ready": "Answers 200 when requests can be served",
    "/status": "The workers' state",
    "/trace": "Records an expert-parallel worker's next steps",
    "/metrics": "Metrics for Prometheus",
    "/openapi.json": "This document",
    "/": "A page that shows the workers, with a chat box",
}
_NOT_JSON = {"/metrics": "text/plain", "/": "text/html"}
_PARTS: list[type[Body]] = [
    schemas.Function,
    schemas.JsonSchemaFormat,
    schemas.MessageItem,
    schemas.CallItem,
    schemas.ResultItem,
    schemas.ReasoningItem,
    schemas.CustomTool,
    schemas.Namespace,
    schemas.CustomCallItem,
    schemas.ToolSearchItem,
    schemas.ReferenceItem,
    anthropic.ToolDefinition,
    anthropic.ToolUseBlock,
    anthropic.ToolResultBlock,
    anthropic.ThinkingBlock,
]
_STRING, _OBJECT = {"type": "string"}, {"type": "object"}
_Typed = Callable[[str, Json], Json]  # `_nested` as in chat, or `_flat` as in /v1/responses


async def openapi_route(request: Request) -> Response:
    return json_response(openapi_document())


@cache
def openapi_document() -> Json:
    bodies = [body for _, alternatives in _POSTS.values() for body in alternatives]
    _, found = models_json_schema(
        [(model, "validation") for model in bodies + _PARTS],
        ref_template="#/components/schemas/{model}",
    )
    components: Json = found["$defs"]
    for names, shapes in _shapes().items():
        for name in names.split():
            components[name]["properties"] |= shapes
    nullable = {"type": ["string", "null"]}
    error = _object(message=_STRING, type=_STRING, param=nullable, code=nullable)
    components["Error"] = _object(error=error)
    components["MessagesError"] = _object(
        type=_word("error"), error=_object(type=_STRING, message=_STRING)
    )
    paths: Json = {path: {"get": _operation(summary)} for path, summary in _GETS.items()}
    for path, name in (("/v1/models/{name}", "name"), ("/v1/responses/{id}", "id")):
        in_path = {"name": name, "in": "path", "required": True, "schema": _STRING}
        paths[path]["get"]["parameters"] = [in_path]
    stored = paths["/v1/responses/{id}"]
    stored["get"]["parameters"].append({"name": "cache_salt", "in": "query", "schema": _STRING})
    stored["delete"] = stored["get"] | {"summary": "Deletes a stored response"}
    for path, media_type in _NOT_JSON.items():
        paths[path]["get"]["responses"]["200"]["content"] = {media_type: {}}
    for path in OPEN_PATHS & paths.keys():
        paths[path]["get"]["security"] = []
    for path, (summary, alternatives) in _POSTS.items():
        content = {"application/json": {"schema": _any_of(*map(_reference, alternatives))}}
        operation: Json = _operation(
            summary, "MessagesError" if "/messages" in path else "Error"
        ) | {"requestBody": {"required": True, "content": content}}
        if "stream" in alternatives[0].model_fields:
            operation["responses"]["200"]["content"]["text/event-stream"] = {}
        paths[path] = {"post": operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Warmturn", "version": version("warmturn")},
        "paths": paths,
        "security": [{"key": []}, {"header_key": []}, {}],
        "components": {
            "schemas": components,
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "header_key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }


def _operation(summary: str, error_name: str = "Error") -> Json:
    def answer(description: str, schema: Json) -> Json:
        return {"description": description, "content": {"application/json": {"schema": schema}}}

    error = answer("An error", {"$ref": f"#/components/schemas/{error_name}"})
    return {
        "summary": summary,
        "responses": {"200": answer("The answer", _OBJECT), "default": error},
    }


def _shapes() -> dict[str, Json]:
    """The schemas of the fields that are read by hand, keyed by the bodies that have them."""
    function, schema = _reference(schemas.Function), _reference(schemas.JsonSchemaFormat)
    ids = _list({"type": "integer", "minimum": 0}, minItems=1)
    stops = SamplingBody.model_json_schema()["properties"]["stop"]
    text = _text(*TEXT_PARTS)
    item = _any_of(
        _reference(schemas.MessageItem),
        _flat("function_call", _reference(schemas.CallItem)),
        _flat("function_call_output", _reference(schemas.ResultItem)),
        _flat("reasoning", _reference(schemas.ReasoningItem)),
        _flat("custom_tool_call", _reference(schemas.CustomCallItem)),
        _flat("custom_tool_call_output", _reference(schemas.ResultItem)),
        _flat("tool_search_call", _reference(schemas.ToolSearchItem)),
        _flat("tool_search_output", _reference(schemas.ToolSearchItem)),
        _flat("item_reference", _reference(schemas.ReferenceItem)),
    )
    tool = _any_of(
        _flat("function", function),
        _flat("custom", _reference(schemas.CustomTool)),
        _flat("namespace", _reference(schemas.Namespace)),
    )
    block = _any_of(
        _object(type=_word("text"), text=_STRING),
        _flat("thinking", _reference(anthropic.ThinkingBlock)),
        _flat("tool_use", _reference(anthropic.ToolUseBlock)),
        _flat("tool_result", _reference(anthropic.ToolResultBlock)),
    )
    constraints = _OBJECT | {
        "properties": {
            "json": _OBJECT,
            "regex": _STRING,
            "choice": _list(_STRING),
            "grammar": _STRING,
        }
    }
    prompts = _list(_any_of(_STRING, ids), minItems=1, maxItems=MAX_PROMPTS)
    return {
        "ChatBody CompletionBody ResponsesBody MessagesBody": {
            "stop": _any_of(stops["items"], stops),
            "structured_outputs": constraints,
            **dict.fromkeys(["guided_json", "json_schema"], _OBJECT),
            **dict.fromkeys(["guided_regex", "guided_grammar", "grammar"], _STRING),
            "guided_choice": _list(_STRING),
        },
        "ChatBody TokenizeChatBody ResponsesBody MessagesBody CountTokensBody": {
            "reasoning_effort": _word(*get_args(Effort)),
            "reasoning": _object(effort=_word(*get_args(Effort))),
            "thinking": _object(type=_word("enabled", "adaptive", "disabled")),
        },
        "MessagesBody CountTokensBody": {
            "system": _text("text"),
            "tools": _list(_reference(anthropic.ToolDefinition), maxItems=MAX_TOOLS),
        },
        "InputMessage": {"content": _any_of(_STRING, _list(block))},
        "ToolResultBlock": {"content": _text("text")},
        "Namespace": {"tools": _list(_flat("function", function), maxItems=MAX_TOOLS)},
        "ChatBody TokenizeChatBody": _tool_fields(function, _nested),
        "ChatBody": {"response_format": _format(schema, _nested)},
        "ChatMessage": {"content": _any_of(_text("text"), {"type": "null"})},
        "CalledFunction": {"arguments": _any_of(_STRING, _OBJECT)},
        "CompletionBody": {"prompt": _any_of(_STRING, ids, prompts)},
        "ResponsesBody": _tool_fields(function, _flat)
        | {
            "input": _any_of(_STRING, _list(item, maxItems=MAX_MESSAGES)),
            "tools": _list(tool, maxItems=MAX_TOOLS),
        },
        "TextOptions": {"format": _format(schema, _flat)},
        "MessageItem ReasoningItem": {"content": text},
        "ResultItem": {"output": text},
    }


def _tool_fields(function: Json, typed: _Typed) -> Json:
    tool = typed("function", function)
    tools = _list(tool, maxItems=MAX_TOOLS)
    allowed = typed("allowed_tools", _object(mode=_word("auto", "required"), tools=tools))
    return {
        "tools": tools,
        "tool_choice": _any_of(_word("auto", "required", "none"), tool, allowed),
    }


def _format(schema: Json, typed: _Typed) -> Json:
    return _any_of(_object(type=_word("text", "json_object")), typed("json_schema", schema))


def _text(*kinds: str) -> Json:
    return _any_of(_STRING, _list(_object(type=_word(*kinds), text=_STRING)))


def _nested(kind: str, fields: Json) -> Json:
    return _object(type=_word(kind), **{kind: fields})


def _flat(kind: str, fields: Json) -> Json:
    return {"allOf": [_object(type=_word(kind)), fields]}


def _object(**properties: Any) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _list(items: Json, **bounds: int) -> Json:
    return {"type": "array", "items": items, **bounds}


def _word(*words: str) -> Json:
    return {"type": "string", "enum": list(words)}


def _any_of(*shapes: Json) -> Json:
    return shapes[0] if len(shapes) == 1 else {"anyOf": list(shapes)}


def _reference(model: type[Body]) -> Json:
    return {"$ref": f"#/components/schemas/{model.__name__}"}
