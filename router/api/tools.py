"""Reads tools, `tool_choice` and response formats, which chat nests and /v1/responses does not."""

import re
from collections.abc import Sequence
from typing import Any

from ..chat.conversation import Rules, Schema, Tool
from ..request_limits import MAX_TOOLS, MAX_TOOLS_BYTES, over_limit
from .schemas import (
    Function,
    JsonSchemaFormat,
    ToolFields,
    check_bytes,
    check_json,
    invalid,
    name_of,
    parse,
    unsupported,
)

_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}}


def read_tools(given: Sequence[dict[str, Any]], nested: bool) -> list[Tool]:
    check_bytes(given, "tools", MAX_TOOLS_BYTES)
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(given):
        function, param = _function(entry, f"tools[{index}]", nested)
        if not _NAME.fullmatch(function.name):
            raise invalid(f"{param}.name", "expected 1 to 128 letters, digits or any of _-.:/")
        if function.name in tools:
            raise invalid(f"{param}.name", f"two tools are named '{function.name}'")
        schema = Schema(function.parameters or _NO_PARAMETERS, f"{param}.parameters")
        check_json(schema.value, schema.param)
        if schema.value.get("type", "object") != "object":
            raise invalid(schema.param, "its type must be 'object'")
        tools[function.name] = Tool(
            function.name, function.description, schema.value, function.strict, schema.param
        )
    return list(tools.values())


def read_rules(
    body: ToolFields, tools: Sequence[Tool], answer: Schema | None, nested: bool
) -> Rules:
    def find(entry: Any, param: str) -> Tool:
        function, param = _function(entry, param, nested)
        for tool in tools:
            if tool.name == function.name:
                return tool
        raise invalid(f"{param}.name", f"'{function.name[:128]}' is not among the tools")

    choice, parallel = body.tool_choice, body.parallel_tool_calls
    check_json(choice, "tool_choice")
    allowed: Sequence[Tool]
    match choice:
        case "auto" | "required" | "none":
            mode, allowed = choice, [] if choice == "none" else tools
        case {"type": "allowed_tools"}:
            fields, param = _inner(choice, "tool_choice", "allowed_tools" if nested else None)
            mode, listed = fields.get("mode"), fields.get("tools")
            if mode not in ("auto", "required"):
                raise invalid(f"{param}.mode", "expected 'auto' or 'required'")
            if not isinstance(listed, list):
                raise invalid(f"{param}.tools", "expected a list of tools")
            if len(listed) > MAX_TOOLS:
                raise over_limit(f"{param}.tools", MAX_TOOLS, "tools")
            named = {find(entry, f"{param}.tools[{i}]").name for i, entry in enumerate(listed)}
            allowed = [tool for tool in tools if tool.name in named]
        case dict():
            mode, allowed, parallel = "required", [find(choice, "tool_choice")], False
        case _:
            raise invalid("tool_choice", "expected 'auto', 'required', 'none' or an object")
    if mode == "required" and not allowed:
        raise invalid("tool_choice", "a call is required, but there is no tool to call")
    return Rules(tools, allowed, mode == "required", parallel, answer)


def read_format(given: dict[str, Any], param: str, nested: bool) -> Schema | None:
    if schema := _read_format(given, param, nested):
        check_json(schema.value, schema.param)
    check_bytes(given, param, MAX_TOOLS_BYTES)  # a response repeats it
    return schema


def _read_format(given: dict[str, Any], param: str, nested: bool) -> Schema | None:
    match given.get("type"):
        case "text" | None if not given.keys() & {"json_schema", "schema"}:
            return None
        case "json_object" if "schema" in given:  # llama.cpp's form
            return Schema(parse(JsonSchemaFormat, given, param).value, f"{param}.schema")
        case "json_object":
            return Schema({"type": "object"}, param)
        case "json_schema":
            fields, param = _inner(given, param, "json_schema" if nested else None)
            return Schema(parse(JsonSchemaFormat, fields, param).value, f"{param}.schema")
        case _:
            problem = "expected 'text', 'json_object', or 'json_schema' with a schema"
            raise invalid(f"{param}.type", problem)


def _function(entry: Any, param: str, nested: bool) -> tuple[Function, str]:
    if not isinstance(entry, dict):
        raise invalid(param, "expected an object")
    if (kind := entry.get("type") or "function") != "function":
        raise unsupported(f"{param}.type", f"{name_of(kind)} tools, only functions")
    fields, param = _inner(entry, param, "function" if nested else None)
    return parse(Function, fields, param), param


def _inner(fields: dict[str, Any], param: str, key: str | None) -> tuple[dict[str, Any], str]:
    if key is None:
        return fields, param
    if not isinstance(fields.get(key), dict):
        raise invalid(f"{param}.{key}", "expected an object")
    return fields[key], f"{param}.{key}"
