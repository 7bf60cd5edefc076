"""Responses as Codex uses it, and stored responses, judged by the openai client and its types."""

import asyncio
import json
import re
from itertools import pairwise

import openai
import pytest

from tests.router.test_responses import FUNCTIONS, assert_reuses, events_of, outputs_for, respond
from tests.support.chat_models import TEMPLATES, cued, user, write_text_only
from tests.support.turns import LocalChat, MemoryRecords, refusal
from warmturn.common.errors import RequestError
from warmturn.router.api.openai.custom_grammar import pattern_of
from warmturn.router.api.openai.response_items import response_of
from warmturn.router.api.openai.response_store import ResponseStore
from warmturn.router.api.openai.responses import ResponseJob
from warmturn.router.api.openai.schemas import CustomFormat, ResponsesBody
from warmturn.router.limits import MAX_TEXT_CHARACTERS


def function(name, **fields):
    return {"type": "function", "name": name, "strict": False, "parameters": {}} | fields


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"Of {name}.", "tools": list(tools)}


def developer(text):
    return {"role": "developer", "content": [{"type": "input_text", "text": text}]}


TOOLS = [
    namespace("files", function("read"), function("list")),
    {"type": "custom", "name": "note", "description": "Notes."},
    {"type": "web_search"},
    {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
]
CODEX = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "a"}
CODEX |= {"client_metadata": {"a": "b"}, "reasoning": {"effort": "medium", "summary": "auto"}}
OPENING = [developer("Rules"), developer("Skills"), user("Context"), user("Task")]


@pytest.fixture
def prompt_of(tmp_path):
    write_text_only(tmp_path, TEMPLATES["thinking"])
    chat = LocalChat(tmp_path)

    def prompt_of(items, limit=9999, **fields):
        (prompt,) = chat.create(
            ResponseJob, ResponsesBody, {"input": items} | fields, limit
        ).prompts
        return chat.model.tokenizer.decode(prompt.tokens, False)

    return prompt_of


def test_every_kind_of_call_goes_out_as_its_own_item_and_comes_back_warm(speaker):
    api, fields = speaker("thinking"), CODEX | cued("C") | {"tools": TOOLS, "instructions": "Act."}
    events = events_of(api, input=OPENING, **fields)
    first = events[-1]["response"]
    read, listing, note, search = items = first["output"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == items
    assert [(call["namespace"], call["name"]) for call in (read, listing)] == [
        ("files", "read"),
        ("files", "list"),
    ]
    assert (note["type"], note["input"]) == ("custom_tool_call", "a\nb")
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "mail"})
    noted = {"type": "custom_tool_call_output", "call_id": note["call_id"], "output": "Noted"}
    found = {"type": "tool_search_output", "call_id": search["call_id"], "execution": "client"}
    found["tools"] = [namespace("mail", function("send", defer_loading=True))]
    history = [*OPENING, *items, *outputs_for(first), noted, noted, found, developer("Go on")]
    forced = {"type": "function", "name": "send"}
    second = respond(
        api, input=history, **fields, tool_choice=forced, max_output_tokens=200, seed=0
    )
    assert_reuses(second, first)
    assert [(call["namespace"], call["name"]) for call in second["output"]] == [("mail", "send")]


def test_hosted_tools_are_left_out_and_their_past_work_is_shown(prompt_of):
    hosted = [{"type": kind} for kind in ("web_search_preview", "image_generation", "tool_search")]
    assert prompt_of("Hi", tools=[*FUNCTIONS, *hosted]) == prompt_of("Hi", tools=FUNCTIONS)
    searched = {"type": "web_search_call", "action": {"type": "search", "query": "fjords"}}
    text = prompt_of([user("Hi"), searched, user("And?")])
    assert "fjords" in text
    assert "<|system|>" not in text  # what a tool found has no authority


