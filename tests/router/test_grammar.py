"""What the grammars admit, judged by llguidance as a decode worker runs it."""

import json
import random

import pytest

from tests.support.chat_models import TEMPLATES, TOOLS, tool, write_text_only
from tests.support.checkpoints import EOS, GRANITE
from tests.support.turns import LocalChat

ASK = [{"role": "user", "content": "Weather?"}]
OSLO, ROME = ("weather", {"city": "Oslo"}), ("time", {"city": "Rome"})
PARIS = ("weather", {"city": "Paris"})
ANSWER = {
    "type": "json_schema",
    "json_schema": {
        "name": "answer",
        "schema": {
            "type": "object",
            "properties": {"name": {"$ref": "#/$defs/name"}, "warm": {"type": "boolean"}},
            "required": ["warm"],
            "additionalProperties": False,
            "$defs": {"name": {"type": "string", "maxLength": 8}},
        },
    },
}
NAMED = {"type": "function", "function": {"name": "weather"}}
QWEN_TOKENS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]


@pytest.fixture(params=[*TEMPLATES, "thinking with tokens"])
def chat(request, tmp_path):
    name, _, with_tokens = request.param.partition(" ")
    write_text_only(tmp_path, TEMPLATES[name], added=QWEN_TOKENS if with_tokens else ())
    return LocalChat(tmp_path)


def admitted(chat, replies, **fields):
    """Whether each reply, given as text or as calls, can be sampled to its end."""
    start = chat.matcher(ASK, **{"tools": TOOLS} | fields)

    def admits(reply):
        text = reply if isinstance(reply, str) else chat.format.tools.write(reply)
        matcher = start.deep_copy()
        return all(
            matcher.compute_logit_bias()[token] and matcher.consume_token(token)
            for token in [*chat.encode(text), EOS]
        )

    return list(map(admits, replies))


ONLY_TIME = [{"type": "function", "function": {"name": "time"}}]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tool_choice": "required"}, "one both time"),
        ({"tool_choice": "required", "parallel_tool_calls": False}, "one time"),
        ({"tool_choice": NAMED}, "one"),
        ({"parallel_tool_calls": False}, "one time misfit prose json other_json"),
        (
            {"tools": [tool("weather", strict=True), tool("time")]},
            "one both time prose json other_json",
        ),
        ({"response_format": ANSWER}, "one both time misfit json"),
        ({"response_format": ANSWER, "tool_choice": "none"}, "json"),
        ({"response_format": ANSWER, "tool_choice": NAMED}, "one"),
        ({"response_format": ANSWER, "tools": []}, "json"),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "auto", "tools": ONLY_TIME},
                }
            },
            "time prose json other_json",
        ),
    ],
)
def test_what_a_request_admits(chat, fields, expected):
    replies = {
        "one": [OSLO],
        "both": [OSLO, ROME],
        "time": [ROME],
        "misfit": [PARIS],
        "prose": "a < b,\n[see] {this}",
        "json": '{"name": "weather?", "warm": true}',
        "other_json": '{"cold": true}',
    }
    verdicts = admitted(chat, replies.values(), **fields)
    assert [name for name, ok in zip(replies, verdicts, strict=True) if ok] == expected.split()


def test_none_admits_prose_but_not_the_start_of_a_call(chat):
    call = chat.format.tools.write([OSLO])
    replies = ["a < b,\n[see] {this}", call, " " + chat.model.tokenizer.piece(chat.encode(call)[0])]
    assert admitted(chat, replies, tool_choice="none") == [True, False, False]


def test_an_answer_may_start_with_any_key_beside_tools(chat):
    assert admitted(chat, ['{"warm": false}'], response_format=ANSWER) == [True]


def test_a_forced_call_has_no_unnamed_argument_and_no_extra_space(chat):
    spaced = chat.format.tools.write([OSLO]).replace('"Oslo"', ' "Oslo"')
    extra = [("weather", {"city": "Oslo", "days": 2})]
    assert admitted(chat, [spaced, extra], tool_choice=NAMED) == [False, False]


