"""What is said of a turn that a client made cold, and what agents' hints do to pins."""

import json
import re
import uuid

import pytest

from tests.router.conftest import SCRIPTS
from tests.support.chat_models import (
    TEMPLATES,
    TOOLS,
    cued,
    results,
    tool,
    user,
    write_speaker,
    write_text_only,
)
from tests.support.checkpoints import EOS
from tests.support.servers import serve, wait_until
from tests.support.turns import LocalChat

CHAT = "/v1/chat/completions"
SYSTEM = {"role": "system", "content": "A secret rule. " * 4}


def send(api, messages, headers=(), **fields):
    body = {"messages": messages, "tools": TOOLS} | cued("H") | fields
    status, headers, text = api.call(CHAT, body, headers=headers)
    assert status == 200, text
    answer = json.loads(text)
    return answer["choices"][0]["message"], answer["usage"], headers


def edit(index, **changes):
    return lambda messages: {
        "messages": [m | changes if i == index else m for i, m in enumerate(messages)]
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda messages: {}, None),
        (edit(0, content="Another rule"), "messages[0] changed"),
        (edit(3, content="[cleared]"), "messages[3] changed"),
        (edit(5, content="An edit"), "messages[5] changed"),
        (lambda messages: {"messages": messages[1:]}, "a message was removed before messages[0]"),
        (lambda m: {"messages": [m[0], user("New"), *m[1:]]}, "messages[1] was added"),
        (lambda messages: {"tools": TOOLS[::-1]}, "tools[0] was moved"),
        (lambda messages: {"tools": [TOOLS[0], tool("time", description="x")]}, "tools[1] changed"),
        (lambda messages: {"tools": [*TOOLS, tool("more")]}, "tools[2] was added"),
        (lambda messages: {"tools": TOOLS[:1]}, "a tool was removed after tools[0]"),
    ],
)
def test_a_cold_turn_says_where_it_diverged_and_what_that_cost(speaker, change, cause):
    api, salt = speaker("thinking"), {"cache_salt": uuid.uuid4().hex}
    messages = [SYSTEM, user("A secret question")]
    reply, _, _ = send(api, messages, **salt)
    messages += [reply, *results(reply)]
    reply, before, _ = send(api, messages, **salt)
    messages += [reply, user("More")]
    other = speaker("thinking", copy=1)
    _, usage, headers = send(other, **{"messages": messages} | change(messages), **salt)
    reusable = min(before["total_tokens"] - 1, usage["prompt_tokens"])
    cost = reusable - usage["prompt_tokens_details"]["cached_tokens"]
    if cause is None:
        assert (cost, headers["x-warmturn-cold"]) == (0, None)
        return
    assert headers["x-warmturn-cold"] == f"{cause}; {cost} tokens not reused"
    latest, id_ = other.json("/status")["cold_turns"][0], headers["x-request-id"]
    assert (latest["request_id"], latest["cause"], latest["tokens"]) == (id_, cause, cost)
    line = wait_until(lambda: re.search(f"{id_} finished.*", other.router.log), "the log line")[0]
    assert line.endswith(f"cold: {headers['x-warmturn-cold']}")
    assert "secret" not in other.router.log
    counted = re.findall(
        r"^warmturn_diverged_tokens_total\S+ (\S+)", other.call("/metrics")[2], re.M
    )
    assert sum(map(float, counted)) >= cost


@pytest.fixture
def chat(tmp_path):
    write_text_only(tmp_path, "{{ reasoning_effort }}" + TEMPLATES["thinking"])
    return LocalChat(tmp_path)


def test_dropped_reasoning_and_a_changed_effort_are_named(chat):
    _, reply = chat.reply([user("Hi")], [*chat.encode("<think>Hm</think>Yes"), EOS])

    def cause(reply, **fields):
        return chat.job([user("Hi"), reply, user("More")], **fields).prompts[0].divergence.cause

    assert cause(reply | {"reasoning_content": ""}) == "messages[1] lost its reasoning"
    assert cause(reply, reasoning_effort="high").startswith("the reasoning setting")


