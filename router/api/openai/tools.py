"""Reads OpenAI's tools and `tool_choice`. To the model, every kind of tool is a function."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import orjson

from ...chat.conversation import ReplyRules, Tool
from ...limits import MAX_TOOLS, MAX_TOOLS_BYTES, over_limit
from ..bodies import check_bytes, check_json, invalid, name_of, parse, unsupported
from ..constraints import Constraint
from ..tools import ToolSet, check_name, function_tool
from .custom_grammar import pattern_of
from .schemas import CustomTool, Function, Namespace, ToolFields

# OpenAI runs or defines these itself, so the model is not told of them.
_HOSTED: tuple[str, ...] = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "computer",
)
_HOSTED += ("shell", "local_shell", "apply_patch", "programmatic_tool_calling", "tool_search")


@dataclass(frozen=True)
class Origin:
    """A tool as its client knows it."""

    item: Literal["function_call", "custom_tool_call", "tool_search_call"]
    name: str
    namespace: str = ""


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name.lstrip('_')}" if namespace else name


def custom_input(arguments: str) -> str:
    """A custom tool's text, from the arguments of the function that stands for it."""
    try:
        match orjson.loads(arguments):
            case {"input": str(text)}:
                return text
            case dict(named) if [*map(type, named.values())] == [str]:  # under another name
                return "".join(named.values())
    except orjson.JSONDecodeError:
        pass
    return arguments


