"""Kimi K2.5: Kimi K2 beside a vision tower."""

from . import deepseek_v3

ARCHITECTURE = "KimiK25ForConditionalGeneration"
MULTIMODAL = True
read_spec = deepseek_v3.read_spec
