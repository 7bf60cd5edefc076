"""Prompts: what templates are given, and how sampled ids and the date come back."""

import json
from datetime import datetime

import pytest

from tests.support.chat_models import TEMPLATES, TOOLS, results, user, write_text_only
from tests.support.checkpoints import EOS, GRANITE, SMOL
from tests.support.turns import LocalChat
from warmturn.router.chat.conversation import Call, Conversation, Message
from warmturn.router.chat.history import FoundRecords
from warmturn.router.chat.reasoning import ReasoningWish
from warmturn.router.chat.rendering import UserText
from warmturn.router.requests import chat_turn
from warmturn.router.requests.chat_turn import ChatTurn, read_history


def spelled_out(chat, text):
    """Tokens for `text` that no tokenizer would choose, and the end token."""
    tokens = [token for character in text for token in chat.encode(character)]
    return [*tokens, min(chat.model.end_tokens)]


def assert_continues(prompt, *before):
    expected = [token for tokens in before for token in tokens]
    assert prompt[: len(expected)] == expected


ASK, MORE = [user("Weather?")], user("More")


@pytest.fixture(params=[*TEMPLATES, SMOL, GRANITE])
def any_chat(request, tmp_path):
    if request.param not in TEMPLATES:
        return LocalChat(request.param)
    write_text_only(tmp_path, TEMPLATES[request.param])
    return LocalChat(tmp_path)


@pytest.fixture
def local(tmp_path):
    """Gives a chat with a template, and the id of a token "ab" that no text is tokenized into."""

    def local(template=TEMPLATES["thinking"], **settings):
        ids = write_text_only(tmp_path, template, phrases=["ab"])
        return LocalChat(tmp_path, **settings), ids["ab"]

    return local


def test_a_tool_loop_always_continues_its_own_tokens(any_chat):
    chat = any_chat
    fields = {"tools": TOOLS, "chat_template_kwargs": {"cue": "!"}}
    calls = chat.format.tools.write([("weather", {"days": 2.0, "city": "Oslo"}), ("time", {})])
    sampled = [*chat.encode(calls.replace(": ", " :  ")), min(chat.model.end_tokens)]
    first, message = chat.reply(ASK, sampled, **fields)
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["weather", "time"]

    message["tool_calls"][0]["function"]["arguments"] = '{"city":"Oslo","days":2}'
    messages, answer = [*ASK, message, *results(message)], spelled_out(chat, " It is sunny. ")
    second, message = chat.reply(messages, answer, **fields, tool_choice="none")
    assert_continues(second, first, sampled)

    messages += [message | {"content": message["content"].strip()}, MORE]
    cut = [*answer, *answer[:3]]
    third, message = chat.reply(messages, cut, "length", **fields, ignore_eos=True)
    assert_continues(third, second, answer)

    messages += [message, MORE]
    assert_continues(chat.prompt(messages, **fields), third, cut, [min(chat.model.end_tokens)])


def test_without_records_the_model_still_sees_tools_calls_and_results(any_chat):
    calls = [
        {"id": f"call_{city}", "function": {"name": "weather", "arguments": {"city": city}}}
        for city in ("Bergen", "Turin")
    ]
    message = {"role": "assistant", "tool_calls": calls}
    messages = [*ASK, message, *results(message), {"role": "assistant", "content": "Sun"}, MORE]
    text = any_chat.prompt_text(messages, tools=TOOLS)
    wanted = ["Finds the time.", '{"city": "Bergen"}', '{"city": "Turin"}', "result 0", "result 1"]
    assert [text.count(part) for part in wanted] == [1] * 5
    assert sorted(wanted, key=text.index) == wanted


def test_restored_ids_change_no_text(any_chat):
    chat = any_chat
    _, message = chat.reply(ASK, spelled_out(chat, "It is sunny."))
    restored = chat.prompt_text([*ASK, message, MORE])
    chat.records.clear()
    # Mistral's templates put a space before a past reply that the model did not write.
    assert restored == chat.prompt_text([*ASK, message, MORE]).replace("|> It is", "|>It is")


@pytest.mark.parametrize("model", [SMOL, GRANITE])
@pytest.mark.parametrize("text", ["", " \n", "\n\n two  words\n", "> 1<|im_end猫end_of_text|> <|"])
def test_an_ordinary_prompt_is_the_whole_string_tokenized(model, text):
    chat = LocalChat(model)
    messages = [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]
    assert chat.prompt(messages) == chat.encode(chat.format.template.render(messages, True, {}))


def test_the_clients_text_is_told_from_the_templates(any_chat):
    messages = [
        Message("user", " <|user|>a "),
        Message("assistant", calls=(Call("1", "weather", '{"city": "b"}'),)),
        Message("tool", "c", call_id="1"),
    ]
    history = read_history(any_chat.model, Conversation(messages), ReasoningWish())
    turn = ChatTurn(any_chat.model, history, FoundRecords(), 999)
    texts = [segment.text for segment in turn.rendering.segments if isinstance(segment, UserText)]
    reveal = any_chat.model.tokenizer.markers.reveal
    texts = ["".join(piece for piece, _ in reveal(text)) for text in texts]
    assert texts == ["<|user|>a", "b", "c"]


@pytest.mark.parametrize(
    ("template", "parser", "expected"),
    [
        *((name, "auto", name) for name in ("hermes", "granite", "llama3_json", "mistral")),
        ("no_tools", "auto", "hermes"),
        ("no_tools", "granite", "granite"),
        ("granite", "mistral", "mistral"),
    ],
)
def test_the_parser_comes_from_the_template_or_the_flag(local, template, parser, expected):
    chat, _ = local(TEMPLATES[template], tool_call_parser=parser)
    assert chat.format.tools.name == expected


