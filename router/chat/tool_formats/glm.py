"""GLM: `<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>` for each call."""

from .tagged import TaggedCalls


class Glm45Calls(TaggedCalls):
    """GLM-4.5 and 4.6 put each tag on a line of its own."""

    name = "glm45"
    markers, separator = ("<tool_call>",), "\n"
    after_name, after_arguments = "\n", "</tool_call>"
    before_key, after_key, after_value = "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"

    def detect(self, template: str) -> bool:
        return "<tool_call>" in template and self.before_key in template


class Glm47Calls(Glm45Calls):
    name = "glm47"
    separator = after_name = ""
    after_key, after_value = "</arg_key><arg_value>", "</arg_value>"

    def detect(self, template: str) -> bool:
        return super().detect(template) and self.after_key in template