class OpenAiTools(ToolSet):
    def __init__(self, given: Sequence[dict[str, Any]], nested: bool) -> None:
        super().__init__()
        self._nested = nested
        self.origins: dict[str, Origin] = {}  # by the name that the model sees
        self.loaded: list[dict[str, Any]] = []  # the definitions that came in the input
        check_bytes(given, "tools", MAX_TOOLS_BYTES)
        # Only a search that the client runs can load a deferred tool.
        can_load = any(map(_is_client_search, given))
        for tool, origin, param, is_deferred in self._read_all(given, "tools"):
            self.add(tool, param, is_deferred and can_load)
            self.origins[tool.name] = origin

    def load_all(self, given: Sequence[dict[str, Any]], param: str) -> str:
        """Takes tools that come in the input. Returns the text that describes them."""
        check_bytes(given, param, MAX_TOOLS_BYTES)
        texts, offered = [], len(self._offered)
        for tool, origin, name_param, _ in self._read_all(given, param):
            if tool.name not in self:
                self.add(tool, name_param, deferred=True)
                self.origins[tool.name] = origin
            texts.append(self.load(tool.name))
        if len(self._offered) > offered:
            self.loaded += given
        return "\n".join(texts) or "No tools were found."

    def read_rules(self, body: ToolFields, answer: Constraint | None) -> ReplyRules:
        choice, parallel = body.tool_choice, body.parallel_tool_calls
        check_json(choice, "tool_choice")
        only: list[Tool] | None
        match choice:
            case "auto" | "required" | "none":
                mode, only = choice, [] if choice == "none" else None
            case {"type": "allowed_tools"}:
                key = "allowed_tools" if self._nested else None
                fields, param = inner_fields(choice, "tool_choice", key)
                mode, listed = fields.get("mode"), fields.get("tools")
                if mode not in ("auto", "required"):
                    raise invalid(f"{param}.mode", "expected 'auto' or 'required'")
                if not isinstance(listed, list):
                    raise invalid(f"{param}.tools", "expected a list of tools")
                if len(listed) > MAX_TOOLS:
                    raise over_limit(f"{param}.tools", MAX_TOOLS, "tools")
                only = [
                    self._chosen(entry, f"{param}.tools[{index}]")
                    for index, entry in enumerate(listed)
                    if not self._is_hosted(entry)
                ]
            case dict():
                mode, only, parallel = "required", [self._chosen(choice, "tool_choice")], False
            case _:
                raise invalid("tool_choice", "expected 'auto', 'required', 'none' or an object")
        return self.rules(only, mode == "required", parallel, answer, self._aliases())

    def _aliases(self) -> dict[str, str]:
        """Prompts name a namespace's tools without it, so a model may call them so."""
        counts = Counter(origin.name for origin in self.origins.values())
        origins = self.origins.items()
        return {o.name: name for name, o in origins if o.namespace and counts[o.name] == 1}

    def _chosen(self, entry: Any, param: str) -> Tool:
        if not isinstance(entry, dict):
            raise invalid(param, "expected an object")
        if entry.get("type") == "custom" and not self._nested:
            entry = entry | {"type": "function"}
        function, param = self._function(entry, param)
        namespace = entry.get("namespace")
        name = flat_name(namespace if isinstance(namespace, str) else "", function.name)
        return self.find(name if name in self else self._aliases().get(name, name), f"{param}.name")

    def _read_all(
        self, given: Sequence[dict[str, Any]], within: str
    ) -> Iterator[tuple[Tool, Origin, str, bool]]:
        """Each tool, with the path of its name and whether it is deferred."""
        for index, entry in enumerate(given):
            param = f"{within}[{index}]"
            if entry.get("type") == "namespace" and not self._nested:
                namespace = parse(Namespace, entry, param)
                check_name(namespace.name, f"{param}.name")
                for place, inner in enumerate(namespace.tools):
                    found = self._read(inner, f"{param}.tools[{place}]", namespace.name)
                    tool = found[0]
                    if place == 0 and namespace.description:
                        about = f"About the {namespace.name} tools: {namespace.description}"
                        tool = replace(tool, description=f"{tool.description}\n\n{about}".lstrip())
                    yield tool, *found[1:]
            elif not self._is_hosted(entry):
                yield self._read(entry, param, "")

    def _read(
        self, entry: dict[str, Any], param: str, namespace: str
    ) -> tuple[Tool, Origin, str, bool]:
        given: Function | CustomTool
        if entry.get("type") == "custom" and not self._nested:
            given = parse(CustomTool, entry, param)
            tool, origin = (
                _custom_tool(given, param),
                Origin("custom_tool_call", given.name, namespace),
            )
        else:
            if is_search := _is_client_search(entry) and not self._nested:
                entry = entry | {"type": "function", "name": "tool_search"}
            given, param = self._function(entry, param)
            tool = function_tool(
                given.name, given.description, given.parameters, given.strict, f"{param}.parameters"
            )
            origin = Origin(
                "tool_search_call" if is_search else "function_call", given.name, namespace
            )
        name = flat_name(namespace, check_name(given.name, f"{param}.name"))
        return replace(tool, name=name), origin, f"{param}.name", given.defer_loading

    def _function(self, entry: dict[str, Any], param: str) -> tuple[Function, str]:
        if (kind := entry.get("type") or "function") != "function":
            raise unsupported(f"{param}.type", f"{name_of(kind)} tools here")
        fields, param = inner_fields(entry, param, "function" if self._nested else None)
        return parse(Function, fields, param), param

    def _is_hosted(self, entry: Any) -> bool:
        kind = entry.get("type") if isinstance(entry, dict) and not self._nested else None
        return isinstance(kind, str) and kind.startswith(_HOSTED) and not _is_client_search(entry)


def _is_client_search(entry: dict[str, Any]) -> bool:
    return entry.get("type") == "tool_search" and entry.get("execution") == "client"


def _custom_tool(given: CustomTool, param: str) -> Tool:
    def taking(text: dict[str, Any]) -> dict[str, Any]:
        properties = {"input": {"type": "string"} | text}
        return {"type": "object", "properties": properties, "required": ["input"]}

    format, description, enforced = given.format, given.description, None
    param = f"{param}.format.definition"
    if format.type == "grammar":
        check_json(format.definition, param)
        kind = "Lark grammar" if format.syntax == "lark" else "regular expression"
        description += f"\n\nThe input must match this {kind}:\n{format.definition}"
        if pattern := pattern_of(format):
            enforced = taking({"pattern": pattern})
    shown = taking({"description": "The tool's whole input, as free text."})
    return Tool(given.name, description.lstrip(), shown, False, param, enforced)


def inner_fields(fields: dict[str, Any], param: str, key: str | None) -> tuple[dict[str, Any], str]:
    if key is None:
        return fields, param
    if not isinstance(fields.get(key), dict):
        raise invalid(f"{param}.{key}", "expected an object")
    return fields[key], f"{param}.{key}"
