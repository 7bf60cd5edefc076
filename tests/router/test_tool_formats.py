"""Every tool format writes, reads and enforces the same syntax, however a reply's text arrives."""

import json
import random
from dataclasses import replace

import jsonschema_rs
import llguidance
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.router.test_reply_parser import FRAGMENTS, seeded, split
from tests.support.chat_models import closed_object
from warmturn.common.errors import RequestError
from warmturn.decode.grammar.matcher import read_tokenizer
from warmturn.router.chat.conversation import Arguments, ReplyRules, TextConstraint, Tool
from warmturn.router.chat.lark import LarkWriter
from warmturn.router.chat.reasoning import THINK, find_reasoning_format
from warmturn.router.chat.reply_parser import ReplyParser
from warmturn.router.chat.tool_formats import TOOL_FORMATS, find_tool_format
from warmturn.router.text.stop_strings import StopStrings

NAMES = "hermes", "qwen3_coder", "glm45", "gemma4", "harmony", "kimi_k2", "deepseek_v3"
HERMES, QWEN, GLM, GEMMA, HARMONY, KIMI, DEEPSEEK = (find_tool_format(name, "") for name in NAMES)
MINIMAX = find_tool_format("minimax_m2", "")
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer"},
        "exact": {"type": "boolean"},
        "more": {"type": "object"},
        "note": {"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]},
    },
    "$defs": {"text": {"type": "string"}},
}
TOOLS = [Tool(name, "", SCHEMA, False, "") for name in ("time", "time_2")]
each_format = pytest.mark.parametrize("format", TOOL_FORMATS, ids=lambda f: type(f).__name__)


def parser(format, tags=THINK, tools=TOOLS, stops=()):
    return ReplyParser(format, ReplyRules(tools, tools), tags, "free", StopStrings(stops))


def read(format, pieces, cut=False, **options):
    reader = parser(format, **options)
    for piece in pieces:
        reader.add(piece)
    reader.finish(cut)
    message = reader.given.message()
    return message.reasoning, message.content, [(c.name, c.arguments) for c in message.calls]


def read_values(format, text, **options):
    reasoning, content, calls = whole = read(format, [text], **options)
    assert read(format, text, **options) == whole
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


def deepseek(text):
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "▁")


OSLO = [("time", {"city": "Oslo"})]
XML = "<function=time>\n<parameter=city>\nOslo\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("format", "text", "content"),
    [
        (QWEN, f"<tool_call>\n{XML}\n</tool_call>", ""),
        (QWEN, f"So.\n{XML}\n</tool_call>\nDone", "So.Done"),
        (QWEN, "<tool_call><function=time><parameter=city>Oslo</function></tool_call>", ""),
        (QWEN, "<tool_call><function=time><parameter=city>Oslo</parameter>", ""),
        (QWEN, f"<tool_call>\n{XML.removesuffix('</function>')}</tool_call>", ""),
        (QWEN, "<tool_call>\n<function=time>\n<parameter=city>\nOslo\n</tool_call>", ""),
        (GLM, "<tool_call>time<arg_key>city</arg_key><arg_value>Oslo</tool_call>", ""),
        (GLM, "<tool_call>time<arg_key>city</arg_key> <arg_value>Oslo</arg_value></tool_call>", ""),
        (GEMMA, '<|tool_call>call:time{ city: "Oslo", }<tool_call|>call: me', "call: me"),
        (GEMMA, '<|tool_call>call:time{<|"|>city<|"|>:Oslo}', ""),
        (
            DEEPSEEK,
            deepseek("So<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>time\n```json\n")
            + deepseek('{"city": "Oslo"}\n```<|tool_call_end|><|tool_calls_end|>'),
            "So",
        ),
        (
            KIMI,
            "<|tool_calls_section_begin|> <|tool_call_begin|> functions.time:12 "
            '<|tool_call_argument_begin|> {"city": "Oslo"} <|tool_call_end|>',
            "",
        ),
        (
            HARMONY,
            "<|channel|>commentary<|message|>So<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.time <|constrain|>json<|message|>{"city": "Oslo"}',
            "So",
        ),
    ],
)
def test_calls_as_models_write_them(format, text, content):
    assert read_values(format, text) == ("", content, OSLO)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("city", "12", "12"),
        ("city", " true\n", " true\n"),
        (
            "city",
            "<parameter=a>x</parameter> and </function>.",
            "<parameter=a>x</parameter> and </function>.",
        ),
        ("days", "12", 12),
        ("days", "some", "some"),
        pytest.param("days", "9" * 400 + "+1j", "9" * 400 + "+1j", id="overflow"),
        ("exact", "True", True),
        ("more", "{'a': [None, 'b']}", {"a": [None, "b"]}),
        ("more", "{'a': os.getcwd()}", "{'a': os.getcwd()}"),
        ("note", "null", None),
        ("note", "12", "12"),
        ("unknown", "[1]", [1]),
        ("unknown", "None", "None"),
    ],
)
@pytest.mark.parametrize("format", [QWEN, GLM, MINIMAX])
def test_an_unquoted_value_gets_its_type_from_the_schema(format, key, text, value):
    assert read_values(format, format.write([("time", {key: text})]))[2] == [("time", {key: value})]


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (QWEN, "Use <function=other>\n</function> or <tool_call> tags."),
        (GLM, "The <tool_call> tag is XML."),
        (GEMMA, "<|tool_call>call: me maybe"),
        (HARMONY, "No header, and a < b"),
    ],
)
def test_what_is_no_call_stays_content(format, text):
    assert read_values(format, text) == ("", text, [])