def test_a_loaded_tool_is_remembered_with_its_response(speaker):
    api, fields = speaker("thinking"), cued("=") | {"tools": TOOLS}
    found = {"type": "additional_tools", "tools": [namespace("mail", function("send"))]}
    response = respond(api, **fields, input=[user("Hi"), found, user("Wait")])
    response = respond(api, **fields, input="Wait", previous_response_id=response["id"])
    fields |= {"tool_choice": {"type": "function", "name": "send"}, "max_output_tokens": 200}
    response = respond(api, **fields, input="Go", previous_response_id=response["id"], seed=0)
    assert [(call["namespace"], call["name"]) for call in response["output"]] == [("mail", "send")]


def test_a_thought_between_a_remark_and_its_call_is_part_of_the_same_reply(prompt_of):
    def thought(text):
        return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}

    remark = {"role": "assistant", "content": "I will."}
    call = {"type": "function_call", "call_id": "a", "name": "a", "arguments": "{}"}
    split = prompt_of([user("Hi"), thought("A"), remark, thought("B"), call])
    assert split == prompt_of([user("Hi"), thought("AB"), remark, call])


def test_references_count_as_the_text_that_they_stand_for():
    item = {"id": "msg_" + "0" * 48 + "_0", "content": "a" * 2**20}
    records = MemoryRecords()
    store = ResponseStore(records.fetch, "")
    records.update(store.records({"id": response_of(item["id"]), "output": [item]}, b"[]"))
    count = MAX_TEXT_CHARACTERS // 2**20 + 1
    read = asyncio.run(store.referenced(dict.fromkeys(range(count), item["id"])))
    with pytest.raises(RequestError, match="input"):
        read()


def test_a_thought_comes_back_in_its_encrypted_content_alone(speaker):
    api, fields = speaker("thinking"), CODEX | cued("T")
    first = respond(api, **fields)
    thought, answer = first["output"]
    stripped = {
        "type": "reasoning",
        "summary": [],
        "encrypted_content": thought["encrypted_content"],
    }
    assert_reuses(
        respond(api, **fields, input=[user("Weather?"), stripped, answer, user("So?")]), first
    )


def test_an_output_with_no_call_id_is_shown(prompt_of):
    output = {
        "type": "function_call_output",
        "name": "clock",
        "output": [{"type": "input_text", "text": "Noon"}],
    }
    assert "<|user|>Result of clock:\nNoon" in prompt_of([user("Hi"), output])


LARK = r"""
// A comment, and a rule over several lines.
start: "go" (" " item)~1..2 [end]
?item: NAME -> named
     | /[0-9]\/[0-9]/ | "A".."C" "!"i
NAME.2: "\"" LETTER+ "\""
end: LF
%import common.LF
%import common.LETTER
"""


@pytest.mark.parametrize(
    ("text", "fits"),
    [
        ('go "ab" 1/2\n', True),
        ("go B!", True),
        ("go", False),
        ("go D!", False),
        ("go A! A! A!", False),
    ],
)
def test_a_lark_grammar_becomes_the_same_pattern(text, fits):
    pattern = pattern_of(CustomFormat(type="grammar", definition=LARK))
    in_python = re.sub(r"\\x\{(\w+)\}", lambda found: rf"\u{found[1]:0>4}", pattern)
    assert bool(re.fullmatch(in_python, text)) == fits


DOUBLING = "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(50)) + 'r50: "a"\nstart: r0'


@pytest.mark.parametrize(
    "grammar", ['start: "(" start? ")"', 'start: "a"\n%ignore " "', DOUBLING, ""]
)
def test_a_grammar_that_is_no_pattern_is_only_shown(prompt_of, grammar):
    format = {"type": "grammar", "syntax": "lark", "definition": grammar}
    assert pattern_of(CustomFormat(**format)) is None
    text = prompt_of("Hi", tools=[{"type": "custom", "name": "a", "format": format}])
    assert json.dumps(grammar)[1:-1] in text


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [
        ("lark", 'start: "a\\"" DIGIT LF\n%import common.DIGIT\n%import common.LF'),
        ("regex", 'a"[0-9]\\n'),
    ],
)
def test_a_custom_tools_input_is_held_to_its_grammar(speaker, syntax, definition):
    format = {"type": "grammar", "syntax": syntax, "definition": definition}
    tools, choice = (
        [{"type": "custom", "name": "a", "format": format}],
        {"type": "custom", "name": "a"},
    )
    (call,) = respond(speaker("hermes"), tools=tools, tool_choice=choice, **cued("="))["output"]
    assert re.fullmatch('a"[0-9]\n', call["input"])


