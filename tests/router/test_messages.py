"""Anthropic's Messages API over real processes, judged by the anthropic client and its types."""

import json
import re

import anthropic
import pydantic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent

from tests.support.chat_models import TEMPLATES, TOOLS, closed_object, cued, user, write_text_only
from tests.support.turns import LocalChat, ask
from warmturn.router.api.answer import json_pieces
from warmturn.router.api.anthropic.messages import MessagesJob
from warmturn.router.api.anthropic.schemas import MessagesBody

ASK = [user("Weather?")]
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
OWN_TOOLS = [
    {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
    for f in (tool["function"] for tool in TOOLS)
]


def client_of(api, key="none"):
    return anthropic.Anthropic(base_url=api.url, api_key=key, max_retries=0)


def options(api, cue, messages=ASK, extra=(), **fields):
    given = {"model": api.model, "max_tokens": 50, "messages": messages}
    return given | {"extra_body": cued(cue) | dict(extra)} | fields


def create(api, cue, *arguments, **fields):
    return client_of(api).messages.create(**options(api, cue, *arguments, **fields))


def stream(api, cue, *arguments, **fields):
    with client_of(api).messages.stream(**options(api, cue, *arguments, **fields)) as events:
        return events.get_final_message()


def as_input(message):
    return {"role": "assistant", "content": message.content}


def results_for(message):
    calls = [block for block in message.content if block.type == "tool_use"]
    return [{"type": "tool_result", "tool_use_id": call.id, "content": "21"} for call in calls]


def assert_reuses(later, earlier):
    used = earlier.usage
    total = used.input_tokens + used.cache_read_input_tokens + used.output_tokens
    assert later.usage.cache_read_input_tokens >= total - 1


@pytest.fixture
def prompt_of(tmp_path):
    write_text_only(tmp_path, TEMPLATES["thinking"])
    chat = LocalChat(tmp_path)

    def prompt_of(messages, **fields):
        body = {"messages": messages, "max_tokens": 1} | fields
        (prompt,) = chat.create(MessagesJob, MessagesBody, body, 9999).prompts
        return chat.model.tokenizer.decode(prompt.tokens, False)

    return prompt_of


@pytest.mark.parametrize(
    ("cue", "fields", "kinds", "reason"),
    [
        ("=", {}, ["text"], "end_turn"),
        ("#", {}, [], "end_turn"),
        ("=", {"stop_sequences": ["x", "nny"]}, ["text"], "stop_sequence"),
        ("=", {"max_tokens": 2}, ["text"], "max_tokens"),
        ("=", {"max_tokens": 0}, [], "max_tokens"),
        ("T", {}, ["thinking", "text"], "end_turn"),
        (
            "T",
            {"thinking": {"type": "adaptive", "display": "omitted"}},
            ["thinking", "text"],
            "end_turn",
        ),
        ("H", {}, ["text", "tool_use", "tool_use"], "tool_use"),
    ],
)
def test_streamed_equals_whole_and_is_reused_when_sent_back(speaker, cue, fields, kinds, reason):
    api, fields = speaker("thinking"), fields | {"tools": OWN_TOOLS}
    whole, streamed = create(api, cue, **fields), stream(api, cue, **fields)
    Message.model_validate(whole.to_dict())
    assert ([block.type for block in whole.content], whole.stop_reason) == (kinds, reason)
    assert whole.stop_sequence == ("nny" if reason == "stop_sequence" else None)

    def essence(message):
        blocks = [{k: v for k, v in b.to_dict().items() if k != "id"} for b in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert essence(streamed) == essence(whole)
    if reason != "stop_sequence":
        history = [*ASK, as_input(streamed), user(results_for(streamed) or "So?")]
        assert_reuses(create(api, cue, history, **fields), streamed)


def test_the_events_are_anthropics(speaker):
    body = {"messages": ASK, "max_tokens": 50, "stream": True, "tools": OWN_TOOLS} | cued("H")
    _, headers, text = speaker("thinking").call("/v1/messages?beta=true", body)
    kinds = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        kinds.append(EVENT.validate_json(data.removeprefix("data: ")).type)
        assert name == f"event: {kinds[-1]}"
    block = ["content_block_start", "content_block_stop"]
    assert [kind for kind in kinds if kind != "content_block_delta"] == [
        *["message_start", *block * 3, "message_delta", "message_stop"]
    ]
    assert headers["request-id"].startswith("msg_")


def test_a_hidden_thought_is_not_shown_but_comes_back(speaker, prompt_of):
    reply = create(speaker("thinking"), "T", thinking={"type": "adaptive", "display": "omitted"})
    assert (reply.content[0].thinking, reply.content[1].text) == ("", "Yes, indeed.")
    assert reply.usage.output_tokens_details.thinking_tokens == 3
    sent_back = {"role": "assistant", "content": reply.to_dict()["content"]}
    assert "<think>They ask.</think>" in prompt_of([*ASK, sent_back, user("So?")])


def test_claude_codes_tool_loop_stays_warm_and_pinned(speaker):
    api, messages, replies = speaker("thinking"), [user("Weather?")], []
    messages.append({"role": "system", "content": [{"type": "text", "text": "The date."}]})
    extra = {"context_management": {"edits": []}, "metadata": {"user_id": "a"}, "unknown": 1}
    hits = api.workers()[0]["pins"]["hit"]
    for turn, cue in enumerate("HH"):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={turn};"},
            {"type": "text", "text": "You are an agent.", "cache_control": {"type": "ephemeral"}},
        ]
        fields = {"system": system, "tools": OWN_TOOLS, "output_config": {"effort": "high"}}
        replies.append(stream(api, cue, messages, extra, **fields))
        reminder = {"type": "text", "text": "<system-reminder>Be brief.</system-reminder>"}
        messages += [as_input(replies[-1]), user([*results_for(replies[-1]), reminder])]
    assert replies[1].content[0].text == "It is sunny today."  # the reminder made no user's turn
    assert_reuses(replies[1], replies[0])
    assert api.workers()[0]["pins"]["hit"] == hits + 1


def test_a_conversation_can_go_on_through_chat(speaker):
    api = speaker("thinking")
    first = create(api, "=", [user("Both APIs?")])
    reply = {"role": "assistant", "content": first.content[0].text}
    later = ask(api, [user("Both APIs?"), reply, user("More")], **cued("="))
    used = first.usage
    assert (
        later["cached"] >= used.input_tokens + used.cache_read_input_tokens + used.output_tokens - 1
    )


def test_count_tokens_is_the_prompts_length(speaker):
    api, fields = speaker("thinking"), {"system": "Be brief.", "tools": OWN_TOOLS}
    asked = options(api, "=", **fields)
    del asked["max_tokens"]
    used = create(api, "=", **fields).usage
    counted = client_of(api).messages.count_tokens(**asked).input_tokens
    assert counted == used.input_tokens + used.cache_read_input_tokens
    asked["messages"] = [user("a" * 5000)]
    assert client_of(api).messages.count_tokens(**asked).input_tokens > 5000


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "tool", "name": "time"}, ["time"]),
        ({"type": "any", "disable_parallel_tool_use": True}, None),
        ({"type": "none"}, []),
    ],
)
def test_tool_choice(speaker, choice, names):
    reply = create(speaker("hermes"), "=", tools=OWN_TOOLS, tool_choice=choice, max_tokens=200)
    calls = [block for block in reply.content if block.type == "tool_use"]
    assert [call.name for call in calls] == names if names is not None else len(calls) == 1
    assert all(call.input["city"] in ("Oslo", "Rome") for call in calls)


