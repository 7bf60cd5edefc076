"""Qwen3.5 with experts: Qwen3-Next, with the Gated DeltaNet's projections stored apart."""

from ..hf_config import HFConfig
from ..spec import ModelSpec
from . import qwen3_next

ARCHITECTURE = "Qwen3_5MoeForCausalLM"


def read_spec(config: HFConfig) -> ModelSpec:
    always = HFConfig(config.values | {"norm_topk_prob": True}, config.model)
    return qwen3_next.build(config, qwen3_next.read_moe(always))
