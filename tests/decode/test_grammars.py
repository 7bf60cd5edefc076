"""A client's schema can fail, spin or crash, and only its own request pays."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.hostile_requests import CHAT, GRAMMARS, LINKS, held_to
from tests.support.checkpoints import SMOL, encode
from tests.support.servers import serve, wait_until
from tests.support.turns import LocalChat, refusal
from warmturn.decode.grammar.matcher import MEMORY_BYTES

CITY = {"enum": ["Oslo"]}


@pytest.fixture(scope="module")
def api(tiny_model):
    with serve(tiny_model, "--prefill=0", "--threads=1", "--kv-tokens=8192") as server:
        api = server.api()
        servers = psutil.Process(server.process.pid).children()
        api.worker = next(each for each in servers if "decode" in each.cmdline())
        yield api
        api.wait_idle()
        assert psutil.Process(server.process.pid).children() == servers
        assert "Traceback" not in server.log


def content(api, body):
    return api.json(CHAT, body)["choices"][0]["message"]["content"]


def sandboxes(api):
    return set(api.worker.children(recursive=True))


def busy_sandboxes(api, seconds=0.5):
    def has_worked(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.ppid() != api.worker.pid and process.cpu_times().user > seconds

    return list(filter(has_worked, sandboxes(api)))


@contextlib.contextmanager
def abandoned(api, body):
    host, port = api.url.removeprefix("http://").split(":")
    data = json.dumps(body).encode()
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\ncontent-length: {len(data)}\r\n\r\n".encode())
        connection.sendall(data)
        yield


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *((f"a chain of {link}", 1000 if link == "objects" else 3000) for link in LINKS),
        ("optional properties", 10_000),
        ("an ambiguous pattern", 20),
    ],
)
def test_a_hostile_schema_is_answered_or_refused_by_name(api, name, size):
    status, _, text = api.call(CHAT, GRAMMARS[name].build(size, None))
    assert status in (200, 400), text
    if status == 400:
        assert json.loads(text)["error"]["param"] == "response_format.json_schema.schema"
    assert content(api, held_to(CITY)) == '"Oslo"'


def test_five_hundred_optional_properties_are_served(api):
    assert content(api, GRAMMARS["optional properties"].build(500, None)).startswith("{")


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"$defs": {"a": {"$ref": "#/$defs/a"}}, "$ref": "#/$defs/a"},
        {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"$ref": "#/$defs/missing"},
    ],
)
def test_a_schema_that_nothing_fits_is_no_server_error(api, schema):
    status, _, text = api.call(CHAT, held_to(schema))
    assert status == 200 or (status == 400 and "it cannot be enforced: " in text), text


def test_a_stop_token_that_the_grammar_needs_is_named(api):
    error = refusal(api, CHAT, held_to(CITY, stop_token_ids=encode("l")))
    assert "stop_token_ids" in error["message"]


def test_the_tool_whose_schema_fails_is_named(api):
    schemas = [{"type": "object"}, {"type": "object", "not": {"required": ["a"]}}]
    functions = [
        {"name": f"f{n}", "parameters": schema, "strict": True} for n, schema in enumerate(schemas)
    ]
    body = {"messages": [{"role": "user", "content": "Hi"}], "tool_choice": "required"}
    error = refusal(api, CHAT, body | {"tools": [{"function": each} for each in functions]})
    assert (error["code"], error["param"]) == ("unsupported_schema", "tools[1].function.parameters")


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"enum": ["<|user|>"]}, "<|user|>"),
        ({"const": {"<|end|>": "a<|system|>"}}, {"<|end|>": "a<|system|>"}),
    ],
)
def test_text_that_spells_a_special_token_is_text(api, schema, expected):
    assert json.loads(content(api, held_to(schema, max_tokens=64))) == expected


def test_a_real_tokenizers_special_token_is_text_too():
    chat, body = LocalChat(SMOL), held_to({"enum": ["<filename>"]})
    matcher, tokens = chat.matcher(body.pop("messages"), **body), []
    while not matcher.is_accepting():
        tokens.append(next(t for t, bias in enumerate(matcher.compute_logit_bias()) if bias))
        assert matcher.consume_token(tokens[-1])
    assert chat.model.tokenizer.decode(tokens, True) == '"<filename>"'


def slow_schema():
    return GRAMMARS["a pattern of optional letters"].build(50_000, None)


def test_slow_schemas_hold_up_no_other_and_end_with_their_clients(api):
    content(api, held_to(CITY))
    earlier = sandboxes(api)
    with contextlib.ExitStack() as clients:
        for _ in range(6):
            clients.enter_context(abandoned(api, slow_schema()))
        compiling = wait_until(
            lambda: len(found := set(busy_sandboxes(api)) - earlier) == 2 and found, "compilers"
        )
        for process in compiling:
            process.suspend()  # so that only its client's leaving can end it
            assert (
                0 < process.rlimit(psutil.RLIMIT_AS)[0] < process.memory_info().vms + MEMORY_BYTES
            )
        assert content(api, held_to(CITY)) == '"Oslo"'
    wait_until(lambda: not any(each.is_running() for each in compiling), "the compilers to end")


def test_a_slow_schema_meets_a_stated_limit_once(api):
    error = refusal(api, CHAT, body := slow_schema())
    assert "exceeds the limit of" in error["message"]
    (tokenizer,) = api.worker.children()
    tokenizer.suspend()  # nothing can be compiled now
    try:
        assert refusal(api, CHAT, body) == error
    finally:
        tokenizer.resume()


def test_an_integer_constant_is_exact_or_refused(api):
    assert content(api, held_to({"const": 2**53}, max_tokens=30)) == str(2**53)
    for schema in ({"const": 2**53 + 1}, {"items": {"enum": [1, {"id": 1234567890123456789}]}}):
        body = held_to(schema)
        body["response_format"]["json_schema"]["strict"] = True
        assert "too many digits" in refusal(api, CHAT, body)["message"]


def test_a_repeated_schema_is_compiled_once(api):
    def new_processes():
        content(api, body)
        return wait_until(lambda: len(found := sandboxes(api) - earlier) == 1 and found, "one")

    content(api, held_to(CITY))
    body, earlier = held_to(CITY), sandboxes(api)
    assert new_processes() == new_processes()


ENDLESS = {"type": "string", "pattern": "^([a-m][n-z]){400}$"}


@pytest.mark.parametrize("fault", ["suspend", "kill"])
def test_a_reply_is_the_same_whatever_befalls_its_sandbox(api, fault):
    body = held_to(ENDLESS, max_tokens=900, temperature=0, n=2)
    expected, earlier = api.json(CHAT, body)["choices"], sandboxes(api)

    def catch():
        """Stops the process of a request's masks, if it is found in time."""
        reply = threads.submit(api.json, CHAT, body)
        while not reply.done():
            for process in sandboxes(api) - earlier:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
                    return reply, process

    with ThreadPoolExecutor() as threads:
        reply, masks = wait_until(catch, "a sandbox")
        assert len(api.complete("Hi", max_tokens=50)["tokens"]) == 50
        assert not reply.done()
        masks.resume() if fault == "suspend" else masks.kill()
        assert reply.result()["choices"] == expected


def test_grammars_work_after_all_of_their_processes_were_killed(api):
    body = held_to(CITY)
    content(api, body)
    for process in sandboxes(api):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert content(api, body) == '"Oslo"'
