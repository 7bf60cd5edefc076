"""A later turn tokenizes and hashes only what is new, and gets what it would from scratch."""

import random

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

from tests.support.chat_models import user
from tests.support.checkpoints import GRANITE, SMOL
from tests.support.turns import LocalChat
from warmturn.router.chat.rendering import TemplateText, encode_segments
from warmturn.router.routing import turns
from warmturn.router.text.tokenizer import Piece, PieceCache, Tokenizer
from warmturn.wire.pages import extend_page_hashes

WORDS = ["the", "river", " 12", "Grüße", "猫", "\n\n", "    ", "x=f(y);", "it's"]


@pytest.fixture
def tokenized(monkeypatch):
    """The lengths of the texts that reach the library, by either of the two ways there."""
    lengths, encode, template = [], Tokenizer.encode, Tokenizer.encode_template
    monkeypatch.setattr(Tokenizer, "encode", lambda *a: lengths.append(len(a[1])) or encode(*a))
    monkeypatch.setattr(
        Tokenizer, "encode_template", lambda *a: lengths.append(len(a[1])) or template(*a)
    )
    return lengths


@pytest.mark.parametrize("model", [SMOL, GRANITE])
def test_a_later_turn_of_100_000_tokens_tokenizes_only_what_is_new(model, tokenized):
    chat, draw = LocalChat(model), random.Random(0)
    messages = [{"role": "system", "content": "Be brief."}] + [
        {"role": role, "content": " ".join(draw.choices(WORDS, k=2000))}
        for role in ["user", "assistant"] * 10 + ["user"]
    ]
    sampled = [*chat.encode("It is long."), min(chat.model.end_tokens)]
    first, reply = chat.reply(messages, sampled)
    assert len(first) > 100_000
    # With the reply's ids restored, and with a reply that this server never gave.
    for answer in (reply, {"role": "assistant", "content": "It is short."}):
        tokenized.clear()
        later = [*messages, answer, user(f"Why is it {answer['content']}")]
        tokens = chat.prompt(later)
        assert 0 < sum(tokenized) < 300
    assert tokens == chat.encode(chat.format.template.render(later, True, {}))

    tokenized.clear()
    chat.prompt([messages[0], messages[1]], cache_salt="another")
    assert sum(tokenized) > len(messages[1]["content"])


FLAGS = st.fixed_dictionaries(
    dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word"], st.sampled_from([0, 0, 0, 1]))
)
ADDED = ["<s>", "<e>", "a<", "<s><e>", "  "]


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.dictionaries(st.sampled_from(ADDED), FLAGS, min_size=1, max_size=3),
    st.sampled_from(["first", "always", "normalizer"]),
    st.lists(st.sampled_from([*ADDED, "a", " ", " a"]), max_size=8).map("".join),
)
def test_cutting_changes_no_id_whatever_the_tokenizers_habits(added, space, text):
    vocabulary = {piece: index for index, piece in enumerate(["▁", "▁a", "a", *"<se> "])}
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a")]))
    if space == "normalizer":
        inner.normalizer = normalizers.Prepend("▁")
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=space)
    inner.add_tokens(
        [
            AddedToken(name, **{k: bool(v) for k, v in flags.items()})
            for name, flags in added.items()
        ]
    )
    tokenizer = Tokenizer(inner)
    whole = tokenizer.encode_template(text, [])
    assert encode_segments([TemplateText(text)], tokenizer, (), 1000, "") == whole


def test_the_pieces_that_were_longest_unused_make_way():
    cache, pieces = PieceCache(20_000), [Piece("", f"{n:500}", ()) for n in range(100)]
    for piece in pieces:
        cache.put(piece, [7] * 100)
        assert cache.get(pieces[0]) == (7,) * 100
    kept = [piece for piece in pieces[1:] if cache.get(piece)]
    assert 5 < len(kept) < 20_000 / (500 + 8 * 100)
    assert kept == pieces[-len(kept) :]


def test_a_later_turn_hashes_only_its_end(monkeypatch):
    tokens, hashed = random.Random(0).choices(range(50_000), k=10_000), []

    def counted(hashes, tokens):
        hashed.append(len(tokens) // 16 + 1 - len(hashes))
        return extend_page_hashes(hashes, tokens)

    monkeypatch.setattr(turns, "extend_page_hashes", counted)
    for root, length, pages in [(b"a", 9000, 562), (b"a", 10_000, 113), (b"b", 2048, 128)]:
        hashed.clear()
        assert turns.page_hashes(root, tokens[:length]) == extend_page_hashes(
            [root], tokens[:length]
        )
        assert sum(hashed) == pages
