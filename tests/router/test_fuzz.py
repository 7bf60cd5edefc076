"""Generated requests, schemas and replies, against a real router and worker.

For a long run with a new seed: FUZZ_EXAMPLES=500 pytest tests/router/test_fuzz.py --timeout 0 -s
"""

import contextlib
import json
import os
from collections import Counter

import jsonschema_rs
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
)

from tests.router.test_reply_parser import FRAGMENTS
from tests.support.chat_models import (
    TEMPLATES,
    TOOLS,
    closed_object,
    results,
    tool,
    user,
    write_text_only,
)
from tests.support.schemas import schemas
from tests.support.turns import LocalChat
from warmturn.router.api.openapi import openapi_document

LONG_RUN = int(os.environ.get("FUZZ_EXAMPLES", 0))
OPERATIONS = [(path, m) for path, item in openapi_document()["paths"].items() for m in item]
# Any more only takes time.
SMALL = {"max_tokens": 4, "max_completion_tokens": 4, "max_output_tokens": 4}


def fuzzing(examples):
    return settings(
        max_examples=examples,
        derandomize=not LONG_RUN,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


@pytest.fixture(scope="module")
def described(speaker):
    api = speaker("hermes")
    schema = schemathesis.openapi.from_dict(api.json("/openapi.json"))
    schema.config.update(base_url=api.url)
    return schema


def assert_no_fault(status, text):
    assert status < 500, text
    # A stream that fails has already sent its 200.
    for line in text.split("\n"):
        if line.startswith("data: {"):
            event = json.loads(line.removeprefix("data: "))
            assert "error" not in event
            assert event.get("type") != "response.failed"


@pytest.mark.parametrize(("path", "method"), OPERATIONS)
def test_no_request_is_a_server_error(described, path, method):
    operation = described[path][method]
    valid = operation.as_strategy(GenerationMode.POSITIVE)
    invalid = [operation.as_strategy(GenerationMode.NEGATIVE)] if method == "post" else []
    statuses = Counter()

    @fuzzing(LONG_RUN or 12)
    @given(st.one_of(valid, *invalid), st.booleans())
    def check(case, helped):
        if helped and isinstance(case.body, dict):
            # Or else nearly every request would stop at its model's name, or at its ids.
            case.body = {k: v for k, v in case.body.items() if k not in UNLIKELY} | SMALL
        elif isinstance(case.body, dict):
            case.body = {"max_completion_tokens": 4, "max_output_tokens": 4} | case.body
        response = case.call(timeout=120)  # a legal request may ask for 128 long replies
        assert_no_fault(response.status_code, response.text)
        if "event-stream" not in response.headers["content-type"][0]:
            checks = [content_type_conformance, response_schema_conformance]
            case.validate_response(response, checks=checks)
        statuses[response.status_code] += 1

    check()
    print(method, path, dict(statuses))
    assert statuses.keys() <= {200, 400, 404}


UNLIKELY = {"model", "logit_bias", "stop_token_ids", "min_tokens", "previous_response_id"}
UNLIKELY |= {"functions", "function_call", "top_logprobs", "best_of", "suffix", "background"}
UNLIKELY |= {"conversation", "context_management", "truncation"}

CALL = {"id": "a", "type": "function", "function": {"name": "time", "arguments": '{"a": 1}'}}
REPLY = {"role": "assistant", "content": "So", "reasoning_content": "Hm", "tool_calls": [CALL]}
SCHEMA = {"name": "a", "schema": closed_object(a={"type": "string", "maxLength": 3})}
CUSTOM = {"type": "custom", "name": "p", "format": {"type": "grammar", "definition": 'start: "x"'}}
SAMPLING = {
    **dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty"], 0.5),
    **dict.fromkeys(["top_k", "seed", "min_tokens", "presence_penalty", "frequency_penalty"], 1),
    "stop": ["a"],
    "stop_token_ids": [1],
    "logit_bias": {"5": 1},
    "cache_salt": "fuzz",
    "stream": False,
    "ignore_eos": True,
}
RICH = {
    "/v1/chat/completions": {
        "messages": [user([{"type": "text", "text": "Hi"}]), REPLY, *results(REPLY)],
        "tools": TOOLS[1:],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]},
        },
        "response_format": {"type": "json_schema", "json_schema": SCHEMA},
        "chat_template_kwargs": {"cue": "H"},
        "n": 2,
        "logprobs": True,
        "top_logprobs": 2,
        "max_tokens": 4,
    },
    "/v1/responses": {
        "input": [
            user([{"type": "input_text", "text": "Hi"}]),
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "a", **CALL["function"]},
            {"type": "function_call_output", "call_id": "a", "output": "Noon"},
            {
                "type": "custom_tool_call",
                "call_id": "b",
                "namespace": "n",
                "name": "p",
                "input": "x",
            },
            {
                "type": "custom_tool_call_output",
                "call_id": "b",
                "output": [{"type": "input_image"}],
            },
            {"type": "additional_tools", "tools": [{"type": "function", "name": "more"}]},
        ],
        "tools": [
            {"type": "function", "strict": True, **TOOLS[1]["function"]},
            {"type": "namespace", "name": "n", "description": "N", "tools": [CUSTOM]},
            {"type": "web_search"},
        ],
        "truncation": "auto",
        "reasoning": {"effort": "low"},
        "tool_choice": {"type": "function", "name": "time"},
        "text": {"format": {"type": "json_schema", **SCHEMA}},
        "instructions": "Be brief",
        "metadata": {"a": "b"},
        "max_output_tokens": 4,
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "Be brief"}],
        "messages": [
            user([{"type": "document", "title": "a", "source": {"type": "text", "data": "Hi"}}]),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm", "signature": "warmturn1:SG0="},
                    {"type": "tool_use", "id": "a", "name": "time", "input": {"a": 1}},
                ],
            },
            user([{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]}]),
        ],
        "tools": [{"name": "time", "input_schema": TOOLS[1]["function"]["parameters"]}],
        "tool_choice": {"type": "tool", "name": "time"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high", "format": {"type": "json_schema", **SCHEMA}},
        "stop_sequences": ["a"],
        "max_tokens": 4,
    },
    "/v1/completions": {
        "structured_outputs": {"choice": ["a", "b"]},
        "prompt": ["a", [20, 21]],
        "echo": True,
        "logprobs": 1,
        "n": 2,
        "max_tokens": 4,
    },
}
EDGES = [None, True, "", " ", "\0", "<|end|>", "猫", "$ref", "#", [], {}, [[]], [{}], {"": {}}]
EDGES += [0, 1, -1, 274, 275, 2**31, 2**63, 2**64, 10**40, 0.5, 5e-324, 1e-40, 1e39, 1.7e308]


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(item, (*path, key))


