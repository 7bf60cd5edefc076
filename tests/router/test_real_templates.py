"""The published templates of every family that is served or planned, against transformers."""

import json
import random
import re

import pytest
import transformers

from tests.support.chat_models import user
from tests.support.real_templates import real_templates, write_text_files
from tests.support.turns import LocalChat
from warmturn.router.chat.conversation import Call, Conversation, Message, ReplyRules, Tool
from warmturn.router.chat.reply_parser import ReplyParser
from warmturn.router.text.stop_strings import StopStrings

pytestmark = pytest.mark.long

COUNT = 95
VARIABLES = {"functions": "[]", "datetime": "today"}  # FireFunction's template needs these
PARAMETERS = {
    "type": "object",
    "properties": {
        "all": {"type": "boolean", "description": "All"},
        "count": {"type": "integer", "description": "How many"},
        "name": {"type": "string", "description": "A name"},
        "tags": {"type": "array", "items": {"type": "string"}, "description": "Tags"},
        "text": {"type": "string", "description": "Text"},
    },
    "required": ["text"],
}
FUNCTION = {"name": "edit", "description": "w_purpose", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"all": True, "count": 3, "name": "42", "tags": ["a"], "text": ' if a < b:\n  "猫"\n'}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    made = {}
    for name, (_, format, ends) in real_templates().items():
        folder = tmp_path_factory.mktemp("template")
        write_text_files(folder, name)
        chat = made[name] = LocalChat(folder, default_chat_template_kwargs=json.dumps(VARIABLES))
        chat.expected_format, chat.ends = format, ends
        chat.oracle = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return made


def for_each(chats, check):
    """Templates are not test parameters, since collecting the tests would then download them."""
    failures = []
    for name, chat in chats.items():
        try:
            check(chat)
        except Exception as error:
            error.add_note(f"with the template {name}")
            failures.append(error)
    if failures:
        raise ExceptionGroup(f"{len(failures)} of {len(chats)} templates", failures)


def conversation(chat, order):
    """A letter for each message: system, user, assistant, a call with text or without (c, n),
    two calls (C), and the result of the oldest open call. A thought (t) goes with the next reply.
    """
    messages, waiting, thought, calls = [], [], {}, 0
    for place, letter in enumerate(order):
        word = f"w_{place:02}"
        if letter == "t":
            thought = {"reasoning_content": f"thought_{place}"}
        elif letter in "su":
            messages.append({"role": {"s": "system", "u": "user"}[letter], "content": word})
        elif letter == "r":
            messages.append({"role": "tool", "tool_call_id": waiting.pop(0), "content": word})
            messages[-1]["name"] = "edit"
        else:
            messages.append(
                {"role": "assistant", "content": "" if letter in "nC" else word} | thought
            )
            thought = {}
            for number in range({"a": 0, "C": 2}.get(letter, 1)):
                is_kimi = chat.expected_format == "kimi_k2"
                waiting.append(f"functions.edit:{calls}" if is_kimi else f"{calls:09}")
                function = {"name": "edit", "arguments": {"text": f"w_{place:02}{'xy'[number]}"}}
                call = {"id": waiting[-1], "type": "function", "function": function}
                messages[-1].setdefault("tool_calls", []).append(call)
                calls += 1
    return messages


def words_in(value):
    return re.findall(r"w_\d\d[xy]?", value if isinstance(value, str) else json.dumps(value))


def from_oracle(chat, messages, **options):
    try:
        return chat.oracle.apply_chat_template(messages, tokenize=False, **VARIABLES, **options)
    except Exception:  # a template can fail in any way
        return ""


def test_the_count_and_each_templates_format(chats):
    def check(chat):
        assert (None if chat.format.is_generic else chat.format.tools.name) == chat.expected_format

    for_each(chats, check)
    assert len(chats) == COUNT


ORDERS = "u su uau suau sutau ssu uu unr sunr utnr ucr uCrr unrnr unrau unru sus uasu unrs au uaau"


