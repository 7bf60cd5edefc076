"""Replies are split into reasoning, content and calls, the same however their text arrives."""

import json
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmturn.router.chat.conversation import (
    Arguments,
    CallStart,
    Content,
    ReplyRules,
    Tool,
    join_parts,
)
from warmturn.router.chat.reasoning import THINK
from warmturn.router.chat.reply_parser import ReplyParser
from warmturn.router.chat.tool_formats import TOOL_FORMATS, find_tool_format
from warmturn.router.chat.tool_formats.json_calls import JsonCalls
from warmturn.router.text.stop_strings import StopStrings

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)

GRANITE, HERMES, LLAMA, MISTRAL = (
    find_tool_format(name, "") for name in ("granite", "hermes", "llama3_json", "mistral")
)
MISTRAL_NAMED = find_tool_format("mistral", "[ARGS]")
JSON_FORMATS = [format for format in TOOL_FORMATS if isinstance(format, JsonCalls)]
TOOLS = [Tool(name, "", {"properties": {"city": {}}}, False, "") for name in "fg"]


def parser(format, thinking=False, must_call=False):
    rules, start = ReplyRules(TOOLS, TOOLS, must_call), "thinking" if thinking else "free"
    return ReplyParser(format, rules, THINK, start, StopStrings(()))


def read(format, pieces, cut=False, **options):
    reader = parser(format, **options)
    parts = [part for piece in pieces for part in reader.add(piece)] + reader.finish(cut)
    message = join_parts(parts)
    return message.reasoning, message.content, [(c.name, c.arguments) for c in message.calls]


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        (GRANITE, '<tool_call>[{"arguments": {"a":1}, "name": "f"}]', "", [("f", '{"a":1}')]),
        (GRANITE, '<|tool_call|>[{"name": "f"},\n{"name": "g"}]', "", [("f", "{}"), ("g", "{}")]),
        (GRANITE, ' [{"name": "f", "arguments": {}}]', "", [("f", "{}")]),
        (GRANITE, '<tool_call>[{"name": "f", "arguments": {}}', "", [("f", "{}")]),
        (HERMES, 'So:\n<tool_call>\n{"name": "f"}\n</tool_call>\nDone', "So:Done", [("f", "{}")]),
        (HERMES, '<tool_call>{"name": "unknown", "arguments": null}', "", [("unknown", "{}")]),
        (HERMES, r'<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}', "", [("f", '{"a": 1}')]),
        (
            HERMES,
            r'<tool_call>{"name": "f", "arguments": {"a": "\"}</tool_call>\\"}}</tool_call>',
            "",
            [("f", r'{"a": "\"}</tool_call>\\"}')],
        ),
        (HERMES, '<tool_call>{"name": "f", "args": {"a": 1}}', "", [("f", '{"a": 1}')]),
        (HERMES, '<tool_call>{"a": 1, "name": "f", "b": "x"}', "", [("f", '{"a": 1, "b": "x"}')]),
        (LLAMA, '{"name": "f", "parameters": {"a": [{}]}}', "", [("f", '{"a": [{}]}')]),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "f"}', "", [("f", "{}")]),
        (MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "x"}]', "", [("f", "{}")]),
        (MISTRAL_NAMED, 'A[TOOL_CALLS]f[CALL_ID]x1[ARGS]{"a": 1}', "A", [("f", '{"a": 1}')]),
    ],
)
def test_calls_as_models_write_them(format, text, content, calls):
    assert read(format, [text]) == read(format, text) == ("", content, calls)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, " a < b, and <tool_call> is a tag \n"),
        (HERMES, "It ends with <tool_ca"),
        (HERMES, '<tool_call>{"arguments": {}}</tool_call>'),
        (HERMES, "<tool_call>{name: f}</tool_call>"),
        (HERMES, "Not first: <think>a</think>"),
        (GRANITE, "[1, 2] and [a link](there)"),
        (GRANITE, "<tool_call>[]"),
        (LLAMA, '{"name": "Bob", "parameters": {}}'),
        (LLAMA, '{"name": "f", "age": 3}'),
        (LLAMA, '{"name": "f"}'),
        (LLAMA, "<|python_tag|>print(1)"),
    ],
)
def test_what_is_no_call_stays_content(format, text):
    assert read(format, [text]) == read(format, text) == ("", text, [])


@pytest.mark.parametrize(
    ("text", "thinking", "expected"),
    [
        ("\n<think>\nWell <b>\n</think>\n\nYes ", False, ("Well <b>", "Yes ", [])),
        ("Well</think>Yes", True, ("Well", "Yes", [])),
        ("<think>Never closed </th", False, ("Never closed </th", "", [])),
        (
            '<think><tool_call>{"name": "g"}</think><tool_call>{"name": "f"}',
            False,
            ('<tool_call>{"name": "g"}', "", [("f", "{}")]),
        ),
    ],
)
def test_reasoning(text, thinking, expected):
    assert read(HERMES, [text], thinking=thinking) == expected
    assert read(HERMES, text, thinking=thinking) == expected


