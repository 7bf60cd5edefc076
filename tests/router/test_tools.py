"""Tool calls, reasoning and structured output in chat, over real processes."""

import json
from functools import reduce
from typing import Literal

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.chat_models import TOOLS, closed_object, cued, results, tool, user
from tests.support.checkpoints import EOS
from tests.support.servers import wait_until
from tests.support.turns import ask, refusal

ASK = [user("Weather?")]
BOTH = [("weather", {"city": "Oslo", "days": 2}), ("time", {"city": "Rome"})]
CUES = {"hermes": "H", "granite": "G", "llama3_json": "L", "mistral": "M", "no_tools": "H"}
NAMED = {"type": "function", "function": {"name": "time"}}


def calls_of(message):
    functions = [call["function"] for call in message.get("tool_calls") or []]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def streamed(api, **fields):
    """The deltas, and the choice that the openai helper makes of them."""
    state = ChatCompletionStreamState()
    chunks = list(
        api.client.chat.completions.create(
            model=api.model, messages=ASK, stream=True, extra_body=fields
        )
    )
    for chunk in chunks:
        state.handle_chunk(chunk)
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    return deltas, state.current_completion_snapshot.choices[0].to_dict()


@pytest.mark.parametrize("template", CUES)
def test_two_calls_in_one_reply_and_the_turn_after(speaker, template):
    api, fields = speaker(template), cued(CUES[template]) | {"tools": TOOLS}
    whole = ask(api, ASK, **fields)
    deltas, rebuilt = streamed(api, **fields)
    content = "Let me look." if CUES[template] == "H" else ""
    for choice in (whole, rebuilt):
        assert (calls_of(choice["message"]), choice["finish_reason"]) == (BOTH, "tool_calls")
        assert (choice["message"]["content"] or "") == content
    parts = [part for delta in deltas for part in delta.get("tool_calls", [])]
    by_index = [[part for part in parts if part["index"] == index] for index in (0, 1)]
    assert parts == by_index[0] + by_index[1]
    for (first, *later), (name, _) in zip(by_index, BOTH, strict=True):
        assert (first["type"], first["function"]) == ("function", {"name": name, "arguments": ""})
        assert all(part.keys() == {"index", "function"} for part in later)
    assert by_index[0][0]["id"] != by_index[1][0]["id"]

    answer = ask(api, [*ASK, rebuilt["message"], *results(rebuilt["message"])], **fields)
    assert (answer["message"]["content"], answer["finish_reason"]) == ("It is sunny today.", "stop")
    assert answer["cached"] >= whole["total"] - 1


def test_the_stream_helper_parses_strict_calls(speaker):
    class Weather(pydantic.BaseModel):
        city: Literal["Oslo"]

    api = speaker("hermes")
    options = {
        "tools": [openai.pydantic_function_tool(Weather, name="weather")],
        "parallel_tool_calls": False,
    }
    with api.client.chat.completions.stream(
        model=api.model, messages=ASK, extra_body=cued("H"), **options
    ) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.parsed_arguments == Weather(city="Oslo")


@pytest.mark.parametrize("salt", ["", "has no records"])
def test_our_own_message_is_accepted_back_with_any_empty_content(speaker, salt):
    api, fields = speaker("granite"), cued("G") | {"tools": TOOLS}
    ours = ask(api, ASK, **fields)["message"]
    assert ours.pop("content") is None
    prompts = []
    for form in ({"content": None}, {}, {"content": ""}, {"content": []}):
        messages = [*ASK, ours | form, *results(ours)]
        tokens = api.json("/tokenize", fields | {"messages": messages, "cache_salt": salt})[
            "tokens"
        ]
        prompts.append(tokens)
    assert prompts == [prompts[0]] * 4
    text = api.json("/detokenize", {"tokens": prompts[0]})["prompt"]
    assert '{"name": "time", "arguments": {"city": "Rome"}}]<|end|>' in text
    assert ask(api, messages, **fields, cache_salt=salt)["prompt_tokens"] == len(prompts[0])


