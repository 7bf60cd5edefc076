"""Every family against transformers, and the checkpoints that must be refused."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.checkpoints import (
    DEEPSEEK,
    SHAPE,
    edit_json,
    oracle,
    oracle_logprobs,
    write_random,
)
from tests.support.engines import LocalEngine, random_tokens
from warmturn.common.checkpoint import Checkpoint
from warmturn.common.errors import StartupError
from warmturn.engine.models.registry import read_spec
from warmturn.engine.scheduler.request import Failed
from warmturn.router.text.tokenizer import Tokenizer


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


STRETCH = {"factor": 8.0, "original_max_position_embeddings": 256}
LLAMA3 = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCH)
QWEN_MOE = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
MULTIPLIERS = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
WINDOWED = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 10, "sliding_window": 24}
GEMMA |= {"num_hidden_layers": 3, "sliding_window_pattern": 3, "rope_local_base_freq": 300.0}
GEMMA |= {"rope_theta": 5000.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
GPT_OSS = {"head_dim": 16, "sliding_window": 24, "num_local_experts": 5, "num_experts_per_tok": 3}
GLM = {"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "head_dim": 16}
MINISTRAL = {"head_dim": 16} | rope(
    "yarn", factor=64.0, original_max_position_embeddings=32, llama_4_scaling_beta=0.3
)
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TOWER |= {"image_size": 28, "patch_size": 14}
DELTA = {"num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 16}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA |= {"linear_key_head_dim": 10, "linear_value_head_dim": 18}
DELTA_MOE = DELTA | QWEN_MOE | {"shared_expert_intermediate_size": 26}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
MROPE = rope("default", mrope_section=[1, 1, 0], mrope_interleaved=True, partial_rotary_factor=0.25)
GRANITE_4 = MULTIPLIERS | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
GRANITE_4 |= {"mamba_n_heads": 8, "mamba_d_state": 10, "shared_intermediate_size": 26}
NEMOTRON = {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 6, "ssm_state_size": 20}
NEMOTRON |= {"n_groups": 4, "hybrid_override_pattern": "M-M*EM", "num_hidden_layers": 6}
NEMOTRON |= {"moe_intermediate_size": 20, "moe_shared_expert_intermediate_size": 26}
NEMOTRON |= {"n_routed_experts": 5, "routed_scaling_factor": 2.5, "layer_norm_epsilon": 0.01}
GEMMA_4 = {"head_dim": 12, "global_head_dim": 16, "sliding_window": 24, "num_hidden_layers": 5}
GEMMA_4["layer_types"] = [
    f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")
]
GEMMA_4["pad_token_id"] = 1
GEMMA_4_SMALL = GEMMA_4 | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 275}
GEMMA_4_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA_4_LARGE = GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_4_LARGE |= {"final_logit_softcapping": 3.0, "use_bidirectional_attention": "vision"}
GEMMA_4_MOE = GEMMA_4_LARGE | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
GEMMA_4_MOE |= {"num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 20}
CASES = {
    "gemma4": ("gemma4", {"text_config": GEMMA_4_SMALL}),
    "gemma4_text, experts": ("gemma4_text", GEMMA_4_MOE),
    "gemma4_text, one size of head": ("gemma4_text", GEMMA_4_SMALL | {"global_head_dim": 12}),
    "gemma4_unified": ("gemma4_unified", {"text_config": GEMMA_4_LARGE}),
    "qwen3_5": ("qwen3_5", {"text_config": DELTA | MROPE, "vision_config": QWEN_TOWER}),
    "qwen3_5_moe": ("qwen3_5_moe", {"text_config": DELTA_MOE, "vision_config": QWEN_TOWER}),
    "qwen3_5_text": (
        "qwen3_5_text",
        DELTA | {"attention_bias": True, "linear_conv_kernel_dim": 3, "tie_word_embeddings": True},
    ),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", DELTA_MOE),
    "qwen3_next": ("qwen3_next", DELTA_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "granitemoehybrid": ("granitemoehybrid", GRANITE_4 | {"num_local_experts": 3}),
    "granitemoehybrid, dense, groups, biases": (
        "granitemoehybrid",
        GRANITE_4
        | {"num_local_experts": 0, "mamba_n_groups": 2, "mamba_proj_bias": True}
        | {"mamba_conv_bias": False, "mamba_d_conv": 2, "mamba_expand": 1},
    ),
    "granitemoehybrid, only attention": (
        "granitemoehybrid",
        GRANITE_4 | {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"},
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON),
    "llama": ("llama", {}),
    "llama, tied, fp32": ("llama", {"tie_word_embeddings": True, "dtype": torch.float32}),
    "llama, biases, fp16": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "dtype": torch.half},
    ),
    "llama3 rope": ("llama", LLAMA3),
    "linear rope": ("llama", rope("linear", factor=4.0)),
    "yarn": ("llama", rope("yarn", **STRETCH)),
    "yarn, tuned": (
        "llama",
        rope(
            "yarn",
            beta_fast=8,
            beta_slow=2,
            mscale=2.0,
            mscale_all_dim=0.5,
            truncate=False,
            **STRETCH,
        ),
    ),
    "yarn, attention factor": ("qwen2", rope("yarn", attention_factor=0.8, **STRETCH)),
    "mistral, sharded": ("mistral", {"sliding_window": None, "head_dim": 32, "shard": "60KB"}),
    "mistral, windowed": ("mistral", {"sliding_window": 24}),
    "qwen2": ("qwen2", {}),
    "qwen2, windowed": ("qwen2", WINDOWED),
    "qwen3, windowed": ("qwen3", WINDOWED | {"head_dim": 16, "max_window_layers": 0}),
    "mixtral, windowed": ("mixtral", {"num_local_experts": 3, "sliding_window": 24}),
    "qwen3_moe, windowed": ("qwen3_moe", QWEN_MOE | WINDOWED),
    "gemma3_text": ("gemma3_text", GEMMA),
    "gemma3": ("gemma3", {"text_config": GEMMA, "vision_config": TOWER, "mm_tokens_per_image": 4}),
    "gpt_oss": ("gpt_oss", GPT_OSS),
    "glm4_moe": ("glm4_moe", GLM | {"attention_bias": True, "routed_scaling_factor": 2.5}),
    "glm4_moe, qk norm": ("glm4_moe", GLM | {"use_qk_norm": True, "partial_rotary_factor": 0.25}),
    "minimax_m2": ("minimax_m2", GPT_OSS | {"rotary_dim": 8, "sliding_window": None}),
    "ministral3": ("ministral3", MINISTRAL),
    "mistral3": (
        "mistral3",
        {"text_config": {"model_type": "mistral", "sliding_window": None}, "vision_config": TOWER}
        | {"tie_word_embeddings": False},
    ),
    "mistral3, with ministral3": (
        "mistral3",
        {"text_config": MINISTRAL | {"model_type": "ministral3"}, "vision_config": TOWER},
    ),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "granite": ("granite", MULTIPLIERS | {"tie_word_embeddings": True}),
    "granite, biases, untied": (
        "granite",
        MULTIPLIERS
        | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01, "head_dim": 16}
        | rope("default"),
    ),
    "granitemoe": ("granitemoe", MULTIPLIERS | {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", {"num_local_experts": 5}),
    "qwen3_moe": ("qwen3_moe", QWEN_MOE | {"norm_topk_prob": True}),
    "qwen3_moe, some dense layers": (
        "qwen3_moe",
        QWEN_MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "deepseek_v2, as V2-Lite": (
        "deepseek_v2",
        DEEPSEEK | {"q_lora_rank": None} | rope("yarn", mscale=0.7, mscale_all_dim=0.7, **STRETCH),
    ),
    "deepseek_v2, groups, biases": (
        "deepseek_v2",
        DEEPSEEK
        | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 4.0}
        | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01},
    ),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK | rope("yarn", mscale_all_dim=1.0, **STRETCH)),
    "deepseek_v3, plain": (
        "deepseek_v3",
        DEEPSEEK | {"rope_interleave": False, "norm_topk_prob": False, "first_k_dense_replace": 0},
    ),
}


def all_logprobs(engine, max_tokens=8):
    """The tokens, and the whole distribution after each."""
    everything = {"logprobs": SHAPE["vocab_size"], "prompt_logprobs": True}
    (request,) = engine.run([random_tokens(150, seed=1)], max_tokens=max_tokens, **everything)
    scores = request.prompt_logprobs + [
        score for event in engine.events for score in event.logprobs
    ]
    logprobs = torch.empty(len(request.tokens) - 1, SHAPE["vocab_size"])
    for row, score in zip(logprobs, scores, strict=True):
        row[list(score.top_ids)] = torch.tensor(score.top_values)
    return request.tokens[:-1], logprobs


def assert_matches_transformers(folder, backend, as_in=None):
    """Compares the whole distribution at every position, through chunked prefill and decode."""
    engine = LocalEngine(
        folder, backend=backend, kv_cache_dtype="float32", max_num_batched_tokens=64
    )
    assert engine.engine.kernels.name == backend
    tokens, actual = all_logprobs(engine)
    expected = oracle_logprobs(oracle(as_in or folder), tokens)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(tmp_path, case, backend):
    family, settings = CASES[case]
    assert_matches_transformers(write_random(tmp_path, family, **settings), backend)


def test_rope_settings_as_transformers_4_wrote_them(tmp_path):
    folder = write_random(tmp_path, **LLAMA3)
    config = json.loads((folder / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (folder / "config.json").write_text(json.dumps(config))
    assert_matches_transformers(folder, "cpu")


def test_gemmas_ropes_as_transformers_4_wrote_them(tmp_path):
    folder = write_random(tmp_path, "gemma3_text", **GEMMA)
    edit_json(folder / "config.json", rope_parameters=None, layer_types=None, **GEMMA)
    assert_matches_transformers(folder, "cpu")


@pytest.mark.parametrize("nested", [False, True])
def test_kimi_is_deepseek_under_its_own_names(tmp_path, nested):
    plain = write_random(tmp_path / "plain", "deepseek_v3", **DEEPSEEK)
    edit_json(
        (kimi := shutil.copytree(plain, tmp_path / "kimi")) / "config.json", model_type="kimi_k2"
    )
    if nested:
        text = json.loads((kimi / "config.json").read_text())
        outer = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"]}
        (kimi / "config.json").write_text(json.dumps(outer | {"text_config": text}))
        tensors = {
            f"language_model.{k}": v for k, v in load_file(kimi / "model.safetensors").items()
        }
        save_file(
            tensors | {"mm_projector.pre_norm.bias": torch.zeros(2)}, kimi / "model.safetensors"
        )
    assert_matches_transformers(kimi, "cpu", as_in=plain)


def test_gpt_oss_in_mxfp4_equals_its_values_as_transformers_unpacks_them(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 64}
    plain = write_random(tmp_path / "plain", "gpt_oss", **GPT_OSS, **sizes)
    packed, tensors = (
        shutil.copytree(plain, tmp_path / "packed"),
        load_file(plain / "model.safetensors"),
    )
    stored, generator = dict(tensors), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        count, inputs, outputs = stored.pop(name).shape
        shape = count, outputs, inputs // 32
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        tensors[name] = convert_moe_packed_tensors(blocks, scales)
    save_file(tensors, plain / "model.safetensors")
    save_file(stored, packed / "model.safetensors")
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_matches_transformers(packed, "cpu", as_in=plain)


def test_yarns_attn_factor_is_applied_as_vllm_does(tmp_path):
    product = 0.8782 * (1 + 0.1 * math.log(STRETCH["factor"]))
    plain = write_random(tmp_path / "plain", **rope("yarn", attention_factor=product, **STRETCH))
    folder = shutil.copytree(plain, tmp_path / "other")
    edit_json(folder / "config.json", **rope("yarn", attn_factor=0.8782, **STRETCH))
    assert_matches_transformers(folder, "cpu", as_in=plain)


def test_a_rope_key_that_is_not_used_gets_a_warning(tmp_path, caplog):
    config = SHAPE | {"model_type": "llama"}
    read_spec(Checkpoint("model", tmp_path, False, config | LLAMA3))
    assert caplog.text == ""
    read_spec(Checkpoint("model", tmp_path, False, config | rope("linear", factor=2.0, alpha=3)))
    assert "a linear rope's 'alpha' is ignored" in caplog.text


def test_a_checkpoint_with_only_tekken_json_is_told_what_to_fetch(tmp_path):
    (tmp_path / "tekken.json").write_text("{}")
    with pytest.raises(StartupError, match=r"tekken\.json is not read.*tokenizer\.json"):
        Tokenizer.load(Checkpoint("model", tmp_path, False, {"model_type": "mistral"}))


def test_a_stored_head_wins_over_a_claim_of_tied_embeddings(tmp_path):
    edit_json(write_random(tmp_path) / "config.json", tie_word_embeddings=True)
    assert_matches_transformers(tmp_path, "cpu")


@pytest.fixture
def folder(tmp_path, tiny_model):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize("case", ["mixtral", "deepseek_v2, as V2-Lite", "deepseek_v3"])
def test_the_memory_estimate_counts_every_matrix(tmp_path, case):
    folder = write_random(tmp_path, CASES[case][0], **CASES[case][1])
    tensors = load_file(folder / "model.safetensors").values()
    spec = read_spec(Checkpoint.find(str(folder)))
    parameters = spec.dense_parameters + spec.num_experts * spec.expert_parameters
    assert parameters == sum(tensor.numel() for tensor in tensors if tensor.dim() > 1)


def test_deepseek_caches_only_latents_and_leaves_its_draft_layer_out(tmp_path):
    folder = write_random(tmp_path, "deepseek_v3", **DEEPSEEK)
    tensors = load_file(folder / "model.safetensors")
    draft = {"model.layers.3.eh_proj.weight": torch.zeros(2, 2)}
    save_file(tensors | draft, folder / "model.safetensors")
    assert LocalEngine(folder).engine.format.page_bytes == 16 * 3 * (22 + 10) * 2


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v2", {"scoring_func": "sigmoid"}, "scoring_func 'sigmoid'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method 'greedy'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"n_group": 4}, "n_group must divide"),
        ("deepseek_v3", {"topk_group": 1}, "leave enough"),
        ("deepseek_v3", {"n_group": 15, "topk_group": 8}, "at least two"),
    ],
)
def test_deepseek_variants_that_are_not_implemented_are_refused(tmp_path, family, changes, named):
    config = SHAPE | DEEPSEEK | {"model_type": family} | changes
    with pytest.raises(StartupError, match=named):
        read_spec(Checkpoint("model", tmp_path, False, config))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["MixtralForTokenClassification"]}, "MixtralForTokenClassification"),
        ({"sliding_window": "wide"}, "sliding_window must be"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding window"),
        (
            {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 9},
            "only some",
        ),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "quantized.*mxfp4"),
        (rope("default", llama_4_scaling_beta=0.1), "llama_4_scaling_beta"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized.*hqq"),
        ({"hidden_act": "gelu"}, "gelu"),
        (rope("dynamic", factor=2.0), "dynamic"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        (rope("default", partial_rotary_factor=0.5), "partial_rotary_factor"),
        (rope("yarn", factor="big"), "factor must be"),
        ({"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ({"layer_types": 5}, "layer_types must be a list"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"rms_norm_eps": float("inf")}, "rms_norm_eps must be a positive number"),
        ({"hidden_size": None}, "hidden_size must be"),
        ({"intermediate_size": 64}, r"w1.weight has the shape \[100, 72\]"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "does not use, such as model.layers.1"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartupError, match=named):
        LocalEngine(folder)


def change_tensor(folder, name, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {name: change(tensors[name].clone())}, folder / "model.safetensors")


def test_quantized_tensors_are_refused_even_if_undeclared(folder):
    change_tensor(folder, "lm_head.weight", lambda tensor: tensor.to(torch.float8_e4m3fn))
    with pytest.raises(StartupError, match=r"quantized.*lm_head\.weight is F8_E4M3"):
        LocalEngine(folder)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "cut short"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: path.unlink(), "has no model.safetensors"),
    ],
)
def test_damaged_weights_are_explained(folder, damage, named):
    damage(folder / "model.safetensors")
    with pytest.raises(StartupError, match=named):
        LocalEngine(folder)


@pytest.mark.parametrize("kv", ["auto", "fp8"])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_weights_that_are_not_numbers_fail_the_request(folder, backend, kv):
    name = "model.layers.0.self_attn.k_proj.weight"
    change_tensor(folder, name, lambda tensor: tensor.fill_(torch.nan))
    engine = LocalEngine(folder, backend=backend, kv_cache_dtype=kv)
    engine.run([[5, 6, 7]])
    assert [type(event) for event in engine.events] == [Failed]


def test_identity_follows_the_weights_not_the_files(tmp_path):
    def identity(name, **settings):
        return LocalEngine(write_random(tmp_path / name, **settings)).engine.format.weights

    assert identity("one") == identity("sharded", shard="60KB") != identity("other", seed=1)
