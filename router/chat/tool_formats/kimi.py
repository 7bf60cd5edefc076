"""Kimi K2: a section of calls in special tokens, each named `functions.NAME:NUMBER`."""

import re

from ..conversation import Call
from ..lark import literal
from .framed import FramedCalls


class KimiCalls(FramedCalls):
    name = "kimi_k2"
    markers, grouped = ("<|tool_calls_section_begin|>",), True
    before_name, after_name = "<|tool_call_begin|>", "<|tool_call_argument_begin|>"
    after_arguments, closing = "<|tool_call_end|>", "<|tool_calls_section_end|>"

    def detect(self, template: str) -> bool:
        return self.markers[0] in template

    def call_id(self, call: Call, number: int) -> str:
        """The template shows a call's id in place of its name, so the id must be of this form."""
        is_own = call.id.rpartition(":")[0] == f"functions.{call.name}"
        return call.id if is_own else self.write_name(call.name, number)

    def write_name(self, name: str, number: int) -> str:
        return f"functions.{name}:{number}"

    def read_name(self, written: str) -> str:
        return re.sub(r"^functions\.|:[0-9]+$", "", written)

    def name_grammar(self, name: str) -> str:
        return f"{literal(f'functions.{name}:')} /[0-9]{{1,5}}/"
