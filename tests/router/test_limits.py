"""Each stated limit admits its own value, and refuses one more by name."""

import http.client
import json
import re
from functools import reduce
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.chat_models import TEMPLATES, tool, user, write_text_only
from tests.support.turns import LocalChat, refusal
from warmturn.common.errors import RequestError
from warmturn.router import limits
from warmturn.router.api.prompts import encode_prompt
from warmturn.router.text.tokenizer import Tokenizer

CHAT, RESPONSES, COMPLETIONS = "/v1/chat/completions", "/v1/responses", "/v1/completions"
ROUTES = [CHAT, RESPONSES, COMPLETIONS, "/tokenize", "/detokenize"]
BASE = {"messages": [user("Hi")], "max_completion_tokens": 1}
BASES = {
    CHAT: BASE,
    "/tokenize": BASE,
    RESPONSES: {"input": "Hi", "max_output_tokens": 1},
    COMPLETIONS: {"prompt": "a", "max_tokens": 1},
    "/detokenize": {"tokens": []},
}
CALL = {"function": {"name": "f"}}


@pytest.fixture(scope="module")
def api(speaker):
    return speaker("hermes")


def nested(levels):
    return reduce(lambda inner, _: {"a": inner}, range(levels - 1), {})


def of_bytes(size):
    return {"title": "a" * (size - len('{"title":""}'))}


def flat_tools(count):
    return [{"type": "function", "name": f"f{number}"} for number in range(count)]


