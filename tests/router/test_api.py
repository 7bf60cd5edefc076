"""The API over real processes, with a model whose words are known."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.checkpoints import EOS, WORDS, encode, write_scripted
from tests.support.servers import serve

HELLO = [{"role": "user", "content": "Hi"}]
LIST = " apples pears END OF LIST figs"
KEY = "sesame"


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    apples, pears, end, of, list_, figs = (
        encode(word)[0] for word in (" apples", " pears", "END", " OF", " LIST", " figs")
    )
    scripts = [  # the prompt's last token picks one
        [*encode("<|assistant|>"), apples, pears, *encode(" "), end, of, list_, figs],
        encode("!猫🙂"),
        encode("?abcEN"),
        encode("xyzx"),
    ]
    folder = write_scripted(tmp_path_factory.mktemp("scripted"), scripts)
    flags = ["--served-model-name", "org/scripted", "--max-model-len", 512, "--api-key", KEY]
    with serve(folder, *flags) as server:
        api = server.api(KEY)
        yield api
        api.wait_idle()


def chat(api, messages=HELLO, **fields):
    return api.client.chat.completions.create(model=api.model, messages=messages, **fields)


def events(api, path, body):
    status, headers, text = api.call(path, body | {"stream": True})
    assert (status, headers.get_content_type()) == (200, "text/event-stream")
    *chunks, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def both_ways(api, opening="", **fields):
    """A chat answer, which must be the same streamed and whole."""
    body = {"messages": HELLO, "chat_template_kwargs": {"opening": opening}} | fields
    whole = api.json("/v1/chat/completions", body)
    chunks = events(api, "/v1/chat/completions", body | {"stream_options": {"include_usage": True}})
    choices = [chunk["choices"][0] for chunk in chunks[:-1]]
    text, finish = whole["choices"][0]["message"]["content"], whole["choices"][0]["finish_reason"]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == text
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + [finish]
    assert chunks[-1]["usage"]["completion_tokens"] == whole["usage"]["completion_tokens"]
    return text, finish, whole["usage"]["completion_tokens"]


def test_a_whole_answer(api):
    response = api.client.chat.completions.with_raw_response.create(
        model=api.model, messages=[{"role": "user", "content": "A first turn"}]
    )
    answer = openai.types.chat.ChatCompletion.model_validate_json(response.text)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (LIST, "stop")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (15, 8)
    assert response.headers["x-warmturn-route"] == "remote"
    assert response.headers["x-warmturn-decode"] == api.workers("decode")[0]["id"]


def test_the_openai_stream_helper_rebuilds_every_choice(api):
    options = {"model": api.model, "messages": HELLO, "n": 2, "logprobs": True, "top_logprobs": 2}
    with api.client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    whole = api.client.chat.completions.create(**options)
    assert [choice.message.content for choice in streamed.choices] == [LIST, LIST]
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert ours.logprobs.content == theirs.logprobs.content
        assert [len(entry.top_logprobs) for entry in ours.logprobs.content] == [2] * 8


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_usage_is_streamed_only_when_asked(api, path):
    body = {"messages": HELLO, "prompt": "!"}
    assert all(chunk["choices"] and "usage" not in chunk for chunk in events(api, path, body))
    *chunks, last = events(api, path, body | {"stream_options": {"include_usage": True}})
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 8)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop": ["END OF LIST"]}, (" apples pears ", "stop", 6)),
        ({"stop": "ear"}, (" apples p", "stop", 2)),
        ({"stop": ["END OF TIME", ""]}, (LIST, "stop", 8)),
        ({"stop": "END OF LIST", "max_tokens": 5}, (" apples pears END OF", "length", 5)),
        ({"stop": "END OF LIST", "opening": "?"}, ("abcEN", "stop", 6)),
        ({"stop": " OF", "include_stop_str_in_output": True}, (" apples pears END OF", "stop", 5)),
        ({"stop": "y", "opening": "x", "min_tokens": 3}, ("yzx", "stop", 4)),
        ({"stop_token_ids": encode("END")}, (" apples pears ", "stop", 4)),
        ({"max_tokens": 9, "max_completion_tokens": 2}, (" apples pears", "length", 2)),
        ({"ignore_eos": True, "max_tokens": 10}, (LIST, "length", 10)),
        (
            {"logit_bias": {encode(" plums")[0]: 100}, "max_tokens": 2},
            (" plums plums", "length", 2),
        ),
        ({"opening": "!"}, ("猫🙂", "stop", 8)),
        ({"opening": "!", "max_tokens": 5}, ("猫\ufffd", "length", 5)),
        ({"opening": "x"}, (("yzx" * 200)[:506], "length", 506)),
    ],
)
def test_where_an_answer_ends(api, fields, expected):
    assert both_ways(api, **fields) == expected


def test_a_held_token_is_flushed_at_the_end_token(api):
    fields = {"stop": "END OF LIST", "logit_bias": {encode(" OF")[0]: -100}}
    assert both_ways(api, **fields) == (" apples pears END", "stop", 5)


def test_min_tokens_holds_back_the_end_token(api):
    tokens = api.complete("#", ignore_eos=False, min_tokens=4, max_tokens=50)["tokens"]
    assert tokens.index(EOS) >= 4


def test_logprob_bytes_spell_characters_that_span_tokens(api):
    answer = chat(api, logprobs=True, extra_body={"chat_template_kwargs": {"opening": "!"}})
    entries = answer.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries[:-1]).decode() == "猫🙂"
    assert entries[0].token == "bytes:\\xe7"


def test_equivalent_messages_give_the_same_prompt(api):
    def tokens(*messages):
        return api.json("/tokenize", {"messages": messages})["tokens"]

    ours = chat(api, stop=" apples").choices[0].message.model_dump()
    forms = [{"content": None}, {}, {"content": ""}, {"content": []}, {"tool_calls": []}, ours]
    prompts = [tokens(*HELLO, {"role": "assistant"} | form, *HELLO) for form in forms]
    assert (
        prompts
        == [encode("<|user|>Hi<|end|><|assistant|><|end|><|user|>Hi<|end|><|assistant|>")] * 6
    )
    assert chat(api, [*HELLO, ours, *HELLO]).usage.prompt_tokens == len(prompts[0])
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert tokens({"role": "developer", "content": parts}) == tokens(
        {"role": "system", "content": "a\nb"}
    )


def test_unknown_fields_and_nulls_are_ignored(api):
    optional = "n stop temperature max_tokens stream_options tools logit_bias seed response_format"
    fields = dict.fromkeys(optional.split()) | {"made_up": {"a": 1}, "user": "u", "tools": []}
    assert both_ways(api, **fields) == (LIST, "stop", 8)


def test_n_choices_are_independent_and_share_one_prompt(api):
    api.wait_idle()
    before, prompt = api.total("tokens_computed"), "n" * 70
    # With the end token ruled out, this model's next token is a fair draw.
    fields = {"n": 3, "temperature": 1, "seed": 5, "max_tokens": 6, "logit_bias": {EOS: -100}}
    answer = api.complete(prompt, **fields)
    assert [choice["index"] for choice in answer["choices"]] == [0, 1, 2]
    assert len({tuple(choice["token_ids"]) for choice in answer["choices"]}) == 3
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (70, 18)
    assert api.total("tokens_computed") - before == 69 + 18
    with ThreadPoolExecutor(4) as pool:
        seeds = [5, 5, 6, None]
        same, again, other, unseeded = pool.map(
            lambda s: api.complete(prompt, **fields | {"seed": s}), seeds
        )
    assert answer["choices"] == same["choices"] == again["choices"] != other["choices"]
    assert unseeded["choices"] != api.complete(prompt, **fields | {"seed": None})["choices"]


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [
        ("!", ["猫🙂"]),
        (encode("!"), ["猫🙂"]),
        (["?", "!"], ["abcEN", "猫🙂"]),
        ([encode("?"), encode("!")], ["abcEN", "猫🙂"]),
        ("x", ["yzxyzxyzxyzxyzxy"]),
    ],
)
def test_prompt_forms(api, prompt, texts):
    answer = api.client.completions.create(model=api.model, prompt=prompt, n=2)
    expected = list(enumerate(text for text in texts for _ in range(2)))
    assert [(choice.index, choice.text) for choice in answer.choices] == expected
    assert answer.usage.prompt_tokens == len(texts)


def test_echo_with_logprobs(api):
    body = {"prompt": "Q?a", "echo": True, "logprobs": 1, "max_tokens": 2, "n": 2}
    first, second = api.json("/v1/completions", body)["choices"]
    logprobs = first["logprobs"]
    assert (first["text"], logprobs["tokens"]) == ("Q?abc", list("Q?abc"))
    assert logprobs["text_offset"] == [0, 1, 2, 3, 4]
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][1] < -10 < -0.01 < min(logprobs["token_logprobs"][2:])
    assert list(logprobs["top_logprobs"][1]) == ["<|end|>", "?"]
    assert second["logprobs"] == logprobs

    chunks = [chunk["choices"][0] for chunk in events(api, "/v1/completions", body | {"n": 1})]
    assert "".join(chunk["text"] for chunk in chunks) == "Q?abc"
    for key, values in logprobs.items():
        assert [value for chunk in chunks for value in chunk["logprobs"][key]] == values

    (scored,) = api.json("/v1/completions", body | {"n": 1, "max_tokens": 0})["choices"]
    assert scored["logprobs"]["token_logprobs"] == logprobs["token_logprobs"][:3]
    assert (scored["text"], scored["finish_reason"]) == ("Q?a", "length")


def test_tokenize_and_detokenize(api):
    text = f"<|user|>猫{WORDS[3]}"
    tokenized = api.json("/tokenize", {"model": api.model, "prompt": text})
    assert (tokenized["tokens"], tokenized["count"]) == (encode(text), 5)
    assert api.json("/detokenize", {"tokens": tokenized["tokens"]}) == {"prompt": text}


def test_models_probes_and_status(api):
    assert api.client.models.retrieve("org/scripted").max_model_len == 512
    assert [api.call(path, authorize=False)[0] for path in ("/health", "/ready")] == [200, 200]
    workers = api.workers()
    assert [(w["role"], w["state"], w["backend"]) for w in workers] == [
        ("prefill", "ready", "cpu"),
        ("decode", "ready", "cpu"),
    ]
    assert workers[0]["pid"] != workers[1]["pid"]
    assert set(workers[0]["kv"]) == {"total", "free", "in_use", "cached", "pinned", "held"}


def error_of(response, status):
    assert (response[0], response[1].get_content_type()) == (status, "application/json")
    error = json.loads(response[2])["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


CHAT_ERRORS = [
    ({"max_tokens": -1}, "max_tokens"),
    ({"max_completion_tokens": 0}, "max_completion_tokens"),
    ({"max_tokens": 10**30}, "max_tokens"),
    ({"max_tokens": "9"}, "max_tokens"),
    ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": ["Hi"]}, "messages[0]"),
    ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
    ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].tool_call_id"),
    (user(None), "messages[0].content"),
    (user(5), "messages[0].content"),
    (user([{"type": "text"}]), "messages[0].content[0]"),
    (user([{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages[0].content[0].type"),
    (user("boom"), "messages"),
    ({"temperature": -1}, "temperature"),
    ({"top_p": 1.5}, "top_p"),
    ({"top_k": -2}, "top_k"),
    ({"min_p": 2}, "min_p"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"presence_penalty": 3}, "presence_penalty"),
    ({"n": 0}, "n"),
    ({"guided_json": 5}, "guided_json"),
    ({"continue_final_message": True}, "continue_final_message"),
    ({"n": True}, "n"),
    ({"stop": [1]}, "stop[0]"),
    ({"stop_token_ids": [275]}, "stop_token_ids"),
    ({"logit_bias": {"275": 1}}, "logit_bias"),
    ({"logit_bias": {"cat": 1}}, "logit_bias"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage"),
]
OTHER_ERRORS = [
    ("/v1/completions", {}, "prompt"),
    *(
        ("/v1/completions", {"prompt": p}, "prompt")
        for p in ("", [], [[]], [-1], [275], [1, "a"], 5)
    ),
    ("/v1/completions", {"prompt": "a", "max_tokens": 0}, "max_tokens"),
    ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
    ("/v1/completions", {"prompt": "a", "best_of": 3}, "best_of"),
    (
        "/v1/completions",
        {"prompt": "a", "response_format": {"type": "yaml"}},
        "response_format.type",
    ),
    ("/v1/responses", {"input": "a", "max_tokens": 5}, "max_tokens"),
    (
        "/v1/responses",
        {"input": "a", "response_format": {"type": "json_object"}},
        "response_format",
    ),
    ("/tokenize", {}, "prompt"),
    ("/detokenize", {"tokens": [2**40]}, "tokens"),
]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [("/v1/chat/completions", user("Hi") | body, param) for body, param in CHAT_ERRORS]
    + OTHER_ERRORS,
)
def test_bad_input_names_its_field(api, path, body, param):
    error = error_of(api.call(path, body), 400)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)


@pytest.mark.parametrize(
    "body", [b'{"messages": [{"ro', b"", b"[]", b"\xff", b'{"prompt": "\\ud800', b"[" * 100]
)
def test_a_body_that_is_not_a_json_object(api, body):
    assert error_of(api.call("/v1/completions", body), 400)["code"] == "invalid_json"


@pytest.mark.parametrize("fields", [user("a" * 509), user("a" * 500) | {"min_tokens": 10}])
def test_too_long_is_refused_before_any_stream_header(api, fields):
    error = error_of(api.call("/v1/chat/completions", fields | {"stream": True}), 400)
    assert error["code"] == "context_length_exceeded"
    assert "512" in error["message"]


def test_the_longest_request_that_fits_is_served(api):
    assert api.complete("a" * 511, max_tokens=1)["usage"]["total_tokens"] == 512


def test_unknown_model_route_method_and_key(api):
    with pytest.raises(openai.NotFoundError) as raised:
        api.client.chat.completions.create(model="other", messages=HELLO)
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")
    assert "/v1/embeddings" in error_of(api.call("/v1/embeddings", {}), 404)["message"]
    assert "GET" in error_of(api.call("/v1/completions"), 405)["message"]
    for path, body in [
        ("/status", None),
        ("/v1/models", None),
        ("/v1/completions", {"prompt": "a"}),
    ]:
        assert error_of(api.call(path, body, authorize=False), 401)["code"] == "invalid_api_key"
    with pytest.raises(openai.AuthenticationError):
        api.client.with_options(api_key=KEY + "!").models.list()
