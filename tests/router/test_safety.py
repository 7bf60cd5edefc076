"""The API key, the log, cache salts and stalled requests, on a real router."""

import http.client
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from tests.support import router_faults
from tests.support.chat_models import TEMPLATES, cued, tool, user
from tests.support.faults import Gate
from tests.support.forks import Forked
from tests.support.servers import wait_until
from tests.support.turns import ask, refusal

KEY, SECRET, CHAT = "sesame", "xyzzy", "/v1/chat/completions"
OPEN = {"/health", "/ready", "/metrics", "/"}
TEMPLATE = "{{ raise_exception(messages[0].content) if rejects }}" + TEMPLATES["hermes"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("safety")


@pytest.fixture(scope="module")
def router(speaker, folder):
    shared = speaker("hermes")
    (folder / "template.jinja").write_text(TEMPLATE)
    flags = ["--port", 0, "--decode-at", shared.workers()[0]["address"], "--api-key", KEY]
    flags += ["--chat-template", folder / "template.jinja", "--log-level", "debug"]
    prepare = partial(router_faults.install, folder)
    with Forked("router", shared.model, *flags, prepare=prepare) as process:
        yield process


@pytest.fixture(scope="module")
def api(router):
    api = router.api(KEY)
    wait_until(lambda: api.call("/ready")[0] == 200, "the router to be ready")
    return api


def connect(api):
    return closing(http.client.HTTPConnection(api.url.removeprefix("http://"), timeout=120))


def status_of(api, method, path, **headers):
    with connect(api) as connection:
        connection.request(method, path, headers=headers)
        return connection.getresponse().status


def test_every_route_but_the_open_ones_needs_the_key(api, folder):
    routes = json.loads((folder / "routes.json").read_text())
    assert {"/v1/responses", "/status", "/openapi.json"} <= routes.keys()
    for pattern, methods in routes.items():
        path = re.sub(r"\{.*?\}", "x", pattern)
        for method in methods:
            assert (status_of(api, method, path) == 401) == (path not in OPEN), (method, path)
            assert status_of(api, method, path, authorization=f"Bearer {KEY}") != 401


@pytest.mark.parametrize(
    "given", ["", KEY, f"Basic {KEY}", "Bearer", f"Bearer {KEY[:-1]}", "Bearer é"]
)
def test_only_the_key_itself_opens_a_route(api, given):
    assert status_of(api, "GET", "/status", authorization=given) == 401


@pytest.mark.parametrize(
    "path", ["/health/../status", "//status", "/health/", "/status?/health", "/no"]
)
def test_no_spelling_of_a_path_avoids_the_key(api, path):
    assert status_of(api, "GET", path) == 401


def test_the_openapi_document_has_every_route(api, folder):
    routes = json.loads((folder / "routes.json").read_text())
    described = api.json("/openapi.json")["paths"]
    assert described.keys() == {path.replace(":path", "") for path in routes}


def test_no_prompt_reaches_the_log(api, router):
    told = {"messages": [user(SECRET)], "max_tokens": 3, "stop": SECRET, "cache_salt": SECRET}
    unenforceable = tool(SECRET, strict=True, parameters={"properties": {"a": {"format": SECRET}}})
    for path, body, status in [
        (CHAT, told | {"tools": [tool(SECRET)], "tool_choice": "required", "stream": True}, 200),
        ("/v1/responses", {"input": SECRET}, 200),
        ("/v1/completions", {"prompt": SECRET, "echo": True}, 200),
        (CHAT, told | {"n": SECRET}, 400),
        (CHAT, told | {"tools": [unenforceable]}, 400),
        (CHAT, told | {"chat_template_kwargs": {"rejects": True}}, 400),
        (CHAT, json.dumps(told).encode()[:-1], 400),
        # Through our handler, the server's, and the event loop's.
        (CHAT, {"messages": [user(f"raise {SECRET}")]}, 500),
        ("/tokenize", {"prompt": f"raise {SECRET}"}, 500),
        ("/tokenize", {"prompt": f"later {SECRET}"}, 200),
    ]:
        answer = api.call(path, body)
        assert answer[0] == status, answer[2]
        assert status != 500 or SECRET not in answer[2]
    wait_until(lambda: router.log.count("Traceback") >= 4, "the faults to be logged")
    log = router.log
    assert all(kind in log for kind in ("KeyError", "ValueError", "router_faults.py"))
    assert SECRET not in log
    assert KEY not in log


def test_a_cache_salt_separates_kv_turn_records_and_stored_responses(api):
    def fields(salt):
        return cued("=") | {"cache_salt": salt}

    def tokens(salt):
        return api.json("/tokenize", {"messages": later} | fields(salt))["tokens"]

    opening = [user("A question that fills several pages. " * 3)]
    first = ask(api, opening, **fields("ours"))
    later = [*opening, first["message"], user("More")]
    # Only a turn's record gives back the reply as the few tokens that were sampled.
    assert len(tokens("ours")) < len(tokens("theirs")) == len(tokens(""))
    assert ask(api, later, **fields("ours"))["cached"] >= first["total"] - 1
    assert [ask(api, later, **fields(salt))["cached"] for salt in ("theirs", "ours ")] == [0, 0]

    prompt = "A text that fills several pages. " * 3
    assert [api.complete(prompt, cache_salt=salt)["cached"] > 0 for salt in "aba"] == [0, 0, 1]

    stored = api.json("/v1/responses", {"input": prompt} | fields("c"))
    following = {"input": "More", "previous_response_id": stored["id"]}
    assert stored["usage"]["input_tokens_details"]["cached_tokens"] == 0
    assert api.call("/v1/responses", following | fields("c"))[0] == 200
    for salt in ("d", ""):
        error = refusal(api, "/v1/responses", following | fields(salt))
        assert error["code"] == "previous_response_not_found"


@pytest.mark.parametrize(
    ("path", "field"), [(CHAT, "messages"), ("/v1/responses", "input"), ("/tokenize", "messages")]
)
def test_others_are_served_while_a_huge_request_is_prepared(api, folder, path, field):
    body = {field: [user(f"wait at {path}")], "padding": "a" * (2 << 20)}  # a new text is tokenized
    with ThreadPoolExecutor(3) as pool, Gate(folder, "tokenizer") as gate:
        held = [pool.submit(api.call, path, body) for _ in range(3)]
        wait_until(gate.reached, "the request to be prepared")
        assert ask(api, [user("Hi")], **cued("="))["message"]["content"] == "It is sunny today."
        assert not any(request.done() for request in held)
    assert [request.result()[0] for request in held] == [200] * 3
