"""Tiny checkpoints, written by transformers."""

import json
from functools import cache
from itertools import pairwise
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

EOS = 0
WORDS = ["END", " OF", " LIST", " apples", " pears", " figs", " plums"]
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.content == 'boom' %}{{ raise_exception('no booms') }}{% endif %}"
    "<|{{ message.role }}|>{{ message.content + eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ opening }}{% endif %}"
)
# No size is a whole number of vectors or panels.
SHAPE = {
    "vocab_size": 275,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
DEEPSEEK = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 6,
    "kv_lora_rank": 22,
    "q_lora_rank": 26,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 10,
    "v_head_dim": 18,
    "moe_intermediate_size": 20,
    "n_routed_experts": 15,
    "num_experts_per_tok": 4,
    "n_group": 5,
    "topk_group": 2,
}


@cache
def tiny_tokenizer():
    """One token for each byte, the role markers, and WORDS."""
    specials = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
    pieces = specials + sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [word.replace(" ", "Ġ") for word in WORDS]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    return tokenizer


def encode(text):
    return tiny_tokenizer().encode(text).ids


def write_random(folder, family="llama", *, seed=0, dtype=torch.bfloat16, shard="1GB", **settings):
    model = _new_model(family, settings)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        # Large enough for attention to be sharp, and for every norm and bias to matter.
        weight.data = 1 + 0.3 * noise if "norm" in name or name.endswith("scale") else 0.15 * noise
        if name.endswith(("sinks", "gate_up_proj_bias")):  # so that gpt-oss's clamps are reached
            weight.data = 4 * noise
        if name.endswith("A_log"):  # so that some heads forget within a page, and some hardly ever
            weight.data = torch.linspace(-7, 1, len(weight))
        if name.endswith(("conv1d.weight", "dt_bias", ".D")):
            weight.data = 0.6 * noise
        if (
            "norm" in name
            and "linear_attn" not in name
            and family.startswith(("qwen3_5", "qwen3_n"))
        ):
            weight.data -= 1  # they are stored as offsets from one
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias.copy_(0.2 * torch.randn(bias.shape, generator=generator))
        if name.endswith("layer_scalar"):
            bias.copy_(0.5 + torch.rand(1, generator=generator))
    return _save(model.to(dtype), folder, shard)


def write_scripted(folder, scripts, **settings):
    """A real Llama that follows each token of a script with the next, and any other with EOS."""
    vocabulary = settings.get("vocab_size", SHAPE["vocab_size"])
    size = -(-vocabulary // 96) * 96
    model = _new_model("llama", {"hidden_size": size, "num_hidden_layers": 1} | settings)
    for name, weight in model.named_parameters():
        weight.data.fill_(1 if "norm" in name else 0)
    model.model.embed_tokens.weight.data = torch.eye(vocabulary, size)
    follows = [pair for script in scripts for pair in pairwise(script)]
    assert len(dict(follows)) == len(set(follows)), "a token can have only one successor"
    model.lm_head.weight.data[EOS] = 2
    for token, successor in follows:
        model.lm_head.weight.data[successor, token] = 4
    return _save(model, folder, "1GB")


def edit_json(path, **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(values | changes))


def oracle(model):
    """The model in transformers, in fp32."""
    is_multimodal = hasattr(transformers.AutoConfig.from_pretrained(model), "vision_config")
    auto = (
        transformers.AutoModelForImageTextToText
        if is_multimodal
        else transformers.AutoModelForCausalLM
    )
    return auto.from_pretrained(model, dtype=torch.float32).eval()


@torch.no_grad()
def oracle_logprobs(model, tokens):
    """[position, token]: the logprob of `token` coming after tokens[: position + 1]."""
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def _new_model(family, settings):
    if "text_config" in settings:
        text = {"text_config": SHAPE | settings["text_config"]}
        config = transformers.AutoConfig.for_model(family, **(settings | text))
        return transformers.AutoModelForImageTextToText.from_config(config)
    config = transformers.AutoConfig.for_model(family, **(SHAPE | settings))
    return transformers.AutoModelForCausalLM.from_config(config)


def _save(model, folder, shard):
    folder = Path(folder)
    model.save_pretrained(folder, max_shard_size=shard)
    tiny_tokenizer().save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE, eos_token="<|end|>")
    return folder