def test_the_prompt_is_transformers_wherever_that_loses_nothing(chats):
    counts = {"equal": 0, "mended": 0}

    def check(chat):
        for order, tools in [(o, t) for o in ORDERS.split() for t in (None, TOOLS)]:
            messages = conversation(chat, order)
            if not tools and "r" in order:
                continue
            ours = chat.prompt_text(messages, tools=tools)
            if "message.thinking" in chat.format.template.source:
                for message in messages:
                    message |= {"thinking": t} if (t := message.get("reasoning_content")) else {}
            theirs = from_oracle(chat, messages, tools=tools, add_generation_prompt=True)
            is_whole = words_in(theirs) == words_in(messages) and bool(tools) == (
                "w_purpose" in theirs
            )
            further = conversation(chat, order + "au")  # the next turn must be possible too
            is_whole &= words_in(from_oracle(chat, further, tools=tools)) == words_in(further)
            # Two things are changed though nothing is lost: tools that the template would move in
            # each turn, and a prompt that asks for calls in a syntax which is not known.
            moves = chat.format.layout.moves_tools and order.count("u") > 1
            if is_whole and not (tools and (moves or chat.format.is_generic)):
                assert ours == theirs, order
                counts["equal"] += 1
            else:
                assert sorted(words_in(ours)) == sorted(words_in(messages)), order
                assert ours.count("w_purpose") >= bool(tools), order
                counts["mended"] += 1

    for_each(chats, check)
    print(len(chats), "templates:", counts)
    assert counts["equal"] > counts["mended"]


def test_a_prefill_ends_the_prompt_where_transformers_ends_it(chats):
    def check(chat):
        for text in ("It is", "It is "):
            messages = [user("Weather?"), {"role": "assistant", "content": text}]
            ours = chat.prompt_text(messages, continue_final_message=True)
            tools = None if chat.format.layout.takes_no_tools else []
            assert ours == from_oracle(chat, messages, tools=tools, continue_final_message=True)

    for_each(chats, check)


def own_calls(chat, count):
    """Calls as the template writes them, or as the format does if the template writes none."""
    format = chat.format.tools
    written = format.write([("edit", ARGUMENTS)] * count)
    if chat.format.is_generic:
        return written
    # DeepSeek's templates take arguments only as text, and some write calls only without content.
    as_text = json.dumps(ARGUMENTS, ensure_ascii=False)
    for content, arguments in [(c, a) for a in (ARGUMENTS, as_text) for c in ("", None)]:
        question, reply = conversation(chat, "uC")
        reply["content"], reply["tool_calls"] = content, reply["tool_calls"][:count]
        for call in reply["tool_calls"]:
            call["function"]["arguments"] = arguments
        text = from_oracle(chat, [question, reply], tools=TOOLS).partition("w_00")[2]
        if (
            "count" in text
            and (at := text.find(written[:4] if written[0] in " {" else format.markers[0])) >= 0
        ):
            return re.split("|".join(map(re.escape, chat.ends)), text[at:])[0]
    return written


def opening(chat, start, thought):
    """What a model writes before its answer, when it has this thought."""
    tags = chat.format.reasoning
    if not tags or (start == "answering" and tags.name != "harmony"):
        return "", ""
    return ("" if start == "thinking" else tags.opener) + f"\n{thought}\n{tags.closer}", thought


def start_of(chat, messages):
    (prompt,) = chat.job(messages, tools=TOOLS).prompts
    return prompt.choices[0]._parser.stream.start


