"""Qwen3-Coder, Qwen3.5 and Nemotron 3: `<tool_call><function=f><parameter=k>v</parameter>...`."""

from .tagged import TaggedCalls


class QwenXmlCalls(TaggedCalls):
    name = "qwen3_coder"
    markers, opening, closing, separator = ("<tool_call>",), "\n", "\n</tool_call>", "\n"
    before_name, after_name, after_arguments = "<function=", ">\n", "</function>"
    before_key, after_key, after_value = "<parameter=", ">\n", "\n</parameter>\n"
    slips = (before_name,)  # Qwen3-Coder often leaves the marker out after prose

    def detect(self, template: str) -> bool:
        return all(tag in template for tag in ("<tool_call>", "<function=", "<parameter="))
