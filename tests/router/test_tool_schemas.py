"""How the formats whose arguments are not JSON enforce a schema, and what that may cost."""

import itertools
import re

import jsonschema_rs
import pytest

from tests.router.test_tool_formats import (
    GEMMA,
    GLM,
    HERMES,
    MINIMAX,
    QWEN,
    admits,
    compile_grammar,
    read_values,
)
from tests.support.chat_models import closed_object
from warmturn.common.errors import RequestError
from warmturn.router.api.openai.custom_grammar import pattern_of
from warmturn.router.api.openai.schemas import CustomFormat
from warmturn.router.chat.conversation import ReplyRules, Tool
from warmturn.router.chat.lark import LarkWriter

each_format = pytest.mark.parametrize("format", [QWEN, GLM, MINIMAX, GEMMA], ids=lambda f: f.name)
STRING, INTEGER, NULL = ({"type": kind} for kind in ("string", "integer", "null"))
POINT = closed_object(k=INTEGER)
VALUES = [None, True, 1, 2, 3, 10, 1.5, [], [[]], [{"k": 1}], {}, {"k": 1}, {"k": "a"}, {"z": 1}]
VALUES += ["", "a", "bb", "1", " 3", "3 apples", "None", "null", "True", "{'z': 1}", "1,2", "$5 a"]


def tagged_object(tag):
    return closed_object(k={"const": tag})


def check(folder, format, schema, good, others, strict=True):
    """The `good` arguments are allowed and read back, and all that are allowed fit the schema."""
    tools = [Tool("f", "", schema, strict, "")]
    for tags_are_tokens in (True, False):
        grammar = compile_grammar(folder, format, tools, tags_are_tokens)
        for arguments in good:
            assert admits(grammar, text := format.write([("f", arguments)])), text
            assert read_values(format, text, tools=tools)[2] == [("f", arguments)]
        for arguments in others:
            if admits(grammar, text := format.write([("f", arguments)])):
                ((_, found),) = read_values(format, text, tools=tools)[2]
                assert jsonschema_rs.is_valid(schema, found), text


@each_format
@pytest.mark.parametrize(
    ("schema", "good"),
    [
        ({"anyOf": [STRING, POINT]}, ["a", "1", {"k": 1}]),
        ({"anyOf": [STRING, INTEGER | {"minimum": 5}]}, ["3 apples", "1,2", 10]),
        ({"anyOf": [STRING | {"minLength": 7}, NULL, INTEGER]}, ["3 apples", None, 3]),
        ({"anyOf": [{"enum": ["None", "a"]}, NULL]}, ["None", None]),
        ({"enum": ["1", 2]}, ["1", 2]),
        ({"type": ["string", "null"], "enum": ["a", "bb"]}, ["a"]),
        ({"type": ["string", "number"], "enum": ["a", 1, 1.5]}, ["a", 1, 1.5]),
        ({"properties": {"k": INTEGER}, "required": ["k"]}, [{"k": 1}, "a", 1]),
        (INTEGER | {"enum": [1, 10], "minimum": 5}, [10]),
        (STRING | {"enum": ["a", "bb"], "minLength": 2}, ["bb"]),
        ({"enum": [1, 2], "const": 2}, [2]),
        (INTEGER | {"minimum": 3, "anyOf": [{"minimum": 1}, {"maximum": 2}]}, [3, 10]),
        ({"allOf": [{"enum": [1, 2, "a"]}, {"enum": [2, 3]}]}, [2]),
        ({"allOf": [POINT, {"properties": {"z": INTEGER}}]}, [{"k": 1}]),
        ({"oneOf": [{"const": "a"}, {"const": "bb"}, INTEGER]}, ["a", "bb", 1]),
        ({"oneOf": [tagged_object(1), tagged_object("a")]}, [{"k": 1}, {"k": "a"}]),
        (STRING | {"pattern": r"\$[0-9]"}, ["$5 a"]),
        (STRING | {"pattern": r"[$^]5"}, ["a $5 a"]),
        (STRING | {"pattern": r"\^$"}, ["a^"]),
        ({}, ["a", 1, None, {"z": 1}]),
    ],
)
def test_a_strict_value_fits_its_schema(tmp_path, format, schema, good):
    good, others = ([{"a": value} for value in values] for values in (good, VALUES))
    check(tmp_path, format, closed_object(a=schema), good, others)


