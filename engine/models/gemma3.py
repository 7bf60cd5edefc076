"""Gemma 3 beside a vision tower, as its sizes from 4B on are published."""

from . import gemma3_text

ARCHITECTURE = "Gemma3ForConditionalGeneration"
MULTIMODAL = True
read_spec = gemma3_text.read_spec
