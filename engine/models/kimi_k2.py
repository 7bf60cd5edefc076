"""Kimi K2: DeepSeek-V3 under another model type."""

from . import deepseek_v3

ARCHITECTURE = deepseek_v3.ARCHITECTURE
read_spec = deepseek_v3.read_spec