@pytest.mark.parametrize("template", CUES)
@pytest.mark.parametrize("ignore_eos", [False, True])
def test_tool_choice_is_enforced(speaker, template, ignore_eos):
    api = speaker(template)
    fields = {"tools": TOOLS, "ignore_eos": ignore_eos, "seed": 1, "skip_special_tokens": False}
    # Left alone, the model would answer in prose.
    named = ask(api, ASK, **fields, **cued("="), tool_choice=NAMED)
    required = ask(api, ASK, **fields, **cued("="), tool_choice="required", max_tokens=1400)
    assert [name for name, _ in calls_of(named["message"])] == ["time"]
    for choice in (named, required):
        assert (choice["message"]["content"], choice["finish_reason"]) == (None, "tool_calls")
        cities = {arguments["city"] for _, arguments in calls_of(choice["message"])}
        assert cities in ({"Oslo"}, {"Rome"}, {"Oslo", "Rome"})

    # And here it would call.
    none = ask(api, ASK, **fields, **cued(CUES[template]), tool_choice="none", max_tokens=40)
    assert "tool_calls" not in none["message"]
    marker = {"llama3_json": "<|python_tag|>", "mistral": "[TOOL_CALLS]"}.get(
        template, "<tool_call>"
    )
    assert marker not in none["message"]["content"]
    assert not none["message"]["content"].lstrip().startswith('{"name"')
    assert none["finish_reason"] == ("length" if ignore_eos else "stop")
    assert none["prompt_tokens"] == named["prompt_tokens"]


@pytest.mark.parametrize(
    ("max_tokens", "calls"),
    [(1, []), (2, []), (3, [{"name": "weather", "arguments": '{"ci'}])],
)
def test_a_cut_call_ends_with_length_and_can_be_sent_back(speaker, max_tokens, calls):
    api, fields = speaker("hermes"), cued("H") | {"tools": TOOLS, "max_tokens": max_tokens}
    for choice in (streamed(api, **fields)[1], whole := ask(api, ASK, **fields)):
        message = choice["message"]
        assert (message["content"], choice["finish_reason"]) == ("Let me look.", "length")
        functions = [call["function"] for call in message.get("tool_calls") or []]
        assert [{key: f[key] for key in ("name", "arguments")} for f in functions] == calls
    later = [*ASK, message, user("Go on")]
    assert ask(api, later, **fields)["cached"] >= whole["total"] - 1
    assert ask(api, later, **fields, cache_salt="has no records")["finish_reason"] == "length"


def schema_format(schema, **fields):
    return {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "a", "schema": schema} | fields,
        }
    }


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_an_answer_fits_its_schema(speaker, tools):
    class Report(pydantic.BaseModel):
        city: Literal["Oslo", "Rome"]
        warm: bool
        note: str = pydantic.Field(max_length=5)

    api = speaker("hermes")
    answer = api.client.chat.completions.parse(
        model=api.model,
        messages=ASK,
        response_format=Report,
        n=24,
        seed=2,
        extra_body=cued("=") | {"tools": tools, "parallel_tool_calls": False},
    )
    reports = [choice.message.parsed for choice in answer.choices if not choice.message.tool_calls]
    assert all(isinstance(report, Report) for report in reports)
    assert len({report.note for report in reports}) > 1
    # The model has no preference, so with tools some choices call one.
    assert (len(reports) < 24) == bool(tools)


def test_json_object(speaker):
    fields = {"response_format": {"type": "json_object"}, "temperature": 0}
    api = speaker("hermes")
    assert json.loads(ask(api, ASK, **cued("J"), **fields)["message"]["content"]) == {
        "city": "Rome"
    }
    assert ask(api, ASK, **cued("="), **fields, max_tokens=3)["message"]["content"][0] == "{"


