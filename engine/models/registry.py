"""Finds a checkpoint's family, and refuses what no family computes exactly.

A family is a module in this folder that is named for its `model_type`, and has:
- `ARCHITECTURE`, the class name that config.json lists under `architectures`;
- `MULTIMODAL = True`, if its text model is described under `text_config`;
- `READS`, if it reads any keys that every other family is refused for;
- `read_spec(config: HFConfig) -> ModelSpec`. A missing key that changes the arithmetic gets
  transformers' default. A missing or wrong size is refused, at the latest by a tensor's shape.
"""

import pkgutil
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from ...common.checkpoint import Checkpoint
from ...common.errors import StartupError
from .. import models
from ..hf_config import HFConfig
from ..quantization.config import read_quant_config
from ..spec import ModelSpec

_UNIMPLEMENTED_KEYS = (
    "attention_chunk_size",
    "attn_logit_softcapping",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "llama_4_scaling",
    "per_layer_config",
    "use_bidirectional_attention",
)
# The last two are older names of the first two.
_LAYER_TYPES = ("full_attention", "linear_attention", "sliding_attention", "attention", "mamba")


def families() -> dict[str, ModuleType]:
    """By `model_type`."""
    names = [found.name for found in pkgutil.iter_modules(models.__path__)]
    modules = {name: import_module(f"{models.__name__}.{name}") for name in names}
    return {name: module for name, module in modules.items() if hasattr(module, "ARCHITECTURE")}


def read_spec(checkpoint: Checkpoint) -> ModelSpec:
    """Raises StartupError, naming the feature, for a model that would not be computed exactly."""
    config = HFConfig(checkpoint.config, checkpoint.name)
    family = families().get(model_type := str(config.get("model_type")))
    declared = config.get("architectures") or (family.ARCHITECTURE if family else model_type)
    declared = declared[0] if isinstance(declared, list) else declared
    if family is None or declared != family.ARCHITECTURE:
        supported = ", ".join(f"{name} ({each.ARCHITECTURE})" for name, each in families().items())
        raise StartupError(
            f"{checkpoint.name} is a {declared} (model_type {model_type}); "
            f"the supported model types are {supported}"
        )
    config = config.merged() if getattr(family, "MULTIMODAL", False) else config
    read_quant_config(checkpoint)
    _refuse_unimplemented(config, getattr(family, "READS", ()))
    spec: ModelSpec = family.read_spec(config)
    if "sliding_attention" in config.sequence("layer_types") and not spec.windows:
        config.unsupported(f"sliding window attention in a {model_type} model (layer_types)")
    for kind in () if spec.recurrent_layers else config.sequence("layer_types"):
        if kind in ("linear_attention", "mamba"):
            config.unsupported(f"layers of type '{kind}' in a {model_type} model (layer_types)")
    if any(moe.top_k > moe.num_experts for moe in spec.moe_layers):
        config.invalid("num_experts_per_tok exceeds the number of experts")
    return spec


def _refuse_unimplemented(config: HFConfig, handled: Sequence[str]) -> None:
    # Gemma has `hidden_activation`, and some of its configs a stale `hidden_act` beside that.
    if config.get("hidden_act", "silu") not in ("silu", "swish") and not config.get(
        "hidden_activation"
    ):
        config.unsupported(f"the activation '{config.get('hidden_act')}' (hidden_act)")
    for kind in config.sequence("layer_types"):
        if kind not in _LAYER_TYPES:
            config.unsupported(f"layers of type '{kind}' (layer_types)")
    if not config.get("is_causal", True):
        config.unsupported("bidirectional attention (is_causal)")
    for key in _UNIMPLEMENTED_KEYS:
        if config.get(key) and key not in handled:
            config.unsupported(key)