def with_value(value, path, new):
    if not path:
        return new
    changed = value.copy()
    changed[path[0]] = with_value(value[path[0]], path[1:], new)
    return changed


@pytest.mark.parametrize("path", RICH)
def test_no_single_change_to_a_full_request_is_a_server_error(speaker, path):
    """Generated requests seldom agree with themselves well enough to reach a worker."""
    api, body = speaker("hermes"), SAMPLING | RICH[path]
    api.json(path, body)
    statuses = Counter()

    @fuzzing(10 * LONG_RUN or 80)
    @given(st.sampled_from(list(places(body))), st.sampled_from(EDGES), st.booleans())
    def check(place, value, stream):
        changed = with_value(body | {"stream": stream}, place, value)
        status, _, text = api.call(path, json.dumps(changed).encode())
        assert_no_fault(status, text)
        statuses[status] += 1

    check()
    print("changes to", path, dict(statuses))


def test_no_schema_is_a_server_error_and_a_whole_answer_fits_its_schema(speaker):
    api, outcomes = speaker("hermes"), Counter()

    @fuzzing(10 * LONG_RUN or 100)
    @given(schemas, st.booleans(), st.lists(st.integers(0, 100), max_size=2), st.integers(0, 999))
    def check(schema, as_tool, stop_tokens, seed):
        body, strict = {"messages": [user("Hi")], "max_tokens": 40, "seed": seed}, seed % 3 > 0
        if as_tool:
            body |= {
                "tools": [tool("f", parameters=schema, strict=strict)],
                "tool_choice": "required",
            }
        else:
            format = {"schema": schema, "strict": strict}
            body["response_format"] = {"type": "json_schema", "json_schema": format}
        status, _, text = api.call("/v1/chat/completions", body | {"stop_token_ids": stop_tokens})
        assert status in (200, 400), text
        choice = json.loads(text).get("choices", [{}])[0]
        outcome = choice.get("finish_reason", "refused")
        # A validator would fetch another document, or recurse without end.
        if outcome == "stop" and strict and not as_tool and "$ref" not in json.dumps(schema):
            answer = json.loads(choice["message"]["content"])
            with contextlib.suppress(jsonschema_rs.ValidationError):  # it is no valid schema
                assert jsonschema_rs.validator_for(schema).is_valid(answer), answer
        outcomes[outcome] += 1

    check()
    print("schemas", dict(outcomes))
    assert min(outcomes["stop"], outcomes["refused"]) > 0


@pytest.mark.parametrize("template", TEMPLATES)
def test_any_reply_is_an_answer_that_can_be_sent_back(tmp_path, template):
    write_text_only(tmp_path, TEMPLATES[template])
    chat, outcomes = LocalChat(tmp_path), Counter()
    call = chat.format.tools.write([("time", {"city": "Rome"})])
    pieces = st.sampled_from([call, *FRAGMENTS]).map(chat.encode)
    replies = st.lists(pieces | st.lists(st.integers(1, 274), max_size=3), max_size=14)

    @fuzzing(10 * LONG_RUN or 30)
    @given(
        replies,
        st.sampled_from(["stop", "length"]),
        st.lists(st.sampled_from(FRAGMENTS), max_size=2),
    )
    def check(reply, finish, stops):
        tokens = [token for piece in reply for token in piece] + [0] * (finish == "stop")
        _, message = chat.reply([user("Hi")], tokens, finish, tools=TOOLS, stop=stops)
        following = results(message) if message.get("tool_calls") else [user("And?")]
        assert chat.prompt([user("Hi"), json.loads(json.dumps(message)), *following], tools=TOOLS)
        outcomes["calls" if message.get("tool_calls") else "text"] += 1

    check()
    print("replies under", template, dict(outcomes))