def test_content_and_arguments_are_not_held_back():
    reader = parser(HERMES)
    assert reader.add("One <b <to") == [Content("One <b")]
    start, arguments = reader.add('ol_call>{"name": "f", "arguments": {"a": "lo')
    assert (type(start), start.name, arguments) == (CallStart, "f", Arguments(0, '{"a": "lo'))
    assert reader.finish(cut=False) == []
    assert not reader.called
    assert parser(LLAMA).add('{"answer": "lo') == [Content('{"answer": "lo')]


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"),
    *("<think>", "</think>", "<tool", '"name"', '"name": "f"', '"arguments": ', '"type": '),
    *('{"name": "f", "arguments": {', '{"name": "g", "parameters": {}}', '{"arguments": {}, '),
    *("f[ARGS]{", "[CALL_ID]", "null", *'{}[]",;:\\ \n<f1猫'),
]
noise = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)
values = st.recursive(
    st.none() | st.integers() | noise,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(noise, inner, max_size=2),
    max_leaves=3,
)
call_lists = st.lists(
    st.tuples(st.sampled_from("fg"), st.dictionaries(noise, values, max_size=2)),
    min_size=1,
    max_size=3,
)


def split(data, text):
    cuts = data.draw(st.lists(st.integers(0, len(text)), max_size=6))
    return [text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text)])]


@settings(seeded, max_examples=1500)
@given(st.sampled_from(JSON_FORMATS), noise, st.booleans(), st.booleans(), st.data())
def test_any_text_reads_the_same_in_any_pieces(format, text, cut, thinking, data):
    whole = read(format, [text], cut, thinking=thinking)
    assert read(format, split(data, text), cut, thinking=thinking) == whole
    assert read(format, text, cut, thinking=thinking) == whole
    if not (cut or thinking or whole[2] or "<think>" in text):
        assert whole[1] == text


@seeded
@given(st.sampled_from(JSON_FORMATS), call_lists, st.data())
def test_written_calls_are_read_back(format, calls, data):
    reasoning, content, found = read(format, split(data, "<think>a</think>" + format.write(calls)))
    assert (reasoning, content) == ("a", "")
    assert [(name, json.loads(arguments)) for name, arguments in found] == calls


@pytest.mark.parametrize("format", JSON_FORMATS)
def test_a_cut_call_stays_out_of_content(format):
    text = format.write([("f", {"a": "b"}), ("g", {})])
    for end in range(len(text) + 1):
        assert read(format, text[:end], cut=True, must_call=True)[1] == ""
        # Unforced, the first few characters could be anything.
        assert read(format, text[:end], cut=True)[1] == "" or end < len('{"name": "f')


F, G = '{"name": "f", "arguments": {}}', '{"name": "g", "arguments": {}}'
BROKEN = ['{"name": oops}', '{"arguments": {}}', "{name: 'g'}", '{"name": 5, "a": [1, {}]}', "{}"]


@pytest.mark.parametrize("broken", BROKEN)
@pytest.mark.parametrize(
    ("format", "frame"),
    [
        (GRANITE, "<tool_call>[F, BROKEN, G] Done"),
        (GRANITE, "[F]<|tool_call|>[BROKEN]<|tool_call|>[G] Done"),
        (
            HERMES,
            "<tool_call>F</tool_call><tool_call>BROKEN</tool_call><tool_call>G</tool_call>Done",
        ),
        (LLAMA, "F; BROKEN; G Done"),
        (MISTRAL, "[TOOL_CALLS][F BROKEN, G,] Done"),
        (MISTRAL_NAMED, "[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]g BROKEN[TOOL_CALLS]g[ARGS]{} Done"),
    ],
)
def test_a_malformed_later_call_is_dropped_and_what_follows_is_read(format, frame, broken):
    text = re.sub(r"\b(F|G|BROKEN)\b", lambda word: {"F": F, "G": G}.get(word[0], broken), frame)
    assert read(format, [text]) == read(format, text) == ("", "Done", [("f", "{}"), ("g", "{}")])


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, f"<tool_call>{F}</tool_call><tool_call>g(a=1)</tool_call>"),
        (HERMES, f'<tool_call>{F}</tool_call><tool_call>{{"name": "g</tool_call>'),
        (HERMES, f"<tool_call>{F[:-1]}, oops}}</tool_call>"),
        (HERMES, f"<tool_call>{F}}}</tool_call>"),
        (GRANITE, f'<tool_call>[{F}, {{"name": "g'),
        (GRANITE, f"<tool_call>[{F}, g]"),
        (LLAMA, f'{F}; {{"name": '),
    ],
)
def test_the_debris_of_calls_stays_out_of_content(format, text):
    assert read(format, [text]) == read(format, text) == ("", "", [("f", "{}")])


def test_prose_after_a_call_is_content():
    assert read(LLAMA, F + "; and so on")[1] == "; and so on"


@pytest.mark.parametrize(("format", "opening"), [(LLAMA, ""), (GRANITE, "[")])
@pytest.mark.parametrize(
    "answer",
    [
        '{"name": "Bob Smith", "age": 3}',
        '{"type": "object", "name": "Bob"}',
        '{"parameters": {"rate": 0.1, "steps": [1, 2]}}',
    ],
)
def test_cut_json_that_only_begins_like_a_call_is_content(format, opening, answer):
    text = opening + answer
    for end in range(len(text) + 1):
        assert read(format, text[:end], cut=True) == ("", text[:end], [])


def test_a_cut_unmarked_call_is_known_by_its_parameter():
    assert read(GRANITE, '[{"arguments": {"city": "Os', cut=True) == ("", "", [])


@seeded
@given(st.sampled_from(JSON_FORMATS), call_lists, noise, st.booleans(), st.data())
def test_nothing_after_whole_calls_changes_them(format, calls, after, cut, data):
    text = format.write(calls) + after
    whole = read(format, [text], cut)
    assert read(format, split(data, text), cut) == whole
    assert [(name, json.loads(arguments)) for name, arguments in whole[2][: len(calls)]] == calls
    assert not any(marker in whole[1] for marker in format.markers)
