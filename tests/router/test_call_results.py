"""A tool's result must answer a call."""

import pytest

from tests.support.chat_models import TOOLS, cued, user
from tests.support.turns import refusal

ASK = user("Weather?")


def calls(*ids):
    made = [{"id": id_, "function": {"name": "time", "arguments": "{}"}} for id_ in ids]
    return {"role": "assistant", "tool_calls": made}


def result(id_):
    return {"role": "tool", "tool_call_id": id_, "content": "Noon"}


def output(id_):
    return {"type": "function_call_output", "call_id": id_, "output": "Noon"}


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([result("a")], "is not in"),
        ([calls("b"), result("a")], "is not in"),
        ([calls("b"), ASK, result("a")], "is not in"),
        ([calls("a", "b"), result("a"), result("a")], "already has a result"),
    ],
)
def test_chat_refuses_a_result_without_its_call(speaker, messages, cause):
    error = refusal(speaker("hermes"), "/v1/chat/completions", {"messages": [ASK, *messages]})
    assert error["param"] == f"messages[{len(messages)}].tool_call_id"
    assert f"the call 'a' {cause}" in error["message"]


def test_ids_may_repeat_and_a_call_may_go_unanswered(speaker):
    messages = [ASK, calls("a", "a"), result("a"), result("a"), calls("a", "b"), result("a"), ASK]
    assert speaker("hermes").call("/tokenize", {"messages": messages})[0] == 200


def test_a_response_takes_results_for_the_calls_of_the_previous_one(speaker):
    api = speaker("hermes")
    fields = cued("H") | {"tools": [{"type": "function", **t["function"]} for t in TOOLS]}
    first = api.json("/v1/responses", fields | {"input": "Weather?"})
    answers = [output(item["call_id"]) for item in first["output"] if "call_id" in item]
    following = fields | {"previous_response_id": first["id"]}
    second = api.json("/v1/responses", following | {"input": answers})
    assert (len(answers), second["status"]) == (2, "completed")
    for body, param in [
        (following | {"input": [answers[0], output("other")]}, "input[1].call_id"),
        (fields | {"input": answers}, "input[0].call_id"),
        (fields | {"input": answers, "previous_response_id": second["id"]}, "input[0].call_id"),
    ]:
        assert refusal(api, "/v1/responses", body)["param"] == param
