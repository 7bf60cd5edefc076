"""gpt-oss: windows in every other layer, sinks, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from ..hf_config import HFConfig
from ..spec import SWIGLU_ALPHA, SWIGLU_LIMIT, ExpertNames, ModelSpec
from . import llama, mixtral

ARCHITECTURE = "GptOssForCausalLM"
_NAMES = ExpertNames(
    "mlp.router", "mlp.experts.gate_up_proj", None, "mlp.experts.down_proj", interleaved=True
)
_YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096}


def read_spec(config: HFConfig) -> ModelSpec:
    for key, value in (("swiglu_alpha", SWIGLU_ALPHA), ("swiglu_limit", SWIGLU_LIMIT)):
        if config.number(key, value) != value:
            config.unsupported(f"a {key} other than {value}")
    config = config.with_defaults(num_local_experts=128, num_experts_per_tok=4)
    if not config.get("rope_scaling"):
        config = config.with_defaults(rope_parameters=_YARN | {"truncate": False})
    attention = replace(llama.read_attention(config, default_head_dim=64), sinks=True)
    moe = replace(mixtral.read_moe(config, _NAMES), activation="clamped_swiglu")
    spec = llama.build(config, attention, moe, eps=1e-5, theta=150_000)
    return llama.with_windows(config, spec, 128, lambda index: index % 2 == 0)
