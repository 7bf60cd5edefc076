"""Mistral Small 3.1 and later: Mistral or Ministral 3 beside a vision tower."""

from ..hf_config import HFConfig
from ..spec import ModelSpec
from . import ministral3, mistral

ARCHITECTURE = "Mistral3ForConditionalGeneration"
MULTIMODAL = True


def read_spec(config: HFConfig) -> ModelSpec:
    is_mistral = config.one_of("model_type", "mistral", "ministral3") == "mistral"
    return mistral.read_spec(config) if is_mistral else ministral3.read_spec(config)