def test_any_walk_through_a_forced_call_is_parsed_as_calls(chat):
    fields = {
        "tools": TOOLS,
        "tool_choice": "required",
        "chat_template_kwargs": {"cue": "</think>"},
    }
    start, generator = chat.matcher(ASK, **fields), random.Random(0)
    for _ in range(20):
        matcher, tokens = start.deep_copy(), []
        while EOS not in tokens:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            tokens.append(generator.choice(allowed))
            assert matcher.consume_token(tokens[-1])
        _, message = chat.reply(ASK, tokens, **fields)
        assert message["content"] is None
        for call in message["tool_calls"]:
            assert call["function"]["name"] in ("weather", "time")
            assert json.loads(call["function"]["arguments"]) in (OSLO[1], ROME[1])


@pytest.mark.parametrize("added", [(), QWEN_TOKENS])
@pytest.mark.parametrize(
    ("cue", "expected"),
    [
        ("", [True, True, False]),
        ("<think>\n", [False, True, True]),
        ("</think>\n", [True] + [False] * 2),
    ],
)
def test_a_model_may_think_before_it_is_held_to_a_schema(tmp_path, added, cue, expected):
    write_text_only(tmp_path, TEMPLATES["thinking"] + "{{ " + repr(cue) + " }}", added=added)
    answer = '{"warm": true}'
    # A thought that the prompt opened cannot hold the token that opens one.
    if cue == "<think>\n" and added:
        expected = [False, False, True]
    replies = [answer, f"<think>Hm {{</think>\n\n{answer}", f"Hm</think>{answer}"]
    fields = {"response_format": ANSWER}
    assert admitted(LocalChat(tmp_path), replies, **fields) == expected


@pytest.mark.parametrize("added", [(), QWEN_TOKENS])
def test_a_few_newlines_may_surround_a_thought_and_calls(tmp_path, added):
    write_text_only(tmp_path, TEMPLATES["thinking"], added=added)
    chat = LocalChat(tmp_path)
    call = chat.format.tools.write([OSLO])
    for reply in ("_<think>Hm</think>CALL", "<think>Hm</think>_CALL", "_CALL", "CALL_"):
        replies = [reply.replace("_", "\n" * n).replace("CALL", call) for n in (0, 1, 5)]
        assert admitted(chat, replies, tool_choice="required") == [True, True, False], reply


def test_only_a_thought_is_followed_by_newlines_before_a_choice(tmp_path):
    write_text_only(tmp_path, TEMPLATES["thinking"], added=QWEN_TOKENS)
    replies = ["  a", "\n<think>Hm</think>\n\n  a", "\n  a"]
    fields = {"tools": [], "structured_outputs": {"choice": ["  a"]}}
    assert admitted(LocalChat(tmp_path), replies, **fields) == [True, True, False]


def test_plain_auto_has_no_grammar_whatever_the_schemas(chat):
    tools = [tool("weather", parameters={"type": "object", "not": {"required": ["a"]}})]
    assert chat.job(ASK, tools=tools).prompts[0].grammar is None


def test_granite_may_leave_out_its_marker_under_a_grammar_but_not_misspell_the_call():
    call = '[{"name": "weather", "arguments": {"city": "Oslo"}}]'
    replies = [call, f"<tool_call>{call}", call.replace("weather", "weather_"), "See [1]."]
    verdicts = admitted(LocalChat(GRANITE), replies, parallel_tool_calls=False)
    assert verdicts == [True, True, False, True]


def test_json_object_with_a_schema_is_held_to_it(chat):
    given = {"type": "json_object", "schema": ANSWER["json_schema"]["schema"]}
    replies = ['{"warm": true}', '{"cold": true}']
    assert admitted(chat, replies, response_format=given, tools=[]) == [True, False]


def test_a_stop_string_does_not_cut_a_forced_call(chat):
    tokens = [*chat.encode(chat.format.tools.write([OSLO])), EOS]
    _, message = chat.reply(ASK, tokens, tools=TOOLS, tool_choice=NAMED, stop="slo")
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == OSLO[1]
