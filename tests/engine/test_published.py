"""Checkpoints with the published models' config values, tensor names, shapes and types all load.

Each has two or three layers, and a file with a header and a hole in place of its values.
"""

import json
import math
import re
from types import SimpleNamespace

import pytest
import torch

from warmturn.common.checkpoint import Checkpoint
from warmturn.common.settings import EngineSettings
from warmturn.engine.layers.decoder import Decoder
from warmturn.engine.layers.weights import Weights
from warmturn.engine.models.registry import read_spec
from warmturn.worker.startup import sizing

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def sizes(hidden, intermediate, heads, kv_heads, **others):
    named = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": 2}
    return named | {"num_attention_heads": heads, "num_key_value_heads": kv_heads} | others


def yarn(factor, trained, **others):
    return {"factor": factor, "original_max_position_embeddings": trained, **others}


def gemma_4(*shape, **others):
    full = {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"}
    text = sizes(*shape, head_dim=256, global_head_dim=512, final_logit_softcapping=30.0)
    text |= {"vocab_size": 262144, "max_position_embeddings": 131072, "model_type": "gemma4_text"}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    text["rope_parameters"] = {"full_attention": full, "sliding_attention": {"rope_theta": 1e4}}
    outer = {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"]}
    return outer | {"text_config": text | others}


QWEN_HYBRID = sizes(2048, 5120, 16, 2, head_dim=256, max_position_embeddings=262144)
QWEN_HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "mlp_only_layers": []}
QWEN_HYBRID |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
QWEN_HYBRID |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}