def test_reasoning_is_kept_apart(speaker):
    api = speaker("thinking")
    deltas, rebuilt = streamed(api, **cued("T"))
    for message in (rebuilt["message"], ask(api, ASK, **cued("T"))["message"]):
        assert (message["reasoning_content"], message["content"]) == ("They ask.", "Yes, indeed.")
    assert [delta["reasoning_content"] for delta in deltas[1:3]] == ["They", " ask."]


def test_a_call_pins_and_other_replies_do_not(speaker):
    api, fields = speaker("hermes"), {"tools": [tool("never_called"), tool("pinned_for")]}
    ask(api, ASK, **fields, **cued("="), logit_bias={EOS: 100})
    choice = {"type": "function", "function": {"name": "pinned_for"}}
    ask(api, ASK, **fields, **cued("="), tool_choice=choice)
    wait_until(lambda: "pinned_for" in json.dumps(api.workers("decode")), "the pin")
    assert "never_called" not in json.dumps(api.workers("decode"))


UNIQUE = closed_object(a={"type": "array", "uniqueItems": True})


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (schema_format(UNIQUE, strict=True), "response_format.json_schema.schema"),
        (
            schema_format(UNIQUE, strict=True) | {"tools": TOOLS},
            "response_format.json_schema.schema",
        ),
        (
            {"tools": [TOOLS[0], tool("b", parameters=UNIQUE, strict=True)]},
            "tools[1].function.parameters",
        ),
        (
            {"tools": [tool("b", parameters=UNIQUE, strict=True)], "tool_choice": "required"},
            "tools[0].function.parameters",
        ),
    ],
)
def test_an_unsupported_keyword_is_named(speaker, fields, param):
    error = refusal(speaker("hermes"), "/v1/chat/completions", {"messages": ASK} | fields)
    assert (error["param"], error["code"]) == (param, "unsupported_schema")
    assert "uniqueItems" in error["message"]


DEEP = reduce(lambda inner, _: {"items": inner}, range(100), {})


def after_a_call(call):
    return {"messages": [*ASK, {"role": "assistant", "tool_calls": [call]}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": ["f"]}, "tools[0]"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "name": "f"}]}, "tools[0].function"),
        ({"tools": [tool("a b")]}, "tools[0].function.name"),
        ({"tools": [tool("a"), tool("a")]}, "tools[1].function.name"),
        ({"tools": [tool("a", parameters=[])]}, "tools[0].function.parameters"),
        ({"tools": [tool("a", parameters={"type": "string"})]}, "tools[0].function.parameters"),
        ({"tools": [tool("a", parameters=DEEP)]}, "tools[0].function.parameters"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS[:1], "tool_choice": NAMED}, "tool_choice.function.name"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"chat_template_kwargs": DEEP}, "chat_template_kwargs"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (schema_format(5), "response_format.json_schema.schema"),
        (schema_format({"type": "float"}), "response_format.json_schema.schema"),
        (schema_format({"$ref": "#/$defs/absent"}), "response_format.json_schema.schema"),
        (after_a_call({"id": "a"}), "messages[1].tool_calls[0].function"),
        (
            after_a_call({"function": {"name": "f", "arguments": 5}}),
            "messages[1].tool_calls[0].function.arguments",
        ),
    ],
)
def test_bad_input_names_its_field(speaker, fields, param):
    body = {"messages": ASK} | fields
    assert refusal(speaker("hermes"), "/v1/chat/completions", body)["param"] == param


@pytest.mark.parametrize(
    "arguments", ["", "{", "[" * 5000, '"\\ud800"', '{"a": 1e999}', "9" * 5000]
)
def test_any_past_arguments_are_accepted(speaker, arguments):
    body = after_a_call({"id": "a", "function": {"name": "f", "arguments": arguments}})
    assert speaker("hermes").json("/tokenize", body)["count"] > 0