@pytest.mark.parametrize("format", [QWEN, GLM, MINIMAX])
@pytest.mark.parametrize("count", [1, -1])
def test_a_missing_closer_does_not_merge_arguments(format, count):
    calls = [("time", {"city": "Oslo", "days": 2}), *OSLO]
    text = format.write(calls).replace(format.after_value, "\n", count)
    assert read_values(format, text) == ("", "", calls)


@pytest.mark.parametrize("format", [QWEN, MINIMAX])
def test_a_missing_end_of_a_call_does_not_merge_calls(format):
    text = format.write(OSLO * 2).replace(format.after_arguments, "")
    assert read_values(format, text) == ("", "", OSLO * 2)


@pytest.mark.parametrize("format", [QWEN, GLM, MINIMAX])
def test_under_a_grammar_a_value_may_hold_other_tags(format):
    call = format.write([("time", {"days": 2})])
    calls = [("time", {"city": call.replace(format.after_value, ""), "more": {"a": call}})]
    tools = [replace(TOOLS[0], strict=True)]
    assert read_values(format, format.write(calls), tools=tools) == ("", "", calls)


def test_a_tools_schema_is_walked_once_for_all_of_a_replys_calls():
    class Counted(dict):
        walks = 0

        def items(self):
            self.walks += 1
            return super().items()

    properties = Counted(SCHEMA["properties"])
    tools = [Tool("time", "", {"properties": properties, "anyOf": [{}, {}, {}]}, False, "")]
    assert read_values(QWEN, QWEN.write(OSLO * 3), tools=tools)[2] == OSLO * 3
    assert properties.walks == 2  # `read_values` reads two replies


@pytest.mark.parametrize("format", [HERMES, KIMI, find_tool_format("mistral", "[ARGS]")])
def test_strings_that_never_close_are_read_in_linear_work(format, monkeypatch):
    def read_broken(count):
        reader, reads = parser(format), []
        at = reader.stream.cursor.at
        monkeypatch.setattr(reader.stream.cursor, "at", lambda *a: reads.append(1) or at(*a))
        text = format.write([("time", "HERE")]).replace('"HERE"', "HERE")
        text = text.replace("HERE", r"{\"city\": 1}") * count
        reader.add(text)
        reader.finish(cut=False)
        calls = reader.given.message().calls
        assert len(calls) == count
        assert sum(len(call.arguments) for call in calls) < len(text)
        return len(reads)

    assert read_broken(200) < 2.2 * read_broken(100)


@pytest.mark.parametrize("format", [HERMES, KIMI, DEEPSEEK])
def test_a_string_that_closes_may_hold_a_marker(format):
    calls = [("time", {"city": f'a {format.markers[0]} "b"'})]
    assert read_values(format, format.write(calls)) == ("", "", calls)


@pytest.mark.parametrize(("gap", "choice"), [("\n\n", "  a"), ("", " a "), ("", "\na")])
def test_a_choice_keeps_its_space_after_a_thought(gap, choice):
    rules = ReplyRules(answer=TextConstraint("choice", [choice], ""))
    reader = ReplyParser(HERMES, rules, THINK, "free", StopStrings(()))
    reader.add(f"<think>Hm</think>{gap}{choice}")
    reader.finish(cut=False)
    assert reader.given.message().content == choice