def test_a_reply_in_the_templates_syntax_is_read_alike_at_every_split(chats):
    tools = [Tool("edit", "", PARAMETERS, False, "")]

    def check(chat):
        format, start = chat.format, start_of(chat, [user("Hi")])
        before, thought = opening(chat, start, "Let me see.")
        for count in (1, 2) if format.tools.parallel else (1,):
            text = before + own_calls(chat, count)
            for pieces in [list(text), *([text[:at], text[at:]] for at in range(len(text)))]:
                rules = ReplyRules(tools, tools)
                parser = ReplyParser(format.tools, rules, format.reasoning, start, StopStrings(()))
                for piece in pieces:
                    parser.add(piece)
                parser.finish(cut=False)
                reply = parser.given.message()
                assert (reply.reasoning.strip(), reply.content, parser.called) == (
                    thought,
                    "",
                    True,
                ), text
                calls = [(call.name, json.loads(call.arguments)) for call in reply.calls]
                assert calls == [("edit", ARGUMENTS)] * count, text

    for_each(chats, check)


def test_the_grammar_takes_a_reply_in_the_formats_syntax_and_no_wrong_type(chats):
    strict = [{"type": "function", "function": FUNCTION | {"strict": True}}]

    def check(chat):
        before, _ = opening(chat, start_of(chat, [user("Hi")]), "Let me see.")
        for choice in ("auto", "required"):
            for arguments, fits in ((ARGUMENTS, True), (ARGUMENTS | {"count": "many"}, False)):
                matcher = chat.matcher([user("Hi")], tools=strict, tool_choice=choice)
                calls = [("edit", arguments)] * (1 + chat.format.tools.parallel)
                tokens = chat.encode(text := before + chat.format.tools.write(calls))
                taken = matcher.try_consume_tokens(tokens)
                assert (taken == len(tokens) and matcher.is_accepting()) == fits, (
                    choice,
                    taken,
                    text,
                )

    for_each(chats, check)


def own_reply(chat, thinks, count):
    """All that the template writes after its prompt for a reply with calls, or None if it does
    not write that prompt again.
    """
    switches = dict.fromkeys(chat.format.reasoning_control.switches, thinks)
    tools, question = [Tool("edit", "", PARAMETERS, True, "")], Message("user", "Hi")
    arguments = json.dumps(ARGUMENTS, ensure_ascii=False)
    calls = tuple(Call(f"{n:09}", "edit", arguments) for n in range(count))
    reply = Message("assistant", "", "Let me see." * thinks, calls)
    render, variables = chat.format.layout.render, VARIABLES | switches
    prompt = render(Conversation([question], tools, variables))
    whole = render(Conversation([question, reply], tools, variables, add_generation_prompt=False))
    if not whole.startswith(prompt):
        return None, switches
    return re.split("|".join(map(re.escape, chat.ends)), whole[len(prompt) :])[0], switches


def is_admitted(chat, text, **fields):
    matcher, tokens = chat.matcher([user("Hi")], **fields), chat.encode(text)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def test_the_grammar_takes_a_reply_as_its_template_writes_it(chats):
    strict = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    whole = set()

    def check(chat):
        for count in (1, 2) if chat.format.tools.parallel else (1,):
            before, _ = opening(chat, start_of(chat, [user("Hi")]), "Let me see.")
            replies = [(before + own_calls(chat, count), {})]
            if not chat.format.is_generic:
                replies += [own_reply(chat, thinks, count) for thinks in (True, False)]
            for place, (text, switches) in enumerate(replies):
                for choice in ("auto", "required") if text is not None else ():
                    fields = {"tool_choice": choice, "chat_template_kwargs": switches}
                    # One template prints a list as Python does, and a grammar allows only JSON.
                    as_json = text.replace("['a']", '["a"]')
                    assert is_admitted(chat, as_json, tools=strict, **fields), (choice, text)
                    whole.update([chat.expected_format] if place else [])

    for_each(chats, check)
    assert whole >= {"glm45", "hermes", "minimax_m2", "mistral", "qwen3_coder"}


