"""/v1/responses over real processes, judged by the openai client and its types."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.chat_models import TEMPLATES, TOOLS, closed_object, cued, user, write_text_only
from tests.support.turns import LocalChat, ask, refusal
from warmturn.common.errors import RequestError
from warmturn.router.api.openai.responses import ResponseJob
from warmturn.router.api.openai.schemas import ResponsesBody

FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def respond(api, **body):
    response = api.json("/v1/responses", {"input": "Weather?"} | body)
    Response.model_validate(response)
    return response


def events_of(api, **body):
    status, _, text = api.call("/v1/responses", {"input": "Weather?", "stream": True} | body)
    assert status == 200, text
    return read_events(text)


def read_events(text):
    events = []
    for number, block in enumerate(text.removesuffix("\n\n").split("\n\n")):
        name, data = block.split("\n")
        event = EVENT.validate_json(data.removeprefix("data: "))
        assert (name, event.sequence_number) == (f"event: {event.type}", number)
        events.append(json.loads(data.removeprefix("data: ")))
    return events


def without(keys, items):
    return [{key: value for key, value in item.items() if key not in keys} for item in items]


def outputs_for(response):
    return [
        {"type": "function_call_output", "call_id": item["call_id"], "output": "21"}
        for item in response["output"]
        if item["type"] == "function_call"
    ]


def assert_reuses(later, earlier):
    cached = later["usage"]["input_tokens_details"]["cached_tokens"]
    assert cached >= earlier["usage"]["total_tokens"] - 1


CASES = [
    ({"cue": "="}, "completed", ["message"]),
    ({"cue": "#"}, "completed", ["message"]),  # says nothing
    ({"cue": "T"}, "completed", ["reasoning", "message"]),
    ({"cue": "H"}, "completed", ["message", "function_call", "function_call"]),
    ({"cue": "T", "limit": 2}, "incomplete", ["reasoning"]),
    ({"cue": "H", "limit": 3}, "incomplete", ["message", "function_call"]),
]


def case_fields(cue, limit=None):
    return cued(cue) | {"tools": FUNCTIONS, "max_output_tokens": limit}


@pytest.mark.parametrize(("case", "status", "kinds"), CASES)
def test_streamed_equals_whole(speaker, case, status, kinds):
    api, fields = speaker("thinking"), case_fields(**case)
    whole, events = respond(api, **fields), events_of(api, **fields)
    assert (whole["status"], [item["type"] for item in whole["output"]]) == (status, kinds)
    assert whole["output"][-1]["status"] == status
    types = [event["type"].removeprefix("response.") for event in events]
    assert (types[:2], types[-1]) == (["created", "in_progress"], status)
    output = events[-1]["response"]["output"]
    assert without({"id", "call_id"}, output) == without({"id", "call_id"}, whole["output"])
    assert [e["item"] for e in events if e["type"].endswith("output_item.done")] == output
    for item in output:
        deltas = [e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]]
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])


@pytest.mark.parametrize("left_out", [(), ("id", "status")])
@pytest.mark.parametrize("case", [case for case, _, _ in CASES])
def test_every_item_is_accepted_back_and_reused(speaker, case, left_out):
    api, fields = speaker("thinking"), case_fields(**case) | {"store": False}
    first = respond(api, **fields)
    history = [user("Weather?"), *without(left_out, first["output"])]
    assert_reuses(
        respond(api, **fields, input=history + (outputs_for(first) or [user("So?")])), first
    )


def test_the_stream_helper_runs_a_tool_loop(speaker):
    api = speaker("thinking")
    options = {"model": api.model, "tools": FUNCTIONS, "extra_body": cued("H")}
    with api.client.responses.stream(input="Weather?", **options) as stream:
        deltas = [event for event in stream if event.type.endswith("arguments.delta")]
        first = stream.get_final_response()
    assert first.output_text == "Let me look."
    assert [json.loads(call.arguments)["city"] for call in first.output[1:]] == ["Oslo", "Rome"]
    assert deltas[-1].snapshot == first.output[-1].arguments
    history = [user("Weather?"), *first.output, *outputs_for(first.to_dict())]
    with api.client.responses.stream(input=history, **options) as stream:
        assert stream.get_final_response().output_text == "It is sunny today."


def test_previous_response_id_on_any_router(speaker):
    one, other = speaker("thinking"), speaker("thinking", copy=1)
    fields = cued("H") | {"tools": FUNCTIONS, "instructions": "Be brief."}
    first = events_of(one, **fields)[-1]["response"]
    one.wait_idle()
    second = respond(other, **fields, input=outputs_for(first), previous_response_id=first["id"])
    other.wait_idle()
    third = respond(one, **fields, input="And then?", previous_response_id=second["id"])
    assert_reuses(second, first)
    assert_reuses(third, second)

    # Instructions are not carried over.
    earlier = respond(one, instructions="Be brief.")
    later = respond(one, input="So?", previous_response_id=earlier["id"])
    messages = [user("Weather?"), {"role": "assistant", "content": ""}, user("So?")]
    assert later["usage"]["input_tokens"] == one.json("/tokenize", {"messages": messages})["count"]


@pytest.mark.parametrize("fields", [{"store": False}, {"cache_salt": "another"}])
def test_a_response_that_is_not_there(speaker, fields):
    api = speaker("thinking")
    earlier = respond(api, **cued("="), **fields)
    with pytest.raises(openai.BadRequestError) as raised:
        api.client.responses.create(model=api.model, input="a", previous_response_id=earlier["id"])
    assert raised.value.code == "previous_response_not_found"


def test_the_prompt_is_that_of_the_same_chat(speaker):
    api, salt = speaker("thinking"), {"cache_salt": "the same prompt"}
    parts = [{"type": "input_text", "text": "Weather?"}]
    response = respond(api, **salt, tools=FUNCTIONS, instructions="Be brief.", input=[user(parts)])
    chat = ask(
        api, [{"role": "system", "content": "Be brief."}, user("Weather?")], **salt, tools=TOOLS
    )
    assert chat["cached"] + 1 == chat["prompt_tokens"] == response["usage"]["input_tokens"]


def test_structured_output_and_a_forced_call(speaker):
    class Report(pydantic.BaseModel):
        city: Literal["Oslo", "Rome"]
        warm: bool

    api = speaker("hermes")
    options = {"model": api.model, "input": "Weather?", "extra_body": cued("=")}
    with api.client.responses.stream(text_format=Report, **options) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Report)
    choice = {"type": "function", "name": "time"}
    (call,) = api.client.responses.create(tools=FUNCTIONS, tool_choice=choice, **options).output
    assert (call.name, json.loads(call.arguments).keys()) == ("time", {"city"})


def test_a_failure_in_mid_stream_ends_the_response(tmp_path):
    write_text_only(tmp_path, TEMPLATES["hermes"])
    chat = LocalChat(tmp_path)
    job = chat.create(ResponseJob, ResponsesBody, {"input": "a", "stream": True})
    sent = job.events([job.prompts[0].choices[0].add(chat.encode("So"), [], "")])
    sent += job.failure_events(RequestError("the worker was lost", status=503))
    response = read_events(sent.decode())[-1]["response"]
    assert (response["status"], response["error"]["message"]) == ("failed", "the worker was lost")
    (item,) = response["output"]
    assert (item["status"], item["content"][0]["text"]) == ("incomplete", "So")


def test_reasoning_tokens_are_counted(speaker):
    usage = respond(speaker("thinking"), **cued("T"))["usage"]
    assert (usage["output_tokens"], usage["output_tokens_details"]["reasoning_tokens"]) == (5, 3)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": 5}, "input"),
        ({"input": "a" * 3000, "stream": True}, "input"),
        ({"input": ["a"]}, "input[0]"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [user([{"type": "input_image"}])]}, "input[0].content[0].type"),
        ({"input": [{"type": "compaction", "id": "a"}]}, "input[0].type"),
        (
            {"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]},
            "input[0].call_id",
        ),
        ({"tools": [{"type": "functoin"}]}, "tools[0].type"),
        ({"tools": TOOLS}, "tools[0].name"),
        (
            {"tools": FUNCTIONS, "tool_choice": {"type": "function", "name": "a"}},
            "tool_choice.name",
        ),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        (
            {
                "text": {
                    "format": {
                        "type": "json_schema",
                        "strict": True,
                        "schema": closed_object(a={"not": {}}),
                    }
                }
            },
            "text.format.schema",
        ),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"background": True}, "background"),
        ({"conversation": "a"}, "conversation"),
        ({"truncation": "always"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
    ],
)
def test_bad_input_names_its_field(speaker, fields, param):
    assert refusal(speaker("hermes"), "/v1/responses", {"input": "a"} | fields)["param"] == param
