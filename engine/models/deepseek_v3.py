"""DeepSeek-V3 and R1: DeepSeek-V2 with sigmoid routing."""

from dataclasses import replace

from ..hf_config import HFConfig
from ..spec import ExpertRouting, ModelSpec
from . import deepseek_v2

ARCHITECTURE = "DeepseekV3ForCausalLM"


def read_spec(config: HFConfig) -> ModelSpec:
    routing = read_routing(config.with_defaults(n_group=8, topk_group=4, routed_scaling_factor=2.5))
    interleaved = config.flag("rope_interleave", True)
    spec = deepseek_v2.build(config, routing, dense=3, shared=1, interleaved=interleaved)
    return with_mtp_layers(config, spec)


def read_routing(config: HFConfig) -> ExpertRouting:
    config.one_of("topk_method", "noaux_tc")
    config.one_of("scoring_func", "sigmoid")
    return ExpertRouting(
        renormalize=config.flag("norm_topk_prob", True),
        sigmoid=True,
        groups=config.count("n_group", 1),
        top_groups=config.count("topk_group", 1),
        scale=config.number("routed_scaling_factor", 1),
    )


def with_mtp_layers(config: HFConfig, spec: ModelSpec) -> ModelSpec:
    mtp = config.count("num_nextn_predict_layers", config.get("num_mtp_layers", 1), least=0)
    return replace(spec, num_mtp_layers=mtp)
