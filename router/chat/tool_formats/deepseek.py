"""DeepSeek's two syntaxes: a section of calls in special tokens, with JSON arguments."""

from collections.abc import Sequence
from typing import Any

from .base import to_json
from .framed import FramedCalls


def _token(words: str) -> str:
    bar, space = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return f"<{bar}{words.replace(' ', space)}{bar}>"


class DeepSeekV31Calls(FramedCalls):
    name = "deepseek_v31"
    markers, closing, grouped = (_token("tool calls begin"),), _token("tool calls end"), True
    before_name, after_name = _token("tool call begin"), _token("tool sep")
    after_arguments = _token("tool call end")

    def detect(self, template: str) -> bool:
        return self.markers[0] in template

    def instructions(self, functions: Sequence[dict[str, Any]]) -> str:
        """DeepSeek's templates list no tools. This is the layout that V3.1's model card gives."""
        listed = "".join(
            f"\n### {function['name']}\nDescription: {function['description']}\n\n"
            f"Parameters: {to_json(function['parameters'])}\n"
            for function in functions
        )
        example = self.write([("tool_call_name", "tool_call_arguments")])
        return (
            f"## Tools\nYou have access to the following tools:\n{listed}\n"
            f"IMPORTANT: ALWAYS adhere to this exact format for tool use:\n{example}\n\n"
            "The name must be one of the tools above, and the arguments JSON that fits its "
            "parameters. Several calls may follow each other in one section."
        )


class DeepSeekV3Calls(DeepSeekV31Calls):
    """V3 and R1 name the call's type, and put the arguments in a code fence."""

    name = "deepseek_v3"
    before_name = f"{_token('tool call begin')}function{_token('tool sep')}"
    after_name, after_arguments = "\n```json\n", f"\n```{_token('tool call end')}"
    separator = "\n"

    def detect(self, template: str) -> bool:
        return super().detect(template) and "```json" in template