@pytest.mark.parametrize(
    ("sent_back", "is_restored"),
    [
        ({"command": "cd /a && ls\npwd", "days": 2, "all": False}, True),
        ({"command": "ls\npwd", "days": 2}, True),
        ({"command": "cd /b && ls\npwd", "days": 2}, False),
        ({"command": "ls\npwd", "days": 2, "all": True}, False),
        ({"command": "ls\npwd", "days": 3}, False),
    ],
)
def test_a_call_that_the_client_only_tidied_keeps_its_ids(chat, sent_back, is_restored):
    tools = [tool("Bash", parameters={"properties": {"all": {"default": False}}})]
    text = chat.format.tools.write([("Bash", {"command": "cd /a && ls  \npwd", "days": "2"})])
    _, reply = chat.reply([user("Hi")], [*chat.encode(text), EOS], tools=tools)
    reply["tool_calls"][0]["function"]["arguments"] = json.dumps(sent_back)
    assert (
        text in chat.prompt_text([user("Hi"), reply, *results(reply)], tools=tools)
    ) == is_restored


def test_only_bash_may_lose_its_change_of_folder(chat):
    tools, text = [tool("run")], chat.format.tools.write([("run", {"command": "cd /a && ls"})])
    _, reply = chat.reply([user("Hi")], [*chat.encode(text), EOS], tools=tools)
    reply["tool_calls"][0]["function"]["arguments"] = '{"command": "ls"}'
    assert "cd /a" not in chat.prompt_text([user("Hi"), reply, *results(reply)], tools=tools)


def said(text):
    return {"role": "assistant", "content": text}


def test_a_change_is_named_though_the_last_question_changed_too(chat):
    _, reply = chat.reply(
        [SYSTEM, user("File 1"), said("OK"), user("Go. Mind the rules")], [*chat.encode("Yes"), EOS]
    )
    later = [SYSTEM, user("File 2"), said("OK"), user("Go."), reply, user("More")]
    assert chat.job(later).prompts[0].divergence.cause == "messages[1] changed"


def test_another_conversation_with_the_same_ending_is_not_taken_for_this_one(chat):
    _, reply = chat.reply([user("A"), said("a"), user("Thanks")], [*chat.encode("Welcome"), EOS])
    other = [user("B"), said("b"), user("Thanks"), reply, user("More")]
    assert chat.job(other).prompts[0].divergence is None


def test_a_setting_that_moves_no_token_is_not_blamed(tmp_path):
    write_text_only(tmp_path, TEMPLATES["thinking"] + "{{ '.' if enable_thinking is false }}")
    chat = LocalChat(tmp_path)
    _, reply = chat.reply([user("Hi")], [*chat.encode("Yes"), EOS], reasoning_effort="high")
    job = chat.job([user("Hi"), reply, user("More")], reasoning_effort="none")
    assert job.prompts[0].divergence is None


def test_a_history_that_shrank_costs_no_more_than_its_prompt(chat):
    _, reply = chat.reply([SYSTEM, user("Long " * 99)], [*chat.encode("Yes"), EOS])
    (prompt,) = chat.job([SYSTEM, user("Short"), reply, user("More")]).prompts
    assert prompt.divergence.cost(0) == len(prompt.tokens)


def test_compaction_is_not_called_a_cold_turn(speaker):
    api, salt = speaker("thinking"), {"cache_salt": uuid.uuid4().hex}
    reply, _, _ = send(api, [user("A task")], **salt)
    for headers, is_blamed in [(claude("e", context_compacted="1"), False), (claude("e"), True)]:
        messages = [user(uuid.uuid4().hex), reply, *results(reply)]
        assert bool(send(api, messages, headers, **salt)[2]["x-warmturn-cold"]) == is_blamed


