"""Reads chat's messages, and the content parts and response formats that Responses shares.

Chat nests a tool's or a format's fields under a key named after its type, and /v1/responses does
not. That is what `nested` says.
"""

from dataclasses import replace
from typing import Any

from ...chat.conversation import Call, Conversation, Message, Schema
from ...chat.tool_formats.base import to_json
from ...limits import MAX_TEXT_CHARACTERS, MAX_TOOLS_BYTES
from ...model import Model
from ..bodies import check_bytes, check_json, invalid, parse, unsupported
from ..content import LeftOutMedia, continuing, template_variables
from ..tools import OpenCalls, ToolSet
from .schemas import ChatFields, ChatMessage, JsonSchemaFormat, ToolCall
from .tools import inner_fields

TEXT_PARTS = "text", "input_text", "output_text", "reasoning_text"
_DEPRECATED = "the deprecated form of function calling; use 'tools'"


def read_conversation(model: Model, body: ChatFields, tools: ToolSet) -> Conversation:
    for name in ("functions", "function_call"):
        if getattr(body, name):
            raise unsupported(name, _DEPRECATED)
    messages, calls, media = [], OpenCalls("an assistant message before it"), LeftOutMedia()
    for index, given in enumerate(body.messages):
        messages.append(message := _message(given, f"messages[{index}]", media))
        calls.see(message, f"messages[{index}].tool_call_id")
    media.check(messages, bool(body.tools))
    variables = template_variables(body)
    conversation = Conversation(
        messages, tools.listed, variables, body.add_generation_prompt, body.cache_salt
    )
    if body.documents:
        check_json(body.documents, "documents", MAX_TEXT_CHARACTERS)
        if "documents" not in model.format_for(conversation).template.source:
            raise unsupported("documents", "documents with this model, whose template has none")
        variables = variables | {"documents": body.documents}
        conversation = replace(conversation, template_variables=variables)
    if not body.continue_final_message:
        return conversation
    if body.add_generation_prompt and "add_generation_prompt" in body.model_fields_set:
        raise invalid("continue_final_message", "it needs 'add_generation_prompt' to be false")
    if messages[-1].role != "assistant" or messages[-1].calls:
        problem = "the last message must be the assistant's, with no calls"
        raise invalid("continue_final_message", problem)
    return continuing(conversation)


def read_text(content: Any, param: str, media: LeftOutMedia) -> str:
    """Joins content parts into the string that templates expect."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise invalid(param, "expected a string or a list of text parts")
    parts = []
    for index, part in enumerate(content):
        match part:
            case {"type": str(kind)} if kind not in TEXT_PARTS and kind != "refusal":
                parts.append(media.note(kind, f"{param}[{index}].type"))
            case {"type": "refusal", "refusal": str(text)} | {"type": str(), "text": str(text)}:
                parts.append(text)
            case _:
                raise invalid(f"{param}[{index}]", "expected an object with a type and a text")
    return "\n".join(parts)


def _message(message: ChatMessage, param: str, media: LeftOutMedia) -> Message:
    role = message.role
    if role == "function":
        raise unsupported(f"{param}.role", _DEPRECATED)
    if message.function_call:
        raise unsupported(f"{param}.function_call", _DEPRECATED)
    content = read_text(message.content, f"{param}.content", media)
    if role == "assistant":
        calls = (
            _call(call, f"{param}.tool_calls[{i}]") for i, call in enumerate(message.tool_calls)
        )
        reasoning = message.reasoning_content or message.reasoning
        return Message(role, content, reasoning, tuple(calls), message.name, param=param)
    if message.content is None:
        raise invalid(f"{param}.content", f"a {role} message needs content")
    if message.tool_calls:
        raise invalid(f"{param}.tool_calls", "only an assistant message can have calls")
    if role == "tool" and message.tool_call_id is None:
        raise invalid(f"{param}.tool_call_id", "a tool message must name the call that it answers")
    return Message(
        "system" if role == "developer" else role,
        content,
        name=message.name,
        call_id=message.tool_call_id if role == "tool" else None,
        param=param,
    )


def _call(call: ToolCall, param: str) -> Call:
    arguments = call.function.arguments
    if isinstance(arguments, dict):
        arguments = to_json(arguments)
    if not isinstance(arguments, str):
        raise invalid(f"{param}.function.arguments", "expected a string of JSON")
    return Call(call.id, call.function.name, arguments)


def read_format(given: dict[str, Any], param: str, nested: bool) -> Schema | None:
    if schema := _read_format(given, param, nested):
        check_json(schema.value, schema.param)
    check_bytes(given, param, MAX_TOOLS_BYTES)  # /v1/responses echoes it
    return schema


def _read_format(given: dict[str, Any], param: str, nested: bool) -> Schema | None:
    match given.get("type"):
        case "text" | None if not given.keys() & {"json_schema", "schema"}:
            return None
        case "json_object" if "schema" not in given:  # with one, it is llama.cpp's form
            return Schema({"type": "object"}, param)
        case "json_object" | "json_schema" as kind:
            is_nested = nested and kind == "json_schema"
            fields, param = inner_fields(given, param, "json_schema" if is_nested else None)
            format = parse(JsonSchemaFormat, fields, param)
            if format.value is None and not nested:  # only chat's may leave it out
                raise invalid(f"{param}.schema", "expected an object")
            value = {"type": "object"} if format.value is None else format.value
            return Schema(value, f"{param}.schema", format.strict)
        case _:
            problem = "expected 'text', 'json_object', or 'json_schema' with a schema"
            raise invalid(f"{param}.type", problem)