def test_codex_is_told_of_a_full_context_in_the_event_that_it_knows(speaker):
    api, body = speaker("hermes"), {"input": "a" * 3000, "stream": True}
    status, _, text = api.call("/v1/responses", body, headers={"originator": "codex_exec"})
    event = json.loads(text.partition("data: ")[2])
    assert (status, event["type"]) == (200, "response.failed")
    assert event["response"]["error"]["code"] == "context_length_exceeded"
    assert refusal(api, "/v1/responses", body)["code"] == "context_length_exceeded"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_response_is_retrieved_and_deleted_through_any_router(speaker, streamed):
    one, other = speaker("thinking"), speaker("thinking", copy=1)
    fields = cued("H") | {"tools": FUNCTIONS}
    made = events_of(one, **fields)[-1]["response"] if streamed else respond(one, **fields)
    assert other.client.responses.retrieve(made["id"]).to_dict() == made
    assert one.call(f"/v1/responses/{made['id']}?cache_salt=b", method="DELETE")[0] == 404
    other.client.responses.delete(made["id"])
    for api in (one, other):  # the first still has its own copy
        for action in (api.client.responses.retrieve, api.client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                action(made["id"])
        error = refusal(api, "/v1/responses", {"previous_response_id": made["id"], "input": "a"})
        assert error["code"] == "previous_response_not_found"


def test_a_stored_response_needs_its_salt_and_an_unstored_one_is_not_found(speaker):
    api = speaker("thinking")
    salted, unstored = respond(api, cache_salt="b"), respond(api, store=False)
    paths = [salted["id"] + "?cache_salt=b", salted["id"], unstored["id"]]
    assert [api.call(f"/v1/responses/{path}")[0] for path in paths] == [200, 404, 404]


def test_references_stand_for_the_items_of_stored_responses(speaker):
    api, fields = speaker("thinking"), cued("H") | {"tools": FUNCTIONS}
    first = respond(api, **fields)
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    del references[0]["type"]  # it is optional
    history = [user("Weather?"), *references, *outputs_for(first)]
    assert_reuses(respond(speaker("thinking", copy=1), **fields, input=history), first)
    status, _, text = api.call("/v1/responses", fields | {"input": history, "cache_salt": "b"})
    assert (status, json.loads(text)["error"]["param"]) == (404, "input[1].id")


def test_truncation_keeps_the_instructions_and_the_end_and_seldom_moves_its_cut(prompt_of):
    items, prompts = [developer("Rules")], []
    for turn in range(60):
        call = {"type": "function_call", "call_id": str(turn), "name": "a", "arguments": "{}"}
        output = {"type": "function_call_output", "call_id": str(turn), "output": f"Result {turn}."}
        items += [user(f"Question {turn}."), call, output]
        prompts.append(text := prompt_of(items, limit=1000, truncation="auto"))
        assert text.startswith("<|system|>Rules<|end|>")
        assert f"Result {turn}." in text
        assert text.count("<tool_call>") == text.count("<|tool|>")
    assert "Question 0." not in prompts[-1]
    moved = sum(not later.startswith(earlier[:60]) for earlier, later in pairwise(prompts))
    assert moved <= 15


def test_a_turn_that_truncation_made_cold_says_so(speaker):
    api, items, causes = speaker("hermes"), [user("Task")], []
    for turn in range(8):
        body = cued("H") | {"input": items, "tools": FUNCTIONS, "truncation": "auto"}
        _, headers, text = api.call("/v1/responses", body)
        causes.append((headers["x-warmturn-cold"] or "").partition(";")[0])
        response = json.loads(text)
        items += [*response["output"], *outputs_for(response), user(f"{turn} " * 120)]
    assert {*causes} == {"", "truncation dropped old messages"}


def test_truncation_refuses_a_last_message_that_cannot_fit(speaker):
    body = {"input": [user("Hi"), user("a" * 3000)], "truncation": "auto"}
    assert refusal(speaker("hermes"), "/v1/responses", body)["code"] == "context_length_exceeded"
