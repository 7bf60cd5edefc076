"""Hermes and Qwen: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>` for each call."""

from .json_calls import JsonCalls


class HermesCalls(JsonCalls):
    name = "hermes"
    markers, closer = ("<tool_call>",), "</tool_call>"
    gap = separator = "\n"

    def detect(self, template: str) -> bool:
        return "<tool_call>" in template and "<function=" not in template

    def write_remark(self, text: str) -> str:
        return text + "\n"