def test_structured_output(speaker):
    format = {"type": "json_schema", "schema": closed_object(answer={"const": 4})}
    reply = create(speaker("hermes"), "=", output_config={"format": format})
    assert json.loads(reply.content[0].text) == {"answer": 4}


def test_a_last_assistant_message_is_continued(prompt_of):
    assert prompt_of([*ASK, {"role": "assistant", "content": "It"}]).endswith("<|assistant|>It")
    assert prompt_of([*ASK, {"role": "assistant", "content": []}]) == prompt_of(ASK)


def test_the_model_sees_every_kind_of_block(prompt_of):
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    found = {"type": "web_search_result", "title": "w8", "encrypted_content": "AAAA"}
    text = prompt_of(
        [
            user([{"type": "document", "title": "w1", "source": {"type": "text", "data": "w2"}}]),
            user(
                [
                    {
                        "type": "search_result",
                        "source": "w3",
                        "content": [{"type": "text", "text": "w4"}],
                    }
                ]
            ),
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "AAAA"}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "server_tool_use", "name": "web_search", "input": {"query": "w5"}},
                    {"type": "web_search_tool_result", "content": [found | {"title": "w6"}]},
                    {"type": "tool_use", "id": "a", "name": "time", "input": {"city": "w7"}},
                ],
            },
            user(
                [
                    {
                        "type": "tool_result",
                        "tool_use_id": "a",
                        "is_error": True,
                        "content": [image],
                    },
                    {"type": "text", "text": "w8"},
                ]
            ),
        ],
        tools=[*OWN_TOOLS, {"type": "web_search_20250305", "name": "hosted"}],
    )
    assert sorted(words := [f"w{n}" for n in range(1, 9)], key=text.index) == words
    assert "<|tool|>Error: [An image was left out here" in text
    assert "AAAA" not in text
    assert "hosted" not in text


def test_a_deferred_tool_is_described_where_it_is_loaded(prompt_of):
    tools = [OWN_TOOLS[0], OWN_TOOLS[1] | {"defer_loading": True}]
    search = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}],
    }
    loaded = [{"type": "tool_reference", "tool_name": "time"}]
    result = user([{"type": "tool_result", "tool_use_id": "a", "content": loaded}])
    first, second = prompt_of(ASK, tools=tools), prompt_of([*ASK, search, result], tools=tools)
    assert second.startswith(first)
    assert ("Finds the time" in first, "Finds the time" in second) == (False, True)


