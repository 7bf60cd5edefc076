"""Nemotron Nano 2: `<TOOLCALL>[{"name": ..., "arguments": {...}}, ...]</TOOLCALL>`."""

from .json_calls import JsonCalls


class NemotronCalls(JsonCalls):
    name = "nemotron_json"
    markers, closer = ("<TOOLCALL>",), "</TOOLCALL>"
    grouped = True

    def detect(self, template: str) -> bool:
        return "<TOOLCALL>" in template
