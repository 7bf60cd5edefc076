"""Granite 3: `<|tool_call|>[{"name": ..., "arguments": {...}}, ...]`."""

from .json_calls import JsonCalls


class GraniteCalls(JsonCalls):
    name = "granite"
    # Granite 3.1 spells its marker as plain text, and sometimes leaves it out.
    markers, bare = ("<|tool_call|>", "<tool_call>"), "["
    grouped = True

    def detect(self, template: str) -> bool:
        return "<|tool_call|>" in template
