"""One setting, as its dataclass field declares it, and the ways to spell its name and its value.

Beside typer's `help`, `min`, `max`, `metavar` and `hidden`, a field's metadata may hold:

- `alias`: a second name.
- `argument`: it is positional, as well as a flag.
- `first`: it takes the first of several values, since a server's config may list more.
- `guarded`: doing without it is unsafe, so an empty value stops the start.
- `phrases`: it is a list whose items may have spaces, so a variable is not split into words.
- `secret`: it is guarded, and kept off command lines and out of messages.
"""

import contextlib
import dataclasses
import json
import re
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from .vllm import SYNONYMS

OWN_METADATA = ("alias", "argument", "first", "guarded", "phrases", "secret")
SWITCH_WORDS = {
    **dict.fromkeys(("true", "yes", "on", "1", "t", "y"), True),
    **dict.fromkeys(("false", "no", "off", "0", "f", "n"), False),
}


@dataclass(frozen=True)
class Setting:
    name: str
    annotation: Any
    default: Any
    metadata: Mapping[str, Any]

    @property
    def kind(self) -> Any:
        """The annotation, without `| None`."""
        optional = typing.get_origin(self.annotation) in (types.UnionType, typing.Union)
        return typing.get_args(self.annotation)[0] if optional else self.annotation

    @property
    def repeatable(self) -> bool:
        return typing.get_origin(self.kind) is list

    @property
    def argument(self) -> bool:
        return "argument" in self.metadata

    @property
    def secret(self) -> bool:
        return "secret" in self.metadata

    @property
    def guarded(self) -> bool:
        return self.secret or "guarded" in self.metadata

    @property
    def names(self) -> list[str]:
        alias = self.metadata.get("alias")
        return [self.name, fold(alias)] if alias else [self.name]

    def read(self, texts: list[str]) -> str | bool | list[str] | None:
        """Returns the value as typer spells it, or None for the default. Raises ValueError."""
        if self.repeatable:
            return [item for text in texts for item in _items(text)]
        if "first" in self.metadata:
            texts = _items(texts[0])[:1] or texts
        if len(texts) > 1:
            raise ValueError(f"takes one value, and was given {len(texts)}")
        (text,) = texts
        if self.secret:
            return _secret(text)
        if (word := text.strip().lower()) in SYNONYMS.get(self.name, {}):
            return SYNONYMS[self.name][word]
        if self.kind is bool:
            return read_switch(text)
        if self.kind is int:
            return _count(text)
        if typing.get_origin(self.kind) is Literal:
            choices = typing.get_args(self.kind)
            if (choice := _find(text, choices)) is None:
                raise ValueError(f"takes one of {', '.join(choices)}, not {text!r}")
            return choice
        # A metavar such as `learned|off|SECONDS` lists words among other values.
        words = tuple(filter(str.islower, self.metadata.get("metavar", "").split("|")))
        return _find(text, words) or text


def settings_of(group: Any) -> list[Setting]:
    """The settings of a dataclass. A required one has the default `dataclasses.MISSING`."""
    hints = typing.get_type_hints(group)
    return [
        Setting(
            field.name,
            hints[field.name],
            field.default_factory() if callable(field.default_factory) else field.default,
            field.metadata,
        )
        for field in dataclasses.fields(group)
    ]


def fold(key: str) -> str:
    """`max_model_len` for `--max-model-len`, `MAX_MODEL_LEN` and the like."""
    return key.strip().lstrip("-").lower().replace("-", "_")


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_switch(text: str) -> bool:
    if (state := SWITCH_WORDS.get(text.strip().lower())) is None:
        raise ValueError(f"takes true or false, not {text!r}")
    return state


def _find(text: str, choices: tuple[str, ...]) -> str | None:
    return next((choice for choice in choices if fold(choice) == fold(text)), None)


def _count(text: str) -> str:
    """Expands vLLM's suffixes: 32k is 32,000 and 32K is 32,768."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", text.strip())):
        return text
    number, suffix = match.groups()
    base = 1024 if suffix.isupper() else 1000
    count = Decimal(number) * base ** ("kmgt".index(suffix.lower()) + 1)
    if count != int(count):
        raise ValueError(f"takes a whole number, and {text} is {count}")
    return str(int(count))


def _items(text: str) -> list[str]:
    """The items of a JSON list, which is how vLLM takes several values, or else the text."""
    with contextlib.suppress(ValueError):
        if isinstance(items := json.loads(text), list):
            return [str(item) for item in items]
    return [text]


def _secret(text: str) -> str:
    secret = text.strip()  # one that came from a file often ends with a newline
    if not secret.isprintable():
        raise ValueError("has a line break or another unprintable character")
    return secret
