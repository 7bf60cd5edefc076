"""Llama 3: `{"name": ..., "parameters": {...}}`, with or without `<|python_tag|>` before it."""

from .json_calls import JsonCalls


class Llama3JsonCalls(JsonCalls):
    name = "llama3_json"
    markers, marker_optional, bare = ("<|python_tag|>",), True, "{"
    separator, arguments_key = "; ", "parameters"

    def detect(self, template: str) -> bool:
        return "<|start_header_id|>" in template and "ipython" in template
