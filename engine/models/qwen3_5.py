"""Dense Qwen3.5 beside a vision tower, as it is published."""

from . import qwen3_5_text

ARCHITECTURE = "Qwen3_5ForConditionalGeneration"
MULTIMODAL = True
read_spec = qwen3_5_text.read_spec
