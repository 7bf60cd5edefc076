"""Detokenizing, stop strings and templates."""

import json

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers

from tests.support.checkpoints import GRANITE, SMOL, tiny_tokenizer
from warmturn.common.checkpoint import Checkpoint
from warmturn.common.errors import RequestError, StartupError
from warmturn.router.text.chat_template import ChatTemplate
from warmturn.router.text.detokenizer import Detokenizer
from warmturn.router.text.stop_strings import StopStrings
from warmturn.router.text.tokenizer import Tokenizer

seeded = settings(derandomize=True, deadline=None, max_examples=400, database=None)


def sentencepiece_style():
    """As Llama 2 and Mistral have: a marker for spaces, and byte tokens for all else."""
    pieces = ["<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    inner.decoder = decoders.Sequence(steps)
    inner.add_special_tokens(["<s>"])
    return inner


BYTE_LEVEL, PIECES = tiny_tokenizer(), sentencepiece_style()
texts = st.lists(st.sampled_from(["a", "b", " ", "é", "猫", "🙂", "\n", "\ufffd", "<s>"])).map(
    "".join
)


def stream(inner, tokens, skip=True, after=()):
    detokenizer = Detokenizer(Tokenizer(inner), skip, after)
    return [detokenizer.add(token) for token in tokens] + [detokenizer.flush()]


@seeded
@given(st.lists(st.integers(0, 274), max_size=30), st.booleans())
def test_any_byte_level_tokens_stream_as_they_decode(tokens, skip):
    assert "".join(stream(BYTE_LEVEL, tokens, skip)) == BYTE_LEVEL.decode(tokens, skip)


@seeded
@given(st.sampled_from([BYTE_LEVEL, PIECES]), texts, st.booleans())
def test_any_text_streams_as_it_decodes(inner, text, skip):
    tokens = inner.encode(text).ids
    assert "".join(stream(inner, tokens, skip)) == inner.decode(tokens, skip)


@seeded
@given(texts)
def test_token_bytes_spell_the_text(text):
    tokens = BYTE_LEVEL.encode(text).ids
    assert b"".join(map(Tokenizer(BYTE_LEVEL).bytes_of, tokens)) == text.encode()


def test_piece_bytes():
    tokens = PIECES.encode("a b猫").ids
    assert b"".join(map(Tokenizer(PIECES).bytes_of, tokens)) == " a b猫".encode()


@pytest.mark.parametrize("prompt", ["b", "猫猫猫"])
@pytest.mark.parametrize("continuation", [" a", "猫 a"])
def test_a_continuation_keeps_its_spaces_and_characters(prompt, continuation):
    before, whole = PIECES.encode(prompt).ids, PIECES.encode(prompt + continuation).ids
    assert "".join(stream(PIECES, whole[len(before) :], after=before)) == continuation


@seeded
@given(
    st.lists(st.text("ab ", max_size=4), max_size=8),
    st.lists(st.text("ab ", min_size=1, max_size=4), max_size=3),
    st.booleans(),
)
def test_stop_strings_do_not_depend_on_how_text_is_split(pieces, stops, keep):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if keep else end - max(lengths)]
            break
    matcher, sent = StopStrings(stops, keep), ""
    for piece in pieces:
        sent += "" if matcher.found else matcher.add(piece)
    assert sent + matcher.flush() == expected
    assert bool(matcher.found) == any(stop in text for stop in stops)


def test_only_what_could_become_a_stop_string_is_held():
    assert StopStrings(["END"]).add("The EEN") == "The E"


@pytest.mark.parametrize("model", [SMOL, GRANITE])
def test_real_templates_render_as_in_transformers(model):
    checkpoint = Checkpoint.find(model)
    messages = [
        {"role": "system", "content": "Be <brief> & kind."},
        {"role": "user", "content": "Grüße 猫"},
        {"role": "assistant", "content": ""},
        {"role": "user", "content": "More"},
    ]
    oracle = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    expected = oracle.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    text = ChatTemplate.load(checkpoint, None)["default"].render(messages, True, {})
    assert text == expected
    assert Tokenizer.load(checkpoint).encode(text) == oracle.encode(text)


def folder_with(tmp_path, **tokenizer_config):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return Checkpoint.find(str(tmp_path))


def test_template_sources_in_order_of_precedence(tmp_path):
    named = [
        {"name": "tool_use", "template": "no"},
        {"name": "default", "template": "{{ bos_token }}"},
    ]
    checkpoint = folder_with(tmp_path, chat_template=named, bos_token={"content": "<s>"})
    assert ChatTemplate.load(checkpoint, None)["default"].render([], True, {}) == "<s>"
    source = "{% generation %}{{ {'b': '<é>', 'a': 1} | tojson }}{% endgeneration %}"
    (tmp_path / "chat_template.jinja").write_text(source)
    assert (
        ChatTemplate.load(checkpoint, None)["default"].render([], True, {})
        == '{"b": "<é>", "a": 1}'
    )
    (tmp_path / "own.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert (
        ChatTemplate.load(checkpoint, str(tmp_path / "own.jinja"))["default"].render([], True, {})
        == "a\nb"
    )


def test_template_problems_are_named(tmp_path):
    assert ChatTemplate.load(folder_with(tmp_path), None) == {}
    with pytest.raises(StartupError, match="line 2"):
        ChatTemplate.load(folder_with(tmp_path, chat_template="\n{% if %}"), None)
    with pytest.raises(RequestError, match="unsafe"):
        ChatTemplate("{{ messages.append(1) }}", {}).render([], True, {})
