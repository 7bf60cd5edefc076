"""Mixtral: Llama with experts in every layer."""

from ..hf_config import HFConfig
from ..spec import ExpertNames, ExpertRouting, ModelSpec, MoESpec
from . import llama

ARCHITECTURE = "MixtralForCausalLM"
_EXPERT = "block_sparse_moe.experts.{}."
NAMES = ExpertNames("block_sparse_moe.gate", _EXPERT + "w1", _EXPERT + "w3", _EXPERT + "w2")


def read_spec(config: HFConfig) -> ModelSpec:
    attention, moe = llama.read_attention(config), read_moe(config, NAMES)
    spec = llama.build(config, attention, moe, eps=1e-5, theta=1e6)
    return llama.with_windows(config, spec, None)


def read_moe(config: HFConfig, names: ExpertNames) -> MoESpec:
    experts, top_k = config.count("num_local_experts", 8), config.count("num_experts_per_tok", 2)
    size = config.count("intermediate_size")
    return MoESpec(experts, top_k, size, ExpertRouting(renormalize=True), names)