def test_the_grammar_takes_an_answer_in_the_models_wrapping(chats):
    answer = '{"text": "a"}'
    fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": PARAMETERS}}}

    def check(chat):
        tags = chat.format.reasoning
        if tags and tags.answer_opener:
            text = f"<think>Hm</think><response>{answer}</response>"
            call = f"<think>Hm</think><response>{own_calls(chat, 1)}</response>"
            assert is_admitted(chat, call, tools=TOOLS, tool_choice="required")
            assert is_admitted(chat, call, tools=TOOLS, parallel_tool_calls=False)
        elif chat.expected_format == "harmony":
            text = f"<|channel|>final <|constrain|>json<|message|>{answer}"
        else:
            return
        assert is_admitted(chat, text, **fields)
        _, reply = chat.reply([user("Hi")], chat.encode(text + chat.ends[0]), **fields)
        assert reply["content"] == answer

    for_each(chats, check)


def test_each_turn_of_an_agent_extends_the_last_ones_ids(chats):
    system = {"role": "system", "content": "Be brief."}
    reminder = {"role": "developer", "content": "Mind the time."}

    def check(chat):
        chat.records.clear()
        messages, known = [system, system, user("Context"), user("Task"), reminder], []
        final = "<|channel|>final<|message|>" * (chat.expected_format == "harmony")
        script = [
            (1, [reminder]),
            (2, []),
            (0, [user("More")]),
            (1, [user("Stop")]),
            (0, [reminder]),
        ]
        for turn, (calls, after) in enumerate([*script, (0, [])]):
            text, _ = opening(chat, start_of(chat, messages), f"Thought {turn}")
            calls = min(calls, 1 + chat.format.tools.parallel)
            text += own_calls(chat, calls) if calls else f"{final}Answer {turn}"
            sampled = chat.encode(text + chat.ends[-1 if calls else 0])
            prompt, reply = chat.reply(messages, sampled, tools=TOOLS)
            assert prompt[: len(known)] == known, turn
            assert len(reply.get("tool_calls", [])) == calls
            known = prompt + sampled[:-1]
            results = [
                {"role": "tool", "tool_call_id": call["id"], "content": f"Result {turn}"}
                for call in reply.get("tool_calls", [])
            ]
            messages += [reply, *results, *after]

    for_each(chats, check)


def test_any_order_of_messages_is_shown_whole_and_keeps_its_tokens(chats):
    def random_order(rng):
        order, waiting = "", 0
        for _ in range(rng.randint(1, 9)):
            order += (letter := rng.choice("ssuuuacnC" + "rrrrrrr" * (waiting > 0)))
            waiting += {"c": 1, "n": 1, "C": 2, "r": -1}.get(letter, 0)
        return order

    def check(chat):
        rng, final = (
            random.Random(chat.format.template.source),
            "<|channel|>final<|message|>" * (chat.expected_format == "harmony"),
        )
        for order in (random_order(rng) for _ in range(12)):
            given = conversation(chat, order)
            assert sorted(words_in(chat.prompt_text(given, tools=TOOLS))) == sorted(
                words_in(given)
            ), order
            # The same again, with the model making each reply in its turn.
            messages, known, ids = [user("Hi")], [], []
            for message in [*given, {"role": "assistant", "content": "End"}]:
                if message["role"] != "assistant":
                    messages.append(
                        message | ({"tool_call_id": ids.pop(0)} if "name" in message else {})
                    )
                    continue
                count = len(message.get("tool_calls", []))
                if messages[-1]["role"] == "assistant" or count > 1 + chat.format.tools.parallel:
                    break
                text, _ = opening(chat, start_of(chat, messages), "Hm")
                text += own_calls(chat, count) if count else final + message["content"]
                sampled = chat.encode(text + chat.ends[-1 if count else 0])
                prompt, reply = chat.reply(messages, sampled, tools=TOOLS)
                assert prompt[: len(known)] == known, order
                known = prompt + sampled[:-1]
                messages.append(reply)
                ids += [call["id"] for call in reply.get("tool_calls", [])]

    for_each(chats, check)