def test_a_call_in_a_thought_that_never_closes_is_a_call():
    text = "<think>I need <tool_call> for the time.\n" + HERMES.write(OSLO)
    assert read_values(HERMES, text) == ("I need <tool_call> for the time.", "", OSLO)
    assert read(HERMES, text, cut=True) == (text.removeprefix("<think>"), "", [])


@pytest.mark.parametrize(
    ("written", "value"),
    [('a 5" nail', 'a 5" nail'), ("a\n\tb", "a\n\tb"), (r"C:\dir\users", r"C:\dir\users")],
)
@pytest.mark.parametrize("format", [HERMES, KIMI, find_tool_format("mistral", "")])
def test_a_slip_in_a_string_is_mended_and_the_next_call_survives(format, written, value):
    text = format.write([("time", {"city": "HERE"}), *OSLO]).replace("HERE", written)
    assert read_values(format, text) == ("", "", [("time", {"city": value}), *OSLO])


@pytest.mark.parametrize("second", [{"city": "Oslo"}, {}])
@pytest.mark.parametrize("format", [HERMES, KIMI, DEEPSEEK])
def test_a_string_that_never_closes_does_not_swallow_the_next_call(format, second):
    text = format.write([("time", {"city": "HERE"}), ("time_2", second)]).replace('HERE"', "")
    assert read(format, [text]) == read(format, text)
    _, content, calls = read(format, text)
    assert (content, calls[1:]) == ("", [("time_2", json.dumps(second))])


@pytest.mark.parametrize(
    ("template", "text", "thought"),
    [
        ("<response></response>", "<response>Hello</response>", ""),
        ("<response></response>", "<think>Hm</think> <response>\nHello\n</response>\n", "Hm"),
        ("<channel|>", "<|channel>thought\nHm\n<channel|>Hello", "Hm"),
        ("[/THINK]", "[THINK]Hm[/THINK]Hello", "Hm"),
    ],
)
@pytest.mark.parametrize("tools", [TOOLS, []])
def test_each_models_tags_stay_out_of_content(template, text, thought, tools):
    tags = find_reasoning_format(template, [])
    assert read_values(HERMES, text, tags=tags, tools=tools) == (thought, "Hello", [])


def test_harmonys_channels():
    text = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Hi"
    assert read_values(HARMONY, text, tools=[]) == ("Hm", "Hi", [])


@pytest.mark.parametrize("format", [QWEN, GLM, GEMMA, HARMONY])
def test_a_long_string_argument_streams(format):
    reader = parser(format)
    reader.add(format.write([("time", {"city": "HERE"})]).partition("HERE")[0] + "x")
    assert reader.add("yz") == [Arguments(0, "yz")]


texts = st.text(st.sampled_from(' \n"\\<>{}:,猫a1'), max_size=6)
nested = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "city": texts,
        "days": st.integers(-(2**63), 2**63),
        "exact": st.booleans(),
        "more": st.dictionaries(st.sampled_from("ab"), nested),
    },
)
call_lists = st.lists(
    st.tuples(st.sampled_from(["time", "time_2"]), arguments), min_size=1, max_size=3
)


@each_format
@settings(seeded, max_examples=60)
@given(call_lists, st.data())
def test_written_calls_are_read_back(format, calls, data):
    _, content, found = read(format, split(data, format.write(calls)))
    assert (content, [(name, json.loads(written)) for name, written in found]) == ("", calls)


@each_format
@settings(seeded, max_examples=200)
@given(st.data(), st.booleans(), st.sampled_from([[], ["a\n"], ["{"]]))
def test_any_text_reads_the_same_in_any_pieces(format, data, cut, stops):
    call = format.write([("time", {"city": "a", "more": {"b": [1]}})])
    part = st.tuples(*[st.integers(0, len(call))] * 2).map(lambda ends: call[ends[0] : ends[1]])
    opening = st.integers(0, len(call)).map(lambda end: call[:end])
    words = st.sampled_from([call, *format.syntax, *FRAGMENTS, "<|end|>", "a"])
    text = "".join(data.draw(st.lists(part | opening | words, max_size=6)))
    whole = read(format, [text], cut, stops=stops)
    assert read(format, split(data, text), cut, stops=stops) == whole
    assert read(format, text, cut, stops=stops) == whole