def answer(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


SHORT, SCHEMA, DEPTH = limits.MAX_SHORT_STRING, limits.MAX_SCHEMA_BYTES, limits.MAX_SCHEMA_DEPTH
PARAMETERS = "tools[0].function.parameters"
CASES = [
    *((path, "x", limits.MAX_BODY_DEPTH, lambda n: {"x": nested(n - 1)}) for path in ROUTES),
    (
        CHAT,
        "messages[0].tool_calls",
        limits.MAX_CALLS,
        lambda n: {"messages": [{"role": "assistant", "tool_calls": [CALL] * n}]},
    ),
    (
        CHAT,
        "tools",
        limits.MAX_TOOLS,
        lambda n: {"tools": [{"function": f} for f in flat_tools(n)]},
    ),
    (RESPONSES, "tools", limits.MAX_TOOLS, lambda n: {"tools": flat_tools(n)}),
    (RESPONSES, "input", limits.MAX_MESSAGES, lambda n: {"input": [{"type": "reasoning"}] * n}),
    (CHAT, PARAMETERS, SCHEMA, lambda n: {"tools": [tool("f", parameters=of_bytes(n))]}),
    (CHAT, PARAMETERS, DEPTH, lambda n: {"tools": [tool("f", parameters=nested(n))]}),
    (CHAT, "response_format.json_schema.schema", SCHEMA, lambda n: answer(of_bytes(n))),
    (
        RESPONSES,
        "text.format.schema",
        DEPTH,
        lambda n: {"text": {"format": {"type": "json_schema", "schema": nested(n)}}},
    ),
    ("/tokenize", "chat_template_kwargs", DEPTH, lambda n: {"chat_template_kwargs": nested(n)}),
    (CHAT, "n", limits.MAX_CHOICES, lambda n: {"n": n}),
    (COMPLETIONS, "n", limits.MAX_CHOICES, lambda n: {"n": n}),
    (COMPLETIONS, "prompt", limits.MAX_PROMPTS, lambda n: {"prompt": [""] * n}),
    (COMPLETIONS, "logprobs", limits.MAX_LOGPROBS, lambda n: {"logprobs": n}),
    *((path, "stop", limits.MAX_STOPS, lambda n: {"stop": ["a"] * n}) for path in ROUTES[:3]),
    (CHAT, "stop[0]", SHORT, lambda n: {"stop": "a" * n}),
    (CHAT, "stop_token_ids", limits.MAX_STOP_TOKENS, lambda n: {"stop_token_ids": [1] * n}),
    (CHAT, "logit_bias", limits.MAX_BIASES, lambda n: {"logit_bias": dict.fromkeys(range(n), 0)}),
    (CHAT, "cache_salt", SHORT, lambda n: {"cache_salt": "a" * n}),
    (
        RESPONSES,
        "metadata",
        limits.MAX_METADATA,
        lambda n: {"metadata": dict.fromkeys(range(n), "")},
    ),
    (RESPONSES, "metadata.a", SHORT, lambda n: {"metadata": {"a": "a" * n}}),
]


def assert_names(error, param, limit, code="limit_exceeded"):
    assert (error["type"], error["code"], error["param"]) == ("invalid_request_error", code, param)
    assert (
        f"{repr(param) if param else 'the body'} exceeds the limit of {limit:,} "
        in error["message"]
    )


@pytest.mark.parametrize(("path", "param", "limit", "fields"), CASES)
def test_a_limit_is_exact(api, path, param, limit, fields):
    status, _, text = api.call(path, BASES[path] | fields(limit))
    assert status == 200 or (status == 400 and "limit_exceeded" not in text), text
    assert_names(refusal(api, path, BASES[path] | fields(limit + 1)), param, limit)


MANY_ARRAYS = [[]] * limits.MAX_JSON_CONTAINERS
LARGE_CASES = [
    # The limit comes before the faults of the items.
    *(
        (path, "messages", limits.MAX_MESSAGES, lambda n: {"messages": [0] * n})
        for path in (CHAT, "/tokenize")
    ),
    (CHAT, "tools", limits.MAX_TOOLS_BYTES, lambda n: {"tools": [tool("f", description="a" * n)]}),
    ("/detokenize", None, limits.MAX_JSON_VALUES, lambda n: {"tokens": [0] * n}),
    (CHAT, None, limits.MAX_JSON_CONTAINERS, lambda n: {"x": MANY_ARRAYS}),
    (
        CHAT,
        "messages",
        limits.MAX_JSON_CONTAINERS,
        lambda n: {
            "messages": [
                {
                    "role": "assistant",
                    "tool_calls": [
                        {"function": {"name": "f", "arguments": json.dumps(MANY_ARRAYS)}}
                    ],
                }
            ]
        },
    ),
    (
        COMPLETIONS,
        "prompt",
        limits.MAX_REQUEST_TOKENS,
        lambda n: {"prompt": ["a" * 2000] * 8, "n": 128, "echo": True},
    ),
    (
        COMPLETIONS,
        "logit_bias",
        limits.MAX_BATCH_BIASES,
        lambda n: {"prompt": ["a"] * 1024, "logit_bias": dict.fromkeys(range(1025), 0)},
    ),
]


@pytest.mark.parametrize(("path", "param", "limit", "fields"), LARGE_CASES)
def test_a_large_limit_is_named(api, path, param, limit, fields):
    assert_names(refusal(api, path, BASES[path] | fields(limit + 1)), param, limit)


@pytest.mark.parametrize(
    ("path", "param"),
    [(CHAT, "messages"), (RESPONSES, "input"), (COMPLETIONS, "prompt"), ("/tokenize", "prompt")],
)
def test_too_much_text_is_over_the_context(api, path, param):
    text = "a" * (limits.MAX_TEXT_CHARACTERS + 1)
    error = refusal(api, path, {param: [user(text)] if path == CHAT else text})
    assert_names(error, param, limits.MAX_TEXT_CHARACTERS, "context_length_exceeded")


def test_nesting_beyond_the_parsers_own_limit(api):
    error = refusal(api, CHAT, b'{"x":' + b"[" * 5000 + b"]" * 5000 + b"}")
    assert_names(error, None, limits.MAX_BODY_DEPTH)


def too_large(connection):
    with connection.getresponse() as response:
        error = json.load(response)["error"]
    connection.close()
    assert (response.status, error["code"]) == (413, "body_too_large")
    return error["message"]


@pytest.mark.parametrize("path", ROUTES)
def test_a_declared_length_is_refused_before_any_of_the_body(api, path):
    connection = http.client.HTTPConnection(api.url.removeprefix("http://"))
    connection.request("POST", path, headers={"content-length": limits.MAX_BODY_BYTES + 1})
    assert "32 MiB" in too_large(connection)


def test_a_body_of_undeclared_length_is_counted(api):
    connection = http.client.HTTPConnection(api.url.removeprefix("http://"))
    connection.request("POST", CHAT, iter([b" " * limits.MAX_BODY_BYTES, b" "]))
    assert "32 MiB" in too_large(connection)


@pytest.mark.parametrize("as_chat", [True, False])
def test_what_cannot_fit_is_not_tokenized_to_its_end(tmp_path, monkeypatch, as_chat):
    write_text_only(tmp_path, TEMPLATES["hermes"])
    chat, read, encode = LocalChat(tmp_path), [], Tokenizer.encode

    def prepare(text):
        if as_chat:
            return chat.job([user(text)], limit=40_000, max_tokens=1).prompts[0].tokens
        return encode_prompt(chat.model, text, False, 40_000)

    monkeypatch.setattr(Tokenizer, "encode", lambda *a: read.append(len(a[1])) or encode(*a))
    with pytest.raises(RequestError, match="context length is 40000") as raised:
        prepare("a" * 2_000_000)
    assert raised.value.code == "context_length_exceeded"
    assert 40_000 < sum(read) < 80_000


def test_a_long_text_of_few_tokens_fits(tmp_path):
    write_text_only(tmp_path, "", added=[" " * 100])
    assert len(encode_prompt(LocalChat(tmp_path).model, " " * 300_000, False, 3000)) == 3000


strings = st.text('a"\\[{,:', max_size=4)
values = st.recursive(
    strings, lambda inner: st.lists(inner) | st.dictionaries(strings, inner), max_leaves=6
)


def containers_in(value):
    items = value.values() if isinstance(value, dict) else value
    return 0 if isinstance(value, str) else 1 + sum(map(containers_in, items))


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(values, st.integers(1, 7))
def test_brackets_in_strings_are_not_counted_wherever_a_slice_ends(value, slice_bytes):
    text = json.dumps(value).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "_SLICE_BYTES", slice_bytes)
        patch.setattr(limits, "MAX_JSON_CONTAINERS", containers_in(value))
        limits.check_value_counts([text], None)
        with pytest.raises(RequestError):
            limits.check_value_counts([text + b"["], None)


def test_the_manual_states_every_limit():
    manual = Path(__file__).parents[2].joinpath("docs/api.md").read_text()
    table = re.search(r"## Limits\n(.*?)\n## ", manual, re.DOTALL)[1]
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            spellings = (f"| {value:,}", f"| {value / 2**20:g} MiB", f"| {value / 2**10:g} KiB")
            assert any(spelling in table for spelling in spellings), name
