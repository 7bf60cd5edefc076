"""GraniteMoE: Mixtral with stacked expert tensors and four scalar multipliers."""

from ..hf_config import HFConfig
from ..spec import ExpertNames, ModelSpec
from . import granite, mixtral

ARCHITECTURE = "GraniteMoeForCausalLM"
_BLOCK = "block_sparse_moe."
NAMES = ExpertNames(
    _BLOCK + "router.layer", _BLOCK + "input_linear", None, _BLOCK + "output_linear"
)


def read_spec(config: HFConfig) -> ModelSpec:
    return granite.build(config, mixtral.read_moe(config, NAMES))
