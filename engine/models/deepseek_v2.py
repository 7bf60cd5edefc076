"""DeepSeek-V2: latent attention, shared experts, and dense first layers."""

from dataclasses import replace

from ..hf_config import HFConfig
from ..spec import ExpertRouting, MLASpec, MLPSpec, ModelSpec, MoESpec
from . import llama
from .rope import read_rope

ARCHITECTURE = "DeepseekV2ForCausalLM"


def read_spec(config: HFConfig) -> ModelSpec:
    if config.flag("norm_topk_prob"):  # DeepSeek's own code and transformers disagree on it
        config.unsupported("norm_topk_prob in DeepSeek-V2")
    method = config.one_of("topk_method", "greedy", "group_limited_greedy")
    config.one_of("scoring_func", "softmax")
    routing = ExpertRouting(renormalize=False, scale=config.number("routed_scaling_factor", 1))
    if method != "greedy":
        routing = replace(
            routing, groups=config.count("n_group"), top_groups=config.count("topk_group")
        )
    return build(config, routing, dense=0, shared=2, interleaved=True)


def build(
    config: HFConfig, routing: ExpertRouting, *, dense: int, shared: int, interleaved: bool
) -> ModelSpec:
    """`dense` and `shared` are the defaults for first_k_dense_replace and n_shared_experts."""
    mlps = read_mlps(config, routing, dense=dense, shared=shared)
    return llama.build(config, _read_attention(config, interleaved), mlps)


def read_mlps(
    config: HFConfig, routing: ExpertRouting, *, dense: int, shared: int
) -> list[MLPSpec | MoESpec]:
    if config.count("moe_layer_freq", 1) != 1:
        config.unsupported("experts in only some of the later layers (moe_layer_freq)")
    moe = _read_moe(config, routing, config.count("n_shared_experts", shared, least=0))
    dense = config.count("first_k_dense_replace", dense, least=0)
    layers = range(config.count("num_hidden_layers"))
    return [llama.read_mlp(config) if index < dense else moe for index in layers]


def _read_attention(config: HFConfig, interleaved: bool) -> MLASpec:
    nope, rotary = config.count("qk_nope_head_dim", 128), config.count("qk_rope_head_dim", 64)
    q_rank = config.values.get("q_lora_rank", 1536)  # here a null means uncompressed queries
    return MLASpec(
        num_heads=config.count("num_attention_heads"),
        kv_lora_rank=config.count("kv_lora_rank", 512),
        q_lora_rank=None if q_rank is None else config.count("q_lora_rank", q_rank),
        nope_dim=nope,
        rotary_dim=rotary,
        v_head_dim=config.count("v_head_dim", 128),
        scale=(nope + rotary) ** -0.5 * read_rope(config, rotary, 1e4).mla_scale,
        interleaved=interleaved,
    )


def _read_moe(config: HFConfig, routing: ExpertRouting, num_shared: int) -> MoESpec:
    experts, top_k = config.count("n_routed_experts"), config.count("num_experts_per_tok")
    group_size, rest = divmod(experts, routing.groups)
    if rest or routing.top_groups > routing.groups or top_k > group_size * routing.top_groups:
        config.invalid("n_group must divide the experts, and topk_group leave enough of them")
    if routing.sigmoid and group_size < 2:
        config.invalid("n_group must leave at least two experts in a group")
    size = config.count("moe_intermediate_size")
    shared = MLPSpec(size * num_shared, "mlp.shared_experts") if num_shared else None
    return MoESpec(experts, top_k, size, routing, shared=shared)