# A line is a name, a shape, and a type unless it is BF16. `L.` is either layer, `E` each expert,
# and `M.` stands for `model.language_model.layers.`.
PUBLISHED = {
    "Qwen3.5-35B-A3B": (
        {"model_type": "qwen3_5_moe", "architectures": ["Qwen3_5MoeForConditionalGeneration"]}
        | {
            "text_config": QWEN_HYBRID
            | {"model_type": "qwen3_5_moe_text", "vocab_size": 248320, "num_experts": 256}
            | {"num_experts_per_tok": 8, "attn_output_gate": True, "mtp_num_hidden_layers": 1}
            | {"layer_types": ["linear_attention", "full_attention"], "mamba_ssm_dtype": "float32"}
            | {
                "rope_parameters": {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
                | {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
            }
        },
        """{lm_head,model.language_model.embed_tokens}.weight 248320,2048
        model.language_model.norm.weight 2048
        M.{0,1}.{input,post_attention}_layernorm.weight 2048
        M.0.linear_attn.in_proj_qkv.weight 8192,2048
        M.0.linear_attn.in_proj_z.weight 4096,2048
        M.0.linear_attn.in_proj_{a,b}.weight 32,2048
        M.0.linear_attn.conv1d.weight 8192,1,4
        M.0.linear_attn.A_log 32 F32
        M.0.linear_attn.dt_bias 32
        M.0.linear_attn.norm.weight 128 F32
        M.{0.linear_attn.out,1.self_attn.o}_proj.weight 2048,4096
        M.1.self_attn.q_proj.weight 8192,2048
        M.1.self_attn.{k,v}_proj.weight 512,2048
        M.1.self_attn.{q,k}_norm.weight 256
        M.{0,1}.mlp.gate.weight 256,2048
        M.{0,1}.mlp.experts.gate_up_proj 256,1024,2048
        M.{0,1}.mlp.experts.down_proj 256,2048,512
        M.{0,1}.mlp.shared_expert.{gate,up}_proj.weight 512,2048
        M.{0,1}.mlp.shared_expert.down_proj.weight 2048,512
        M.{0,1}.mlp.shared_expert_gate.weight 1,2048
        model.visual.merger.norm.bias 1152
        mtp.fc.weight 2048,4096""",
    ),
    "Qwen3-Next-80B-A3B-FP8": (
        QWEN_HYBRID
        | {
            "model_type": "qwen3_next",
            "architectures": ["Qwen3NextForCausalLM"],
            "num_experts": 512,
        }
        | {"vocab_size": 151936, "full_attention_interval": 2, "partial_rotary_factor": 0.25}
        | {"rope_theta": 10000000, "rope_scaling": None, "quantization_config": FP8},
        """{lm_head,model.embed_tokens}.weight 151936,2048
        {model.norm,L.input_layernorm,L.post_attention_layernorm}.weight 2048
        model.layers.0.linear_attn.in_proj_qkvz.weight 12288,2048 F8_E4M3
        model.layers.0.linear_attn.in_proj_ba.weight 64,2048
        model.layers.0.linear_attn.conv1d.weight 8192,1,4
        model.layers.0.linear_attn.{A_log,dt_bias} 32
        model.layers.0.linear_attn.norm.weight 128
        model.layers.{0.linear_attn.out,1.self_attn.o}_proj.weight 2048,4096 F8_E4M3
        model.layers.1.self_attn.q_proj.weight 8192,2048 F8_E4M3
        model.layers.1.self_attn.{k,v}_proj.weight 512,2048 F8_E4M3
        model.layers.1.self_attn.{q,k}_norm.weight 256
        L.mlp.gate.weight 512,2048
        L.mlp.{experts.E,shared_expert}.{gate,up}_proj.weight 512,2048 F8_E4M3
        L.mlp.{experts.E,shared_expert}.down_proj.weight 2048,512 F8_E4M3
        L.mlp.shared_expert_gate.weight 1,2048
        mtp.fc.weight 2048,4096""",
    ),
    "granite-4.0-h-tiny": (
        sizes(1536, 512, 12, 4, vocab_size=100352, max_position_embeddings=131072)
        | {"model_type": "granitemoehybrid", "architectures": ["GraniteMoeHybridForCausalLM"]}
        | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
        | {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1}
        | {"num_local_experts": 64, "num_experts_per_tok": 6, "shared_intermediate_size": 1024}
        | {"tie_word_embeddings": True, "rope_scaling": None, "rope_theta": 10000},
        """model.embed_tokens.weight 100352,1536
        {model.norm,L.input_layernorm,L.post_attention_layernorm}.weight 1536
        model.layers.0.mamba.in_proj.weight 6448,1536
        model.layers.0.mamba.conv1d.weight 3328,1,4
        model.layers.0.mamba.conv1d.bias 3328
        model.layers.0.mamba.{A_log,D,dt_bias} 48
        model.layers.0.mamba.norm.weight 3072
        model.layers.0.mamba.out_proj.weight 1536,3072
        model.layers.1.self_attn.{q,o}_proj.weight 1536,1536
        model.layers.1.self_attn.{k,v}_proj.weight 512,1536
        L.block_sparse_moe.router.layer.weight 64,1536
        L.block_sparse_moe.input_linear.weight 64,1024,1536
        L.block_sparse_moe.output_linear.weight 64,1536,512
        L.shared_mlp.input_linear.weight 2048,1536
        L.shared_mlp.output_linear.weight 1536,1024""",
    ),
    "Nemotron-3-Nano-30B-A3B": (
        sizes(2688, 1856, 32, 2, head_dim=128, vocab_size=131072, max_position_embeddings=262144)
        | {"model_type": "nemotron_h", "architectures": ["NemotronHForCausalLM"], "n_groups": 8}
        | {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E", "mlp_hidden_act": "relu2"}
        | {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "conv_kernel": 4}
        | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
        | {"n_routed_experts": 128, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5}
        | {"partial_rotary_factor": 1.0, "rope_theta": 10000, "sliding_window": None},
        """{lm_head,backbone.embeddings}.weight 131072,2688
        backbone.{norm_f,layers.0.norm,layers.1.norm,layers.2.norm}.weight 2688
        backbone.layers.0.mixer.in_proj.weight 10304,2688
        backbone.layers.0.mixer.conv1d.weight 6144,1,4
        backbone.layers.0.mixer.conv1d.bias 6144
        backbone.layers.0.mixer.{A_log,D,dt_bias} 64
        backbone.layers.0.mixer.norm.weight 4096
        backbone.layers.{0.mixer.out,1.mixer.o}_proj.weight 2688,4096
        backbone.layers.1.mixer.q_proj.weight 4096,2688
        backbone.layers.1.mixer.{k,v}_proj.weight 256,2688
        backbone.layers.2.mixer.gate.weight 128,2688 F32
        backbone.layers.2.mixer.gate.e_score_correction_bias 128 F32
        backbone.layers.2.mixer.experts.E.up_proj.weight 1856,2688
        backbone.layers.2.mixer.experts.E.down_proj.weight 2688,1856
        backbone.layers.2.mixer.shared_experts.up_proj.weight 3712,2688
        backbone.layers.2.mixer.shared_experts.down_proj.weight 2688,3712""",
    ),
    "gemma-4-26B-A4B-it": (
        gemma_4(
            2816,
            2112,
            16,
            8,
            num_global_key_value_heads=2,
            attention_k_eq_v=True,
            hidden_size_per_layer_input=0,
            enable_moe_block=True,
            num_experts=128,
            top_k_experts=8,
            moe_intermediate_size=704,
            use_bidirectional_attention="vision",
        ),
        """model.language_model.embed_tokens.weight 262144,2816
        model.language_model.norm.weight 2816
        M.{0,1}.{input,post_attention,pre_feedforward,post_feedforward}_layernorm.weight 2816
        M.{0,1}.{pre_feedforward_layernorm_2.weight,router.scale} 2816
        M.{0,1}.post_feedforward_layernorm_{1,2}.weight 2816
        M.{0,1}.layer_scalar 1
        M.0.self_attn.q_proj.weight 4096,2816
        M.0.self_attn.{k,v}_proj.weight 2048,2816
        M.0.self_attn.o_proj.weight 2816,4096
        M.0.self_attn.{q,k}_norm.weight 256
        M.1.self_attn.q_proj.weight 8192,2816
        M.1.self_attn.k_proj.weight 1024,2816
        M.1.self_attn.o_proj.weight 2816,8192
        M.1.self_attn.{q,k}_norm.weight 512
        M.{0,1}.mlp.{gate,up}_proj.weight 2112,2816
        M.{0,1}.mlp.down_proj.weight 2816,2112
        M.{0,1}.router.proj.weight 128,2816
        M.{0,1}.router.per_expert_scale 128
        M.{0,1}.experts.gate_up_proj 128,1408,2816
        M.{0,1}.experts.down_proj 128,2816,704
        model.embed_vision.embedding_projection.weight 2816,1152
        model.vision_tower.std_bias 1152""",
    ),
    "gemma-4-E2B-it": (
        gemma_4(
            1536,
            6144,
            8,
            1,
            num_global_key_value_heads=None,
            num_kv_shared_layers=1,
            num_hidden_layers=3,
            layer_types=["sliding_attention", "full_attention", "full_attention"],
            use_double_wide_mlp=True,
            hidden_size_per_layer_input=256,
        ),
        """model.language_model.embed_tokens.weight 262144,1536
        model.language_model.embed_tokens_per_layer.weight 262144,768
        model.language_model.per_layer_model_projection.weight 768,1536
        model.language_model.per_layer_projection_norm.weight 256
        model.language_model.norm.weight 1536
        M.{0,1,2}.{input,post_attention,pre_feedforward,post_feedforward}_layernorm.weight 1536
        M.{0,1,2}.post_per_layer_input_norm.weight 1536
        M.{0,1,2}.per_layer_input_gate.weight 256,1536
        M.{0,1,2}.per_layer_projection.weight 1536,256
        M.{0,1,2}.layer_scalar 1
        M.0.self_attn.q_proj.weight 2048,1536
        M.0.self_attn.{k,v}_proj.weight 256,1536
        M.0.self_attn.o_proj.weight 1536,2048
        M.0.self_attn.{q,k}_norm.weight 256
        M.{1,2}.self_attn.q_proj.weight 4096,1536
        M.{1,2}.self_attn.{k,v}_proj.weight 512,1536
        M.{1,2}.self_attn.o_proj.weight 1536,4096
        M.{1,2}.self_attn.{q,k}_norm.weight 512
        M.{0,1}.mlp.{gate,up}_proj.weight 6144,1536
        M.{0,1}.mlp.down_proj.weight 1536,6144
        M.2.mlp.{gate,up}_proj.weight 12288,1536
        M.2.mlp.down_proj.weight 1536,12288
        model.audio_tower.output_proj.bias 1536
        model.embed_audio.embedding_projection.weight 1536,1536""",
    ),
    "gpt-oss-20b": (
        sizes(2880, 2880, 64, 8, head_dim=64, vocab_size=201088, max_position_embeddings=131072)
        | {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "hidden_act": "silu"}
        | {"num_local_experts": 32, "num_experts_per_tok": 4, "swiglu_limit": 7.0}
        | {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
        | {"rope_theta": 150000, "quantization_config": {"quant_method": "mxfp4"}}
        | {"rope_scaling": yarn(32.0, 4096, rope_type="yarn", truncate=False, beta_fast=32.0)},
        """{lm_head,model.embed_tokens}.weight 201088,2880
        {model.norm,L.input_layernorm,L.post_attention_layernorm}.weight 2880
        L.self_attn.q_proj.weight 4096,2880
        L.self_attn.q_proj.bias 4096
        L.self_attn.{k,v}_proj.weight 512,2880
        L.self_attn.{k,v}_proj.bias 512
        L.self_attn.o_proj.weight 2880,4096
        L.self_attn.o_proj.bias 2880
        L.self_attn.sinks 64
        L.mlp.router.weight 32,2880
        L.mlp.router.bias 32
        L.mlp.experts.gate_up_proj_blocks 32,5760,90,16 U8
        L.mlp.experts.gate_up_proj_scales 32,5760,90 U8
        L.mlp.experts.gate_up_proj_bias 32,5760
        L.mlp.experts.down_proj_blocks 32,2880,90,16 U8
        L.mlp.experts.down_proj_scales 32,2880,90 U8
        L.mlp.experts.down_proj_bias 32,2880""",
    ),
    "gemma-3-27b-it": (
        {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
        | {
            "text_config": sizes(5376, 21504, 32, 16, head_dim=128, model_type="gemma3_text")
            | {"query_pre_attn_scalar": 168, "sliding_window": 1024}
            | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
        },
        """language_model.model.embed_tokens.weight 262208,5376
        language_model.{model.norm,L.input_layernorm,L.post_attention_layernorm}.weight 5376
        language_model.L.{pre,post}_feedforward_layernorm.weight 5376
        language_model.L.self_attn.q_proj.weight 4096,5376
        language_model.L.self_attn.{k,v}_proj.weight 2048,5376
        language_model.L.self_attn.o_proj.weight 5376,4096
        language_model.L.self_attn.{q,k}_norm.weight 128
        language_model.L.mlp.{gate,up}_proj.weight 21504,5376
        language_model.L.mlp.down_proj.weight 5376,21504
        vision_tower.vision_model.post_layernorm.bias 1152
        multi_modal_projector.mm_soft_emb_norm.weight 1152""",
    ),
    "Mistral-Small-3": (
        {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"]}
        | {
            "text_config": sizes(5120, 32768, 32, 8, head_dim=128, model_type="mistral")
            | {"vocab_size": 131072, "max_position_embeddings": 131072}
            | {"rope_theta": 1e9, "sliding_window": None}
        },
        """language_model.{lm_head,model.embed_tokens}.weight 131072,5120
        language_model.{model.norm,L.input_layernorm,L.post_attention_layernorm}.weight 5120
        language_model.L.self_attn.q_proj.weight 4096,5120
        language_model.L.self_attn.{k,v}_proj.weight 1024,5120
        language_model.L.self_attn.o_proj.weight 5120,4096
        language_model.L.mlp.{gate,up}_proj.weight 32768,5120
        language_model.L.mlp.down_proj.weight 5120,32768
        vision_tower.ln_pre.weight 1024
        multi_modal_projector.norm.weight 1024""",
    ),
    "GLM-4.5-Air": (
        sizes(4096, 10944, 96, 8, head_dim=128, vocab_size=151552, max_position_embeddings=131072)
        | {"model_type": "glm4_moe", "architectures": ["Glm4MoeForCausalLM"], "n_group": 1}
        | {"first_k_dense_replace": 1, "moe_intermediate_size": 1408, "n_routed_experts": 128}
        | {"num_experts_per_tok": 8, "num_nextn_predict_layers": 1, "partial_rotary_factor": 0.5}
        | {"rope_scaling": None, "rope_theta": 1000000, "use_qk_norm": False},
        """{lm_head,model.embed_tokens}.weight 151552,4096
        {model.norm,L.input_layernorm,L.post_attention_layernorm}.weight 4096
        L.self_attn.q_proj.weight 12288,4096
        L.self_attn.q_proj.bias 12288
        L.self_attn.{k,v}_proj.weight 1024,4096
        L.self_attn.{k,v}_proj.bias 1024
        L.self_attn.o_proj.weight 4096,12288
        model.layers.0.mlp.{gate,up}_proj.weight 10944,4096
        model.layers.0.mlp.down_proj.weight 4096,10944
        model.layers.1.mlp.gate.weight 128,4096
        model.layers.1.mlp.gate.e_score_correction_bias 128 F32
        model.layers.1.mlp.{experts.E,shared_experts}.{gate,up}_proj.weight 1408,4096
        model.layers.1.mlp.{experts.E,shared_experts}.down_proj.weight 4096,1408
        model.layers.2.{enorm,hnorm,shared_head.norm}.weight 4096""",
    ),
    "MiniMax-M2": (
        sizes(3072, 1536, 48, 8, head_dim=128, vocab_size=200064, max_position_embeddings=196608)
        | {"model_type": "minimax_m2", "architectures": ["MiniMaxM2ForCausalLM"], "use_mtp": True}
        | {"attn_type_list": [1, 1], "num_local_experts": 256, "num_experts_per_tok": 8}
        | {"qk_norm_type": "per_layer", "rotary_dim": 64, "scoring_func": "sigmoid"}
        | {"shared_intermediate_size": 0, "sliding_window": None, "rope_theta": 5000000}
        | {"quantization_config": FP8 | {"fmt": "float8_e4m3fn"}},
        """{lm_head,model.embed_tokens}.weight 200064,3072
        {model.norm,L.input_layernorm,L.post_attention_layernorm}.weight 3072
        L.self_attn.q_proj.weight 6144,3072 F8_E4M3
        L.self_attn.{k,v}_proj.weight 1024,3072 F8_E4M3
        L.self_attn.o_proj.weight 3072,6144 F8_E4M3
        L.self_attn.q_norm.weight 6144
        L.self_attn.k_norm.weight 1024
        L.block_sparse_moe.gate.weight 256,3072 F32
        L.block_sparse_moe.e_score_correction_bias 256 F32
        L.block_sparse_moe.experts.E.{w1,w3}.weight 1536,3072 F8_E4M3
        L.block_sparse_moe.experts.E.w2.weight 3072,1536 F8_E4M3""",
    ),
    "Kimi-K2-Instruct": (
        sizes(7168, 18432, 64, 64, vocab_size=163840, max_position_embeddings=131072)
        | {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"], "n_group": 1}
        | {"first_k_dense_replace": 1, "moe_intermediate_size": 2048, "n_routed_experts": 384}
        | {"num_experts_per_tok": 8, "num_nextn_predict_layers": 0, "topk_group": 1}
        | {"routed_scaling_factor": 2.827, "topk_method": "noaux_tc", "rope_theta": 50000.0}
        | {"rope_scaling": yarn(32.0, 4096, type="yarn", beta_fast=1.0, mscale_all_dim=1.0)}
        | {"quantization_config": FP8 | {"fmt": "e4m3"}},
        """{lm_head,model.embed_tokens}.weight 163840,7168
        {model.norm,L.input_layernorm,L.post_attention_layernorm}.weight 7168
        L.self_attn.q_a_proj.weight 1536,7168 F8_E4M3
        L.self_attn.q_a_layernorm.weight 1536
        L.self_attn.q_b_proj.weight 12288,1536 F8_E4M3
        L.self_attn.kv_a_proj_with_mqa.weight 576,7168 F8_E4M3
        L.self_attn.kv_a_layernorm.weight 512
        L.self_attn.kv_b_proj.weight 16384,512 F8_E4M3
        L.self_attn.o_proj.weight 7168,8192 F8_E4M3
        L.self_attn.rotary_emb.inv_freq 56
        model.layers.0.mlp.{gate,up}_proj.weight 18432,7168 F8_E4M3
        model.layers.0.mlp.down_proj.weight 7168,18432 F8_E4M3
        model.layers.1.mlp.gate.weight 384,7168
        model.layers.1.mlp.gate.e_score_correction_bias 384 F32
        model.layers.1.mlp.{experts.E,shared_experts}.{gate,up}_proj.weight 2048,7168 F8_E4M3
        model.layers.1.mlp.{experts.E,shared_experts}.down_proj.weight 7168,2048 F8_E4M3""",
    ),
}

KIMI_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
KIMI_QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": KIMI_INT4}},
    "ignore": [
        "lm_head",
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
    ],
}
PUBLISHED["Kimi-K2.5"] = (
    {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"]}
    | {
        "text_config": PUBLISHED["Kimi-K2-Instruct"][0] | {"quantization_config": KIMI_QUANTIZATION}
    },
    re.sub(
        r"(?m)^ *",
        "language_model.",
        PUBLISHED["Kimi-K2-Instruct"][1]
        .replace(" F8_E4M3", "")
        .replace("{experts.E,shared_experts}", "shared_experts")
        + """
        model.layers.1.mlp.experts.E.{gate,up}_proj.weight_packed 2048,896 I32
        model.layers.1.mlp.experts.E.{gate,up}_proj.weight_scale 2048,224
        model.layers.1.mlp.experts.E.down_proj.weight_packed 7168,256 I32
        model.layers.1.mlp.experts.E.down_proj.weight_scale 7168,64
        model.layers.1.mlp.experts.E.{gate,up,down}_proj.weight_shape 2 I32""",
    ),
)


def expand(pattern):
    if not (found := re.search(r"\{(.*?)\}", pattern)):
        return (
            expand(pattern.replace("L.", "model.layers.{0,1}.")) if "L." in pattern else [pattern]
        )
    ways = (pattern[: found.start()] + way + pattern[found.end() :] for way in found[1].split(","))
    return [name for way in ways for name in expand(way)]


def write_hollow(folder, config, listing):
    (folder / "config.json").write_text(json.dumps(config))
    experts = config.get("text_config", config).get("n_routed_experts")
    experts = experts or config.get("num_local_experts")
    experts = experts or config.get("num_experts")
    tensors, header, end = {}, {}, 0
    for pattern, shape, *kind in map(str.split, listing.splitlines()):
        pattern = pattern.replace("M.", "model.language_model.layers.")
        shape, kind = [*map(int, shape.split(","))], kind[0] if kind else "BF16"
        for named in expand(pattern):
            for name in {named.replace(".E.", f".{e}.") for e in range(experts or 1)}:
                tensors[name] = kind, shape
                if kind == "F8_E4M3":
                    tensors[f"{name}_scale_inv"] = "F32", [-(-size // 128) for size in shape]
    for name, (kind, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * {"BF16": 2, "F32": 4, "I32": 4}.get(kind, 1)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return Checkpoint.find(str(folder))


class ShapesOnly(Weights):
    """It checks matrices, and reads none."""

    def matrix(self, name, shape, rows=slice(None), columns=slice(None), index=0):
        self.check(name, *shape)
        return torch.empty(shape[-2:], dtype=self.dtype, device="meta")[rows, columns]


KERNELS = SimpleNamespace(
    to_device=lambda tensor: tensor,
    layer_shape=tuple,
    pack=lambda weights, count, **options: SimpleNamespace(nbytes=sum(w.nbytes for w in weights)),
)


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_tensor_is_read_or_known_to_be_unused(tmp_path, caplog, name):
    checkpoint = write_hollow(tmp_path, *PUBLISHED[name])
    model = Decoder(read_spec(checkpoint), KERNELS, ShapesOnly(checkpoint, "auto"))
    assert model.weight_bytes == 2 * model.spec.dense_parameters
    assert caplog.text == ""


@pytest.mark.parametrize("name", ["gpt-oss-20b", "MiniMax-M2", "Kimi-K2-Instruct", "Kimi-K2.5"])
def test_a_quantized_checkpoints_memory_is_foretold_by_its_config(tmp_path, name):
    spec = read_spec(checkpoint := write_hollow(tmp_path, *PUBLISHED[name]))
    estimate = sizing.weight_bytes(checkpoint, spec, EngineSettings(), spec.num_experts)
    assert 0.999 < estimate / (tmp_path / "model.safetensors").stat().st_size < 1.04


def test_kimi_k25s_experts_stay_in_4_bits(tmp_path):
    checkpoint = write_hollow(tmp_path, *PUBLISHED["Kimi-K2.5"])
    name = "model.layers.1.mlp.experts.383.down_proj.weight"
    weight = Weights(checkpoint, "auto").matrix(name, (7168, 2048), slice(64))
    assert (weight.format, weight.zeros) == (("int4", 32, 2048), None)