@each_format
def test_a_parent_and_its_branch_both_apply(tmp_path, format):
    branches = [{"properties": {key: INTEGER}, "required": [key]} for key in "xy"]
    branches[1]["properties"]["id"] = {"minimum": 5}
    schema = {"properties": {"id": INTEGER}, "required": ["id"], "anyOf": branches}
    others = [{"x": 1}, {"id": 1}, {"id": 1, "y": 1}, {"id": "a", "y": 1}]
    check(tmp_path, format, schema, [{"id": 1, "x": 1}, {"id": 5, "y": 1}], others)


@each_format
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("pointer", "item"),
    [
        ("#", {"a": None, "b": []}),
        ("#/properties/a", {"k": 1}),
        ("#/properties/a/anyOf/0", {"k": 1}),
    ],
)
def test_a_pointer_starts_at_the_tools_schema(tmp_path, format, strict, pointer, item):
    items = {"type": "array", "items": {"$ref": pointer}}
    schema = closed_object(a={"anyOf": [POINT, NULL]}, b=items)
    others = [{"a": None, "b": [value]} for value in VALUES]
    check(tmp_path, format, schema, [{"a": None, "b": [item]}], others, strict)


@each_format
@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [STRING, {"const": "a"}]}, "oneOf"),
        ({"oneOf": [POINT, tagged_object(1)]}, "oneOf"),
        ({"enum": ["a", "b"], "pattern": "a"}, "pattern"),
        (STRING | {"pattern": "a", "allOf": [{"pattern": "b"}]}, "pattern"),
        ({"anyOf": [STRING, STRING | {"not": {}}]}, "not"),
        ({"anyOf": [INTEGER, {"$ref": "#/properties/a"}]}, "$ref"),
        ({"$ref": "#anchor"}, "$ref"),
        ({"type": "array", "items": {"$ref": "#/nowhere"}}, "$ref"),
        (STRING | {"enum": [1]}, "no value"),
        (STRING | {"minLength": 2, "maxLength": 1}, "no value"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_strict(tmp_path, format, schema, keyword):
    schema = closed_object(a=schema)
    compile_grammar(tmp_path, format, [Tool("f", "", schema, False, "")], True)
    with pytest.raises(RequestError, match=f"'tools.0'.*{re.escape(keyword)}"):
        compile_grammar(tmp_path, format, [Tool("f", "", schema, True, "tools.0")], True)


@pytest.mark.parametrize("key", ["xs:id", "ids[]", "[a", "a,b", "a}", '"a', " a", "a<b"])
def test_any_key_of_gemmas_is_read_back(tmp_path, key):
    check(tmp_path, GEMMA, closed_object(**{key: INTEGER}), [{key: 1}], [])


def test_an_open_key_of_gemmas_does_not_begin_a_string(tmp_path):
    grammar = compile_grammar(tmp_path, GEMMA, [Tool("f", "", {}, True, "")], True)
    texts = [f"<|tool_call>call:f{{{key}:1}}<tool_call|>" for key in ("a", '"a')]
    assert [admits(grammar, text) for text in texts] == [True, False]


@pytest.mark.parametrize("format", [QWEN, GLM, MINIMAX])
def test_tagged_arguments_come_in_any_order_but_once(tmp_path, format):
    schema = closed_object(a=INTEGER, ab=INTEGER, c=INTEGER) | {"required": ["ab", "c"]}
    grammar = compile_grammar(tmp_path, format, [Tool("f", "", schema, True, "")], True)
    for keys in (k for n in range(4) for k in itertools.product(["a", "ab", "c"], repeat=n)):
        written = "".join(format.write_arguments({key: 1}) for key in keys)
        text = format.write([("f", {})]).replace(
            format.after_arguments, written + format.after_arguments
        )
        assert admits(grammar, text) == (len(set(keys)) == len(keys) and {"ab", "c"} <= set(keys))


@pytest.mark.parametrize("count", [64, 65])
def test_many_tagged_arguments_may_come_in_the_schemas_order(tmp_path, count):
    keys = [f"p{n}" for n in range(count)]
    good, short = dict.fromkeys(keys, 1), dict.fromkeys(keys[:-1], 1)
    check(tmp_path, QWEN, closed_object(**dict.fromkeys(keys, INTEGER)), [good], [short])


def source_of(format, *schemas):
    tools = [Tool(f"f{n}", "", schema, False, "") for n, schema in enumerate(schemas)]
    lark, rules = LarkWriter({}), ReplyRules(tools, tools, must_call=True)
    return lark.finish(format.reply_grammar(lark, rules, None, "free"), 0).source


def minimums(count):
    return {"anyOf": [INTEGER | {"minimum": n} for n in range(count)]}


def referring(count, target):
    properties = {f"p{n}": {"$ref": "#/$defs/shared", "title": str(n)} for n in range(count)}
    return {"properties": properties, "$defs": {"shared": target}}


@each_format
def test_a_shared_schema_is_written_once(format):
    assert source_of(format, referring(400, minimums(400))).count('"minimum": 399') == 1


@pytest.mark.parametrize("format", [QWEN, GEMMA])
def test_a_grammar_has_no_annotations_and_no_unused_definitions(format):
    point = POINT | {"description": "needless"}
    schema = closed_object(description={"type": "array", "items": {"$ref": "#/$defs/point"}})
    source = source_of(format, schema | {"$defs": {"point": point, "other": {"const": "unused"}}})
    assert [word in source for word in ("description", "needless", "unused")] == [1, 0, 0]
    assert "needless" not in source_of(HERMES, point)
    assert source_of(HERMES, point | {"title": "a"}) != source_of(HERMES, point | {"title": "b"})


LONG = "a" * 200_000
COSTLY = {
    "products": closed_object(a={"allOf": [minimums(10)] * 10}),
    "branches": referring(1000, INTEGER) | {"anyOf": [{"required": [str(n)]} for n in range(999)]},
    "patterns": closed_object(a={"pattern": LONG, "anyOf": [{"minLength": n} for n in range(999)]}),
    "keys": closed_object(**{LONG: INTEGER}) | {"anyOf": [{"minItems": n} for n in range(999)]},
    "merges": {"allOf": [closed_object(a={"minimum": n}) for n in range(5000)]},
}


@pytest.mark.parametrize("format", [QWEN, GEMMA])
@pytest.mark.parametrize("name", COSTLY)
def test_a_small_schema_that_stands_for_a_huge_grammar_is_refused(format, name):
    with pytest.raises(RequestError, match="limit of 8,388,608 bytes of grammar") as error:
        source_of(format, COSTLY[name])
    assert error.value.code == "limit_exceeded"


@pytest.mark.parametrize("format", [QWEN, GEMMA, HERMES])
def test_all_of_a_requests_tools_share_the_limit(format):
    schema = closed_object(a={"const": LONG})
    source_of(format, schema)
    with pytest.raises(RequestError, match="bytes of grammar"):
        source_of(format, *[schema] * 50)


def test_a_small_custom_grammar_does_not_become_a_large_pattern():
    rules = "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(10))
    assert (
        pattern_of(CustomFormat(type="grammar", definition=f'start: r0\n{rules}r10: "a"')) is None
    )


@pytest.mark.parametrize(
    ("definition", "body"), [(r"a\$", r"a\$"), (r"^a\\$", r"a\\"), (r"\^a\$$", r"\^a\$")]
)
def test_only_an_anchor_is_taken_off_a_custom_regex(definition, body):
    format = CustomFormat(type="grammar", syntax="regex", definition=definition)
    assert pattern_of(format) == f"^(?:{body})$"