def test_a_template_with_an_unknown_call_format_is_not_given_the_tools(local):
    chat, _ = local("{{ 'Write <function=NAME>' if tools }}" + TEMPLATES["hermes"])
    text = chat.prompt_text(ASK, tools=TOOLS)
    assert "<function=" not in text
    assert '<tool_call>\n{"name": "TOOL_NAME"' in text


def test_a_template_with_no_system_role_gets_the_tools_from_the_user(local):
    refusal = "{{ raise_exception('no system') if messages[0].role == 'system' }}"
    chat, _ = local(refusal + TEMPLATES["no_tools"])
    assert chat.prompt_text(ASK, tools=TOOLS).startswith("<|user|>You can use these tools")


@pytest.mark.parametrize("shown", ["m.content | upper", "m.content * 2", "m.content[:3]"])
def test_a_template_that_rewrites_replies_gets_its_way(local, shown):
    message = "{{ " + shown + " if m.role == 'assistant' else m.content }}<|end|>"
    chat, ab = local("{% for m in messages %}" + message + "{% endfor %}")
    _, reply = chat.reply(ASK, [ab, ab, EOS])
    messages = [*ASK, reply, MORE]
    assert chat.prompt(messages) == chat.encode(chat.format.template.render(messages, True, {}))


def test_a_template_with_no_end_token_gets_none(local):
    chat, ab = local("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:")
    prompt, reply = chat.reply(ASK, [ab, EOS])
    rest = chat.encode("\nuser: More\nassistant:")
    assert chat.prompt([*ASK, reply, MORE]) == [*prompt, ab, *rest]


@pytest.mark.parametrize(
    "other",
    [{"messages": [user("Time?")]}, {"cache_salt": "b"}, {"chat_template_kwargs": {"a": 1}}],
)
def test_conversations_with_the_same_reply_keep_their_own_ids(local, other):
    chat, ab = local()
    ours, theirs = {"messages": ASK}, {"messages": ASK} | other

    def next_prompt(request):
        history = [*request["messages"], {"role": "assistant", "content": "abab"}, MORE]
        return chat.prompt(**request | {"messages": history})

    our_ids, their_ids = [ab, ab, EOS], [ab, *chat.encode("ab"), EOS]
    our_prompt, _ = chat.reply(tokens=our_ids, **ours)
    assert ab not in next_prompt(theirs)
    their_prompt, _ = chat.reply(tokens=their_ids, **theirs)
    assert_continues(next_prompt(ours), our_prompt, our_ids)
    assert_continues(next_prompt(theirs), their_prompt, their_ids)


def test_a_later_twin_does_not_change_a_running_conversation(local):
    chat, ab = local()
    _, first = chat.reply(ASK, [ab, EOS])
    prompt, second = chat.reply([*ASK, first, MORE], [ab, ab, EOS])
    chat.reply(ASK, [*chat.encode("ab"), EOS])
    assert_continues(chat.prompt([*ASK, first, MORE, second, MORE]), prompt, [ab, ab, EOS])


def test_twin_calls_are_told_apart_by_their_ids_but_need_not_keep_them(local):
    chat, _ = local()
    texts = ['<tool_call>{"name": "time"}', '<tool_call>{"name":"time"}']
    turns = [chat.reply(ASK, [*chat.encode(text), EOS], tools=TOOLS)[1] for text in texts]
    renamed = json.loads(json.dumps(turns[1]).replace("call_", "other_"))
    for message, text in zip([*turns, renamed], [*texts, texts[1]], strict=True):
        assert text + "<|end|>" in chat.prompt_text([*ASK, message, *results(message)], tools=TOOLS)


@pytest.mark.parametrize(
    ("fields", "seen", "kept"),
    [
        ({"stop": "b!"}, "aba", 1),
        ({"stop": "!"}, "abab", 2),
        ({"stop": "ab"}, "", 0),
        ({"stop": "!", "include_stop_str_in_output": True}, "abab!", 2),
        ({}, "abab!", 2),  # by a stop token
    ],
)
def test_what_a_stop_hid_from_the_client_is_not_restored(local, fields, seen, kept):
    chat, ab = local()
    prompt, reply = chat.reply(ASK, [ab, ab, *chat.encode("!?")], **fields)
    assert reply["content"] == seen
    rest = chat.encode(seen[2 * kept :] + "<|end|><|user|>More<|end|><|assistant|>")
    assert chat.prompt([*ASK, reply, MORE]) == [*prompt, *[ab] * kept, *rest]


def test_a_running_conversation_keeps_its_date_across_midnight(monkeypatch):
    class Clock(datetime):
        day_now = 1

        @classmethod
        def now(cls):
            return datetime(2031, 3, cls.day_now)

    monkeypatch.setattr(chat_turn, "datetime", Clock)
    chat, messages = LocalChat(GRANITE), list(ASK)
    for Clock.day_now in (1, 2, 3):
        assert "March 01, 2031" in chat.prompt_text(messages)
        messages += [chat.reply(messages, spelled_out(chat, "Sunny"))[1], MORE]
    messages[-2] = {"role": "assistant", "content": "An edit"}
    assert "March 01, 2031" in chat.prompt_text(messages)
    assert "March 03, 2031" in chat.prompt_text(ASK)


def test_results_sent_out_of_order_are_shown_in_the_order_of_their_calls(any_chat):
    calls = [{"id": id_, "function": {"name": "weather", "arguments": "{}"}} for id_ in "ab"]
    reply = {"role": "assistant", "tool_calls": calls}
    in_order = any_chat.prompt([*ASK, reply, *results(reply)], tools=TOOLS)
    assert any_chat.prompt([*ASK, reply, *reversed(results(reply))], tools=TOOLS) == in_order