@pytest.mark.parametrize("arguments", ['"a text"', '{"a": oops}'])
def test_arguments_that_are_no_object_are_wrapped(tmp_path, arguments):
    write_text_only(tmp_path, TEMPLATES["hermes"])
    chat = LocalChat(tmp_path)
    job = chat.create(
        MessagesJob, MessagesBody, {"messages": ASK, "max_tokens": 99, "tools": OWN_TOOLS}
    )
    tokens = chat.encode(f'<tool_call>{{"name": "time", "arguments": {arguments}}}<|end|>')
    whole = job.whole([job.prompts[0].choices[0].add(tokens, [], "stop")])
    (block,) = json.loads(b"".join(json_pieces(whole)))["content"]
    assert block["input"] == {"INVALID_JSON": arguments.strip('"')}
    turn = job.prompts[0]
    chat.records.update(turn.end_turn(turn.choices[0]).records)
    result = {"type": "tool_result", "tool_use_id": block["id"]}
    messages = [*ASK, {"role": "assistant", "content": [block]}, user([result])]
    body = {"messages": messages, "max_tokens": 9, "tools": OWN_TOOLS}
    seen = turn.tokens + tokens[:-1]
    assert chat.create(MessagesJob, MessagesBody, body).prompts[0].tokens[: len(seen)] == seen


@pytest.mark.parametrize("streamed", [False, True])
def test_the_tool_runner_gives_up_its_thread_and_stays_warm(speaker, streamed):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Finds the weather."""
        return "21"

    @anthropic.beta_tool
    def time(city: str = "") -> str:
        """Finds the time."""
        return "Noon"

    api = speaker("hermes")
    runner = client_of(api).beta.messages.tool_runner(
        **options(api, "H"), tools=[weather, time], max_iterations=2, stream=streamed
    )
    first, second = (turn.get_final_message() if streamed else turn for turn in runner)
    assert_reuses(second, first)


def test_a_reply_that_fills_the_context_says_so(speaker):
    reply = create(speaker("hermes"), "=", [user("a" * 2042)], max_tokens=1000)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("model_context_window_exceeded", 2)


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        (
            {"messages": [user("a" * 3000)]},
            anthropic.BadRequestError,
            "^prompt is too long: 3005 tokens > 2048 maximum$",
        ),
        (
            {"messages": [user("a" * 99999)]},
            anthropic.BadRequestError,
            "^prompt is too long: at least 2049 tokens > 2048",
        ),
        (
            {"messages": [user([{"type": "image"}])]},
            anthropic.BadRequestError,
            r"messages\[0\].content\[0\].type",
        ),
        ({"messages": [user([{"type": "text"}])]}, anthropic.BadRequestError, r"content\[0\].text"),
        (
            {"messages": [user([{"type": "tool_result", "tool_use_id": "a"}])]},
            anthropic.BadRequestError,
            "tool_use_id",
        ),
        ({"tools": TOOLS}, anthropic.BadRequestError, r"tools\[0\].type"),
        ({"tools": [{"name": "a"}]}, anthropic.BadRequestError, r"tools\[0\].input_schema"),
        (
            {"tool_choice": {"type": "tool", "name": "a"}},
            anthropic.BadRequestError,
            "tool_choice.name",
        ),
        ({"model": "another"}, anthropic.NotFoundError, "'another' does not exist"),
    ],
)
def test_errors_are_anthropics(speaker, fields, error, words):
    api = speaker("hermes")
    with pytest.raises(error) as raised:
        client_of(api).messages.create(**options(api, "=") | fields, stream=True)
    body = raised.value.body
    kind = "not_found_error" if error is anthropic.NotFoundError else "invalid_request_error"
    assert (body["type"], body["error"]["type"], body["request_id"]) == (
        "error",
        kind,
        raised.value.request_id,
    )
    assert re.search(words, body["error"]["message"])


def test_keys_names_and_origins(speaker):
    flags = (
        "--api-key=key",
        "--served-model-name",
        "local",
        "claude-x",
        "--allowed-origins=http://a.test",
    )
    api = speaker("hermes", flags=flags, key="key")
    client = client_of(api, "key")
    listed = [ModelInfo.model_validate(model.to_dict()).id for model in client.models.list()]
    assert listed == [model.id for model in api.client.models.list()] == ["local", "claude-x"]
    assert client.messages.create(**options(api, "=", model="claude-x")).model == "claude-x"
    both = {"extra_headers": {"authorization": "Bearer key"}}
    assert client_of(api, "wrong").models.retrieve("local", **both).type == "model"
    with pytest.raises(anthropic.AuthenticationError) as raised:
        client_of(api, "wrong").messages.create(**options(api, "="))
    assert raised.value.body["error"]["type"] == "authentication_error"

    def preflight(api, origin):
        asked = {"origin": origin, "access-control-request-method": "POST"}
        asked["access-control-request-headers"] = "x-api-key, authorization"
        status, headers, _ = api.call(
            "/v1/messages", method="OPTIONS", authorize=False, headers=asked
        )
        return status, headers["access-control-allow-origin"]

    assert preflight(api, "http://a.test") == (200, "http://a.test")
    assert preflight(api, "http://b.test") == (400, None)
    assert preflight(speaker("hermes"), "http://a.test") == (405, None)
