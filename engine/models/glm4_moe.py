"""GLM-4.5 and 4.6: DeepSeek-V3's experts, with grouped-query attention that rotates half a head."""

from dataclasses import replace

from ..hf_config import HFConfig
from ..spec import ModelSpec
from . import deepseek_v2, deepseek_v3, llama

ARCHITECTURE = "Glm4MoeForCausalLM"


def read_spec(config: HFConfig) -> ModelSpec:
    attention = replace(llama.read_attention(config), qk_norm=config.flag("use_qk_norm"))
    mlps = deepseek_v2.read_mlps(config, deepseek_v3.read_routing(config), dense=1, shared=1)
    spec = llama.build(config, llama.partly_rotary(config, attention, 0.5), mlps, eps=1e-5)
    return deepseek_v3.with_mtp_layers(config, spec)