def test_thoughts_with_no_record_stay_where_they_were_when_a_user_speaks(tmp_path):
    since_user = (
        "if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role')"
    )
    write_text_only(tmp_path, TEMPLATES["thinking"].replace("if m.reasoning_content", since_user))
    chat, messages = LocalChat(tmp_path), [user("A summary")]
    for id_ in "ab":
        call = {"id": id_, "function": {"name": "time", "arguments": '{"city": "<|end|>"}'}}
        kept = said("") | {"reasoning_content": f"Thought {id_}", "tool_calls": [call]}
        messages += [kept, *results(kept)]
    assert "Thought" not in chat.prompt_text([*messages, user("More")], tools=TOOLS)
    for _ in range(2):
        prompt, reply = chat.reply(messages, [*chat.encode("Yes"), EOS], tools=TOOLS)
        messages += [reply, user("More")]
        assert chat.prompt(messages, tools=TOOLS)[: len(prompt)] == prompt
    assert chat.prompt_text(messages, tools=TOOLS).count("Thought") == 2


def claude(session, **hints):
    named = {"session_id": session} | hints
    return {f"x-claude-code-{name.replace('_', '-')}": value for name, value in named.items()}


def codex(session, window, kind="turn"):
    metadata = json.dumps({"request_kind": kind})
    return {"x-codex-window-id": f"{session}:{window}", "x-codex-turn-metadata": metadata}


@pytest.fixture(scope="module")
def pinning(tmp_path_factory):
    folder = write_speaker(tmp_path_factory.mktemp("pinning"), SCRIPTS)
    (folder / "chat_template.jinja").write_text(TEMPLATES["hermes"])
    with serve(folder, "--prefill=0", "--decode=2", "--pin=600", "--kv-tokens=16384") as server:
        yield server.api()


@pytest.mark.parametrize(
    ("main", "compacted"),
    [(claude("a"), claude("a", context_compacted="1")), (codex("a", 0), codex("a", 1))],
)
def test_compaction_releases_only_its_own_sessions_pin(pinning, main, compacted):
    api, summary = pinning, [user("A summary")]
    send(api, [user("Another")], claude("a", agent_id="helper"), cache_salt=uuid.uuid4().hex)
    others = api.kv("pinned")
    send(api, [user("A task")], main, cache_salt=(salt := uuid.uuid4().hex))
    pinned = api.kv("pinned")
    assert pinned > others > 0
    send(api, summary, compacted, **cued("="), cache_salt="another tenant")
    assert api.kv("pinned") == pinned
    send(api, summary, compacted, **cued("="), cache_salt=salt)
    wait_until(lambda: api.kv("pinned") == others, "the pin to be released")


@pytest.mark.parametrize(
    "hints",
    [
        claude("b", request_class="auxiliary"),
        claude("b", request_class="compaction"),
        codex("b", 0, "compaction"),
    ],
)
def test_a_side_request_that_calls_a_tool_leaves_no_pin(pinning, hints):
    pinned = pinning.kv("pinned")
    assert send(pinning, [user(uuid.uuid4().hex)], hints)[0]["tool_calls"]
    assert pinning.kv("pinned") == pinned


def test_a_side_request_with_the_same_history_reuses_it_and_leaves_its_pin(pinning):
    messages = [user(uuid.uuid4().hex)]
    reply, before, _ = send(pinning, messages, claude("c"))
    pinned, aside = pinning.kv("pinned"), claude("c", request_class="auxiliary")
    _, usage, _ = send(pinning, [*messages, reply, *results(reply)], aside)
    assert usage["prompt_tokens_details"]["cached_tokens"] >= before["total_tokens"] - 1
    assert pinning.kv("pinned") == pinned


def test_a_session_header_proves_nothing(pinning):
    send(pinning, [user("One thing")], claude("d"), tools=None, cache_salt="d")
    _, usage, _ = send(pinning, [user("Another")], claude("d"), tools=None, cache_salt="d")
    assert usage["prompt_tokens_details"]["cached_tokens"] <= 1