@each_format
def test_a_cut_call_stays_out_of_content_and_is_not_passed_off_as_whole(format):
    text = format.write([("time", {"city": "Oslo", "days": 12})])
    for end in range(len('{"name": "ti'), len(text)):
        _, content, calls = read(format, text[:end], cut=True)
        assert content == ""
        for _, written in calls:
            assert '{"city": "Oslo", "days": 12}'.startswith(written)


STRICT = closed_object(
    code={"type": "string", "pattern": "^[A-Z]{2}/$"},
    kind={"enum": ["a", "ab", 7]},
    short={"type": ["string", "null"], "minLength": 1, "maxLength": 3},
    tree={"$ref": "#/$defs/tree"},
) | {
    "$defs": {
        "tree": closed_object(
            leaves={"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1},
            size={"type": "integer", "minimum": 1, "maximum": 20},
        )
    }
}
STRICT["properties"] = {"any": {"type": "boolean"}} | STRICT["properties"] | {"zero": {"const": 0}}


def compile_grammar(folder, format, tools, tags_are_tokens, **rules):
    """A matcher for forced calls, and its tokenizer: of bytes, and perhaps of the tags."""
    alphabet = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    words = " ".join([*format.syntax, "<|channel|> <|message|> <|end|> <|start|>"]).split()
    tags = {word for word in words if word[0] + word[-1] in ("<>", "[]") and word.count(">") < 2}
    inner.add_special_tokens(["<eos>", *sorted(tags if tags_are_tokens else ())])
    inner.save(str(folder / "tokenizer.json"))
    tokens = {t.content: id_ for id_, t in inner.get_added_tokens_decoder().items() if id_}
    lark, rules = LarkWriter(tokens), ReplyRules(tools, tools, must_call=True, **rules)
    source = lark.finish(format.reply_grammar(lark, rules, None, "free"), 0).source
    tokenizer = read_tokenizer(folder / "tokenizer.json", inner.get_vocab_size(), 0)
    matcher = llguidance.LLMatcher(tokenizer, source, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher, inner


def admits(grammar, text):
    matcher, tokens = grammar[0].deep_copy(), grammar[1].encode(text).ids
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@each_format
def test_a_grammar_allows_a_tools_short_name(tmp_path, format):
    grammar = compile_grammar(tmp_path, format, TOOLS[:1], True, aliases={"t": "time", "u": "x"})
    verdicts = [admits(grammar, format.write([(name, {})])) for name in ("time", "t", "u")]
    assert verdicts == [True, True, False]


@each_format
@pytest.mark.parametrize("tags_are_tokens", [True, False])
def test_whatever_the_grammar_allows_is_read_as_calls_that_fit(tmp_path, format, tags_are_tokens):
    tools = [Tool("time", "", STRICT, True, ""), Tool("time_2", "", closed_object(), True, "")]
    fresh, tokenizer = compile_grammar(tmp_path, format, tools, tags_are_tokens)
    rng, names = random.Random(0), set()
    for _ in range(12):
        matcher, tokens = fresh.deep_copy(), []
        while True:
            allowed = [id_ for id_, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.is_error(), (matcher.get_error(), tokenizer.decode(tokens, False))
            # Harmony's thoughts are free text, which a random walk would never leave.
            allowed = [
                id_ for id_ in allowed if len(allowed) > 2 or id_ != tokenizer.token_to_id("a")
            ] or allowed
            if (token := rng.choice(allowed)) == 0:
                break
            tokens.append(token)
            matcher.consume_token(token)
        _, content, calls = read_values(
            format, text := tokenizer.decode(tokens, False), tools=tools
        )
        assert (bool(calls), content) == (True, ""), text
        for name, written in calls:
            assert jsonschema_rs.is_valid(tools[name == "time_2"].parameters, written), text
            names.add(name)
    assert names == {"time", "time_2"}


@pytest.mark.parametrize("format", [QWEN, GEMMA])
@pytest.mark.parametrize(
    "keyword", [{"format": "path"}, {"pattern": "^(?!a)"}, {"not": {"const": ""}}]
)
def test_what_an_unquoted_string_cannot_be_held_to_is_refused_only_if_strict(
    tmp_path, format, keyword
):
    schema = closed_object(a={"type": "string"} | keyword)
    compile_grammar(tmp_path, format, [Tool("time", "", schema, False, "")], True)
    with pytest.raises(RequestError, match=f"'tools.0'.*'{next(iter(keyword))}'"):
        compile_grammar(tmp_path, format, [Tool("time", "", schema, True, "tools.0")], True)
