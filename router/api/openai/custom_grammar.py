"""Turns a custom tool's grammar into one regular expression.

The model writes the tool's input as a string argument, which its format may quote. A `pattern` can
be enforced through any quoting, and a grammar cannot. Without recursion, the two say the same.
"""

import json
import re

from ...limits import MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH
from .schemas import CustomFormat

_LEAST_ROOM, _GROWTH = 32 << 10, 8
_STRING = r'"(?:\\.|[^"\\\n])*"'
_TOKEN = re.compile(
    r"[ \t\r]+|(?://|#).*|->[ \t]*\w+"  # space, comments and aliases say nothing of the text
    rf"|(?P<range>{_STRING}\.\.{_STRING})|(?P<string>{_STRING}i?)"
    r"|(?P<regex>/(?:\\.|[^/\\\n])+/[imsux]*)"
    r"|(?P<repeat>~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?|\{\d+(?:,\d*)?\})"
    r"|(?P<defined>(?<![^\n])[ \t]*[?!]?\w+(?:\.\d+)?[ \t]*:)"
    r"|(?P<common>%import[ \t]+common\.\w+)|(?P<name>\w+)|(?P<sign>[][()|?*+])|\n|(?P<other>.)"
)
_SIGNS = {"(": "(?:", "[": "(?:(?:", "]": ")?)"}
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "NUMBER": _NUMBER,
    "SIGNED_NUMBER": "[+-]?" + _NUMBER,
    "LETTER": "[A-Za-z]",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "ESCAPED_STRING": r'"(?:\\.|[^"\\\n])*"',
}


def pattern_of(format: CustomFormat) -> str | None:
    """None for a Lark grammar that is recursive or too large, or has what is not read here."""
    if format.syntax == "regex":
        body = re.sub(r"(\\.)|\A\^|\$\Z", r"\1", format.definition, flags=re.S)
        return f"^(?:{body})$"
    try:
        return f"^{_Inliner(format.definition).expand('start', 0)}$"
    except (KeyError, ValueError):
        return None


class _Inliner:
    def __init__(self, grammar: str) -> None:
        self._rules: dict[str, list[re.Match[str]]] = {}
        self._expanded: dict[str, str] = {}
        # For all the expansions, since each may double the last. It grows with the grammar, so
        # that the limits on a request's tools bound the expansions of all of them together.
        self._room = min(_LEAST_ROOM + _GROWTH * len(grammar), MAX_SCHEMA_BYTES)
        body: list[re.Match[str]] = []
        for token in _TOKEN.finditer(re.sub(r"(?m)^[ \t]+", "", grammar)):
            if token.lastgroup == "defined":
                body = self._rules[re.split("[.: \t]", token[0].lstrip("?!"))[0]] = []
            elif token.lastgroup == "common":
                name = token[0].rpartition(".")[2]
                self._expanded[name] = f"(?:{_COMMON[name]})"
            elif token.lastgroup == "other":
                raise ValueError(token[0])
            elif token.lastgroup:
                body.append(token)

    def expand(self, name: str, depth: int) -> str:
        if name not in self._expanded:
            if depth > MAX_SCHEMA_DEPTH:
                raise ValueError(name)
            body = self._rules.pop(name)  # so that a rule which reaches itself is not found
            self._expanded[name] = f"(?:{''.join(self._piece(token, depth) for token in body)})"
        self._room -= len(self._expanded[name])
        if self._room < 0:
            raise ValueError(name)
        return self._expanded[name]

    def _piece(self, token: re.Match[str], depth: int) -> str:
        text = token[0]
        match token.lastgroup:
            case "name":
                return self.expand(text, depth + 1)
            case "string":
                return f"(?{'i' * text.endswith('i')}:{_escaped(text.removesuffix('i'))})"
            case "range":
                return f"[{'-'.join(map(_escaped, re.findall(_STRING, text)))}]"
            case "regex":
                body, _, flags = text[1:].rpartition("/")
                return f"(?{flags}:{body})"
            case "repeat" if text.startswith("~"):
                return "{" + ",".join(re.findall(r"\d+", text)) + "}"
        return _SIGNS.get(text, text)


def _escaped(quoted: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in json.loads(quoted))
