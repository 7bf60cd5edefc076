"""Qwen3.5 with experts beside a vision tower, as it is published."""

from . import qwen3_5_moe_text

ARCHITECTURE = "Qwen3_5MoeForConditionalGeneration"
MULTIMODAL = True
read_spec = qwen3_5_moe_text.read_spec
