"""Writes grammars in llguidance's dialect of Lark. Only a decode worker's sandbox runs them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from ...wire import worker_pb2 as pb
from ..limits import MAX_GRAMMAR_BYTES, over_limit
from .conversation import Schema, TextConstraint
from .json_schema import Json, enforceable, standalone

# JSON may have only the spacing that models are trained on. Given the choice, a small model can
# write whitespace until the token limit.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PARAMETER_BITS = 64  # of a parametric rule
_STEP_BYTES = 64  # what one step through a schema costs, since it may write nothing


class LarkWriter:
    """Collects a grammar's rules. Each method returns an expression to use in further rules.

    A small schema can stand for a huge grammar, so text and work are charged to one budget.
    """

    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        """`marker_tokens` has the ids of the markers that are single tokens."""
        self.marker_tokens = marker_tokens
        longest_first = sorted(marker_tokens, key=len, reverse=True)
        self._markers = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._grammar = pb.Grammar()
        self._lines = ["ANY: /(?s:.*)/", r"SPACE: /\s*/"]
        self._names: dict[tuple[str, str], str] = {}
        self._room = MAX_GRAMMAR_BYTES

    def charge(self, steps: int = 0, text: str = "") -> None:
        self._room -= steps * _STEP_BYTES + len(text.encode())
        if self._room < 0:
            raise over_limit(None, MAX_GRAMMAR_BYTES, "bytes of grammar for its tools and schemas")

    def finish(self, start: str, end_token: int) -> pb.Grammar:
        self._grammar.source = "\n".join([*self._lines, f"start: {start}"])
        self._grammar.end_token = end_token
        return self._grammar

    def rule(self, body: str, param: str = "", lazy: bool = False) -> str:
        """A `lazy` rule ends at its first match. Errors in a rule with a `param` name that."""
        known = len(self._lines)
        name = self._define("rule_", "[lazy]" * lazy, body)
        if param and len(self._lines) > known:
            self._grammar.schemas.add(line=known, param=param)
        return name

    def terminal(self, body: str) -> str:
        return self._define("TEXT_", "", body)

    def declare(self) -> str:
        """The name of a rule that refers to itself. `complete` gives it its body."""
        self._lines.append("")
        return f"rule_{len(self._lines) - 1}"

    def complete(self, name: str, body: str) -> None:
        self.charge(text=body)
        self._lines[int(name.removeprefix("rule_"))] = f"{name}: {body}"

    def any_order(self, items: Sequence[tuple[str, bool]]) -> str:
        """Each expression at most once, and once if it is required. Too many keep their order."""
        if not 1 < len(items) <= _PARAMETER_BITS:
            return self.rule(" ".join(item + "?" * (not needed) for item, needed in items) or '""')
        # A parametric rule, whose parameter has a bit for each item that has been written.
        name, required = f"rule_{len(self._lines)}", sum(needed for _, needed in items)
        ways = ['""' + (f" %if is_ones([0:{required}])" if required else "")]
        for bit, (item, _) in enumerate(sorted(items, key=lambda item: not item[1])):
            ways.append(f"{item} {name}::set_bit({bit}) %if bit_clear({bit})")
        self._lines.append(f"{name}::_ : {' | '.join(ways)}")
        self.charge(text=self._lines[-1])
        return f"{name}::0x0"

    def text(self, text: str) -> str:
        """Exactly this text, with each marker in it as its token."""
        tokens = self.marker_tokens
        pieces = filter(None, self._markers.split(text))
        return " ".join(f"<[{tokens[p]}]>" if p in tokens else literal(p) for p in pieces)

    def until(self, closer: str, allowed: str = "ANY") -> str:
        """Text that matches the terminal `allowed`, and then `closer`, which it cannot contain."""
        first, *rest = self._markers.split(closer, maxsplit=1)
        free = self.terminal(f"{allowed} & ~(ANY {literal(closer.strip())} ANY)")
        if not first:
            return f"{free} {self.text(closer)}"
        # The lexer never goes back, so text and a closer that is spelled out must be one lexeme.
        return f"{self.rule(f'{free} {literal(first)}', lazy=True)} {self.text(''.join(rest))}"

    def json(self, schema: Schema) -> str:
        options = _JSON_OPTIONS | {"lenient": not schema.strict}
        value = enforceable(schema) | {"x-guidance": options}
        return self.rule(f"%json {json.dumps(value)}", schema.param)

    def json_part(self, part: Json, root: Schema) -> str:
        """JSON that fits a part of `root`, which may refer to other parts."""
        return self.json(standalone(part, root, lambda: self.charge(steps=1)))

    def answer(self, answer: Schema | TextConstraint) -> str:
        if isinstance(answer, Schema):
            return self.json(answer)
        if answer.kind == "grammar":
            self._grammar.client_grammar = answer.texts[0]
            return self.rule("@client", answer.param)
        spell = regex if answer.kind == "regex" else literal
        return self.rule(one_of(map(spell, answer.texts)), answer.param)

    def _define(self, prefix: str, options: str, body: str) -> str:
        self.charge(text=body)
        if (key := (prefix + options, body)) not in self._names:
            self._names[key] = f"{prefix}{len(self._lines)}"
            self._lines.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    escapes = {"/": r"\/", "\n": r"\n", "\\\n": r"\n", "\\": "\\x"}  # the last stays an error
    return (
        "/(?:"
        + re.sub(r"\\.?|[/\n]", lambda m: escapes.get(m[0], m[0]), pattern, flags=re.S)
        + ")/"
    )


def one_of(ways: Iterable[str]) -> str:
    return f"({' | '.join(ways)})"
