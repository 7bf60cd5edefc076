"""Mistral's two syntaxes, which share one parser name. The template tells them apart."""

import hashlib
import re
from collections.abc import Sequence

from ..conversation import Call
from .base import NamedCall, to_json
from .json_calls import JsonCalls


class MistralCalls(JsonCalls):
    """`[TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]`."""

    name = "mistral"
    markers = ("[TOOL_CALLS]",)
    grouped = has_id = True

    def detect(self, template: str) -> bool:
        return "[TOOL_CALLS]" in template

    def call_id(self, call: Call, number: int) -> str:
        """The templates take only ids of nine letters or digits."""
        if re.fullmatch("[A-Za-z0-9]{9}", call.id):
            return call.id
        return hashlib.sha256(call.id.encode()).hexdigest()[:9]


class MistralNamedCalls(MistralCalls):
    """`[TOOL_CALLS]name[ARGS]{...}` for each call."""

    grouped, separator = False, ""
    arguments_marker, id_marker = "[ARGS]", "[CALL_ID]"

    def is_selected(self, parser: str, template: str) -> bool:
        return self.arguments_marker in template and super().is_selected(parser, template)

    def write(self, calls: Sequence[NamedCall]) -> str:
        return "".join(f"[TOOL_CALLS]{name}[ARGS]{to_json(arguments)}" for name, arguments in calls)
