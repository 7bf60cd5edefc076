"""Gemma 4's unified models, which have no towers, per-layer embeddings or experts."""

from ..hf_config import HFConfig
from ..spec import ModelSpec
from . import gemma4_text

ARCHITECTURE = "Gemma4UnifiedForConditionalGeneration"
MULTIMODAL = True
READS = gemma4_text.READS


def read_spec(config: HFConfig) -> ModelSpec:
    plain = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    config = HFConfig(config.values | plain, config.model)
    return gemma4_text.read_spec(config.with_defaults(sliding_window=1024))
