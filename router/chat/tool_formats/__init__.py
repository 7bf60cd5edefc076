"""The syntaxes in which models write tool calls, one file each, over a few shared shapes.

To add one, subclass `JsonCalls`, `FramedCalls` or `TaggedCalls` in a new file, list it in
`TOOL_FORMATS`, and add its name to `ToolCallParser` in the settings.
"""

from .base import ToolFormat
from .deepseek import DeepSeekV3Calls, DeepSeekV31Calls
from .gemma4 import Gemma4Calls
from .glm import Glm45Calls, Glm47Calls
from .granite import GraniteCalls
from .harmony import HarmonyCalls
from .hermes import HermesCalls
from .kimi import KimiCalls
from .llama3_json import Llama3JsonCalls
from .minimax import MiniMaxCalls
from .mistral import MistralCalls, MistralNamedCalls
from .nemotron import NemotronCalls
from .qwen_xml import QwenXmlCalls

# The first that matches is used, so a format goes before any whose markers it also has.
TOOL_FORMATS = (
    HarmonyCalls(),
    Gemma4Calls(),
    KimiCalls(),
    DeepSeekV3Calls(),
    DeepSeekV31Calls(),
    MiniMaxCalls(),
    Glm47Calls(),
    Glm45Calls(),
    QwenXmlCalls(),
    NemotronCalls(),
    MistralNamedCalls(),
    MistralCalls(),
    GraniteCalls(),
    HermesCalls(),
    Llama3JsonCalls(),
)


def find_tool_format(parser: str, template: str) -> ToolFormat | None:
    """The format that --tool-call-parser names or, for "auto", the template's if it is known."""
    return next((found for found in TOOL_FORMATS if found.is_selected(parser, template)), None)
