"""Small templates with the habits of real ones, and a checkpoint that says what it is told to."""

import json
from itertools import chain

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.support.checkpoints import SHAPE, write_scripted

_SPECIALS = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
_SPECIALS += ["<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]

# The prompt's last character picks a script: `cue`, or "=" after a tool's result.
_OPENING = (
    "{% if add_generation_prompt %}<|assistant|>"
    "{{ '=' if messages[-1].role == 'tool' or '<tool_response>' in messages[-1].content else cue }}"
    "{% endif %}"
)
_TOOLS = "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}"
_PLAIN = "<|{{ m.role }}|>{{ m.content + '<|end|>' }}"


def _template(message, before=_TOOLS):
    return before + "{% for m in messages %}" + message + "{% endfor %}" + _OPENING


def _with_calls(calls, otherwise=_PLAIN):
    return (
        "{% if m.tool_calls %}<|assistant|>" + calls + "<|end|>"
        "{% else %}" + otherwise + "{% endif %}"
    )


_HERMES = _with_calls(
    "{{ m.content }}{% for c in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}"
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
)
_TAKES_TURNS = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('take turns') }}{% endif %}"
    "{% endfor %}"
)
_MISTRAL_OTHERS = (
    "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('id') }}"
    "{% endif %}<|{{ m.role }}|> {{ m.content | trim }}<|end|>"
)

TEMPLATES = {
    "hermes": _template(_HERMES),
    # Names its marker, and then drops calls.
    "granite": _template(_PLAIN, before=_TOOLS + "{# <|tool_call|> #}"),
    # Writes only one call, and quotes results.
    "llama3_json": _template(
        _with_calls(
            "{% if m.tool_calls[1:] %}{{ raise_exception('one call') }}{% endif %}"
            "{% set f = m.tool_calls[0].function %}"
            "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
            "<|{{ m.role }}|>{{ m.content | tojson if m.role == 'tool' else m.content | trim }}"
            "<|end|>",
        ),
        before=_TOOLS + "{# <|start_header_id|>ipython #}",
    ),
    # Checks the order of roles and the length of ids.
    "mistral": _template(
        _with_calls(
            "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}",
            _MISTRAL_OTHERS,
        ),
        before=_TAKES_TURNS + _TOOLS,
    ),
    "mistral_named": _template(
        _with_calls(
            "{{ m.content }}{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}"
            "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
            _MISTRAL_OTHERS,
        ),
        before=_TAKES_TURNS + _TOOLS,
    ),
    "no_tools": _template("{% if m.role != 'tool' %}" + _PLAIN + "{% endif %}", before=""),
    # Shows past reasoning, and the time to the microsecond.
    "thinking": _template(
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}" + _HERMES,
        before="{{ strftime_now('%d %B %H:%M:%S.%f') if clock }}" + _TOOLS,
    ),
}


def tool(name, **fields):
    parameters = {
        "type": "object",
        "properties": {"city": {"type": "string", "enum": ["Oslo", "Rome"]}},
        "required": ["city"],
    }
    function = {"name": name, "description": f"Finds the {name}.", "parameters": parameters}
    return {"type": "function", "function": function | fields}


TOOLS = [tool("weather"), tool("time")]


def write_tokenizer(folder, phrases=(), added=()):
    """Each phrase is a token that no text is tokenized into. Returns the phrases' ids."""
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)

    def spell(text):
        return spelling.pre_tokenize_str(text)[0][0]

    # Leaving out the bytes that these tests never use makes room in the tiny vocabulary.
    characters = "".join(map(chr, [9, 10, *range(32, 127), *range(128, 256)])) + "猫🙂\ufffd"
    pieces = list(dict.fromkeys([*_SPECIALS, *spell(characters), *map(spell, phrases)]))
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = spelling, decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIALS)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    assert tokenizer.get_vocab_size() <= SHAPE["vocab_size"]
    tokenizer.save(str(folder / "tokenizer.json"))
    return {phrase: pieces.index(spell(phrase)) for phrase in phrases}


def write_text_only(folder, template, **tokens):
    """All that a router needs of a checkpoint."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPE))
    (folder / "chat_template.jinja").write_text(template)
    return write_tokenizer(folder, **tokens)


def write_speaker(folder, scripts):
    """After each script's cue, the model says its phrases, a token each, and ends."""
    ids = write_tokenizer(folder, [*scripts, *chain(*scripts.values())])
    tokenizer = (folder / "tokenizer.json").read_bytes()
    write_scripted(folder, [[ids[p] for p in (cue, *phrases)] for cue, phrases in scripts.items()])
    (folder / "tokenizer.json").write_bytes(tokenizer)
    return folder


def user(content):
    return {"role": "user", "content": content}


def results(message):
    """An answer to each of a message's calls."""
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": f"result {number}"}
        for number, call in enumerate(message["tool_calls"])
    ]


def cued(cue):
    return {"chat_template_kwargs": {"cue": cue}}


def closed_object(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
