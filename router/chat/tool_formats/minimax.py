"""MiniMax-M2: `<minimax:tool_call><invoke name="f"><parameter name="k">v</parameter>...`."""

from .tagged import TaggedCalls


class MiniMaxCalls(TaggedCalls):
    name = "minimax_m2"
    markers, grouped = ("<minimax:tool_call>",), True
    opening, separator, closing = "\n", "\n", "\n</minimax:tool_call>"
    before_name, after_name, after_arguments = '<invoke name="', '">\n', "</invoke>"
    before_key, after_key, after_value = '<parameter name="', '">', "</parameter>\n"

    def detect(self, template: str) -> bool:
        return self.markers[0] in template
