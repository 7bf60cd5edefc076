"""Detokenizer, stop strings and parser together: how tokens are batched changes nothing."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import encode, tiny_tokenizer
from warmturn.router.api.answer import WholeChoice
from warmturn.router.chat.conversation import ReplyRules, Tool, join_parts
from warmturn.router.chat.reasoning import THINK
from warmturn.router.chat.reply_parser import ReplyParser
from warmturn.router.chat.tool_formats.hermes import HermesCalls
from warmturn.router.requests.prompt import Choice
from warmturn.router.text.detokenizer import Detokenizer
from warmturn.router.text.stop_strings import StopStrings
from warmturn.router.text.tokenizer import Tokenizer

TOKENIZER, TOOLS = Tokenizer(tiny_tokenizer()), [Tool("f", "", {}, False, "")]
WORDS = ["<think>", "</think>", "<tool_call>", '{"name": "f", "arguments": {', "}", "</tool_call>"]
WORDS += ["END", " OF", " LIST", "猫", "🙂", " ", "<|user|>"]
# Any single token too, such as half of a character.
runs = st.sampled_from(WORDS).map(encode) | st.integers(0, 274).map(lambda token: [token])
replies = st.lists(runs, min_size=1, max_size=10).map(lambda runs: [t for run in runs for t in run])
stop_lists = st.lists(
    st.sampled_from(["END OF", " OF LIST", "猫🙂", "D", "}}", "\ufffd"]), max_size=2
)


def run(batches, stops, finish, skip, is_chat):
    stops = StopStrings(stops)
    parser = ReplyParser(HermesCalls(), ReplyRules(TOOLS, TOOLS), THINK, "free", stops)
    choice = Choice(0, Detokenizer(TOKENIZER, skip), stops, 0, parser if is_chat else None)
    gathered = WholeChoice(0)
    for number, batch in enumerate(batches, 1):
        if not choice.finish:
            gathered.add(choice.add(batch, [], finish if number == len(batches) else ""))
    whole = gathered.joined()
    message = join_parts(whole.parts)
    calls = [(call.name, call.arguments) for call in message.calls]
    return (
        whole.text,
        whole.tokens,
        whole.offsets,
        whole.finish,
        message.content,
        message.reasoning,
        calls,
    )


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(replies, stop_lists, st.sampled_from(["stop", "length"]), st.booleans(), st.data())
def test_any_batching_of_tokens_gives_the_same_answer(tokens, stops, finish, skip, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(tokens) - 1), max_size=6)))
    batches = [tokens[start:end] for start, end in pairwise([0, *cuts, len(tokens)])]
    for is_chat in (False, True):
        options = stops, finish, skip, is_chat
        whole = run([tokens], *options)
        assert run(batches, *options) == whole
        assert run([[token] for token in tokens], *options) == whole

    def cut(text):
        found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        return text[: min(found)[1]] if found else text

    text = TOKENIZER.decode(tokens[:-1] if finish == "stop" else tokens, skip)
    assert run([tokens], stops, finish, skip, False)[0] == cut(text)
    *_, content, reasoning, calls = run([tokens], [], finish, skip, True)
    if not calls:
        assert whole[-3:] == (cut(content), reasoning, [])
