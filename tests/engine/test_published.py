"""Checkpoints with the published models' config values, tensor names, shapes and types all load.

Each has two layers, and a file with a header and a hole in place of its values.
"""

import json
import math
import re
from types import SimpleNamespace

import pytest
import torch

from warmturn.common.checkpoint import Checkpoint
from warmturn.common.errors import StartupError
from warmturn.engine.layers.decoder import Decoder
from warmturn.engine.layers.weights import Weights
from warmturn.engine.models.registry import read_spec

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def sizes(hidden, intermediate, heads, kv_heads, **others):
    named = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": 2}
    return named | {"num_attention_heads": heads, "num_key_value_heads": kv_heads} | others


def yarn(factor, trained, **others):
    return {"factor": factor, "original_max_position_embeddings": trained, **others}


# A line is a name, a shape, and a type unless it is BF16. `L.` is either layer, `E` each expert.
PUBLISHED = {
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


def expand(pattern):
    if not (found := re.search(r"\{(.*?)\}", pattern)):
        return (
            expand(pattern.replace("L.", "model.layers.{0,1}.")) if "L." in pattern else [pattern]
        )
    ways = (pattern[: found.start()] + way + pattern[found.end() :] for way in found[1].split(","))
    return [name for way in ways for name in expand(way)]


def write_hollow(folder, config, listing):
    (folder / "config.json").write_text(json.dumps(config))
    experts = config.get("n_routed_experts") or config.get("num_local_experts", 0)
    tensors, header, end = {}, {}, 0
    for pattern, shape, *kind in map(str.split, listing.splitlines()):
        shape, kind = [*map(int, shape.split(","))], kind[0] if kind else "BF16"
        for named in expand(pattern):
            for name in {named.replace(".E.", f".{e}.") for e in range(experts or 1)}:
                tensors[name] = kind, shape
                if kind == "F8_E4M3":
                    tensors[f"{name}_scale_inv"] = "F32", [-(-size // 128) for size in shape]
    for name, (kind, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * {"BF16": 2, "F32": 4}.get(kind, 1)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return Checkpoint.find(str(folder))


class ShapesOnly(Weights):
    def _read(self, name, start, *shape):
        return torch.empty(shape)


KERNELS = SimpleNamespace(
    to_device=lambda tensor: tensor,
    pack=lambda weights, count, **options: SimpleNamespace(data=torch.stack(list(weights))),
)


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_tensor_is_read_or_known_to_be_unused(tmp_path, caplog, name):
    checkpoint = write_hollow(tmp_path, *PUBLISHED[name])
    with torch.device("meta"):
        model = Decoder(read_spec(checkpoint), KERNELS, ShapesOnly(checkpoint, "auto"))
    assert model.weight_bytes == 2 * model.spec.dense_parameters
    assert caplog.text == ""


def test_kimi_k25s_4_bit_experts_are_refused_from_its_config_alone(tmp_path):
    config = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"]}
    packed = {"quantization_config": {"quant_method": "compressed-tensors"}}
    config["text_config"] = PUBLISHED["Kimi-K2-Instruct"][0] | packed
    with pytest.raises(StartupError, match="compressed-tensors"):
        read_spec(Checkpoint("Kimi-K2.5", tmp_path, True, config))
