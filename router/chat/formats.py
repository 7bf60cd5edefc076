"""How families of models write tool calls and thoughts."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object with a name and arguments, unless `arguments_marker` is set."""

    name: str
    markers: tuple[str, ...]  # each announces calls; the first is the one that we write
    closer: str = ""
    gap: str = ""  # between the JSON and the marker or closer
    listed: bool = False  # one JSON list holds all of a reply's calls
    separator: str = ", "
    arguments_key: str = "arguments"
    bare: str = ""  # a reply that starts with this may be calls, with no marker
    marker_optional: bool = False
    arguments_marker: str = ""  # a call is the marker, the name, this, and the arguments
    short_ids: bool = False  # the template takes only ids of nine letters or digits

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Calls, given as names and arguments, as the model would write them."""
        marker = "" if self.marker_optional else self.markers[0]
        if self.arguments_marker:
            return "".join(
                marker + name + self.arguments_marker + to_json(arguments)
                for name, arguments in calls
            )
        objects = [{"name": name, self.arguments_key: arguments} for name, arguments in calls]
        if self.listed:
            return marker + self.gap + to_json(objects)
        return self.separator.join(
            marker + self.gap + to_json(call) + self.gap + self.closer for call in objects
        )


MISTRAL_ARGUMENTS, MISTRAL_CALL_ID = "[ARGS]", "[CALL_ID]"

# Granite 3.1 spells its marker as plain text, and sometimes leaves it out.
GRANITE = CallFormat("granite", ("<|tool_call|>", "<tool_call>"), listed=True, bare="[")
HERMES = CallFormat("hermes", ("<tool_call>",), closer="</tool_call>", gap="\n", separator="\n")
LLAMA = CallFormat(
    "llama3_json",
    ("<|python_tag|>",),
    separator="; ",
    arguments_key="parameters",
    bare="{",
    marker_optional=True,
)
MISTRAL = CallFormat("mistral", ("[TOOL_CALLS]",), listed=True, short_ids=True)
MISTRAL_NAMED = replace(MISTRAL, listed=False, separator="", arguments_marker=MISTRAL_ARGUMENTS)


@dataclass(frozen=True)
class ThoughtFormat:
    opener: str
    closer: str


THOUGHT_FORMATS = (ThoughtFormat("<think>", "</think>"), ThoughtFormat("[THINK]", "[/THINK]"))


def find_call_format(parser: str, template: str) -> CallFormat | None:
    """The format that `parser` names, or else the template's. None if that is none of ours."""
    mistral = MISTRAL_NAMED if MISTRAL_ARGUMENTS in template else MISTRAL
    # Qwen3-Coder and GLM put XML between Hermes's markers.
    has_xml_calls = "<function=" in template or "<arg_key>" in template
    for candidate, fits in (
        (mistral, "[TOOL_CALLS]" in template),
        (GRANITE, "<|tool_call|>" in template),
        (HERMES, "<tool_call>" in template and not has_xml_calls),
        (LLAMA, "<|start_header_id|>" in template and "ipython" in template),
    ):
        if candidate.name == parser or (parser == "auto" and fits):
            return candidate
    return None


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
