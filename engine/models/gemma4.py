"""Gemma 4 beside vision and audio towers, as it is published."""

from . import gemma4_text

ARCHITECTURE = "Gemma4ForConditionalGeneration"
MULTIMODAL = True
READS = gemma4_text.READS
read_spec = gemma4_text.read_spec
