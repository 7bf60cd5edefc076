"""Renders a conversation with the checkpoint's Jinja template, in a sandbox."""

import hashlib
import json
import time
from collections.abc import Iterable, Iterator, Sized
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...common.checkpoint import Checkpoint
from ...common.errors import RequestError, StartupError
from ..limits import MAX_TEXT_CHARACTERS

# A rendering's budget of CPU time. Real templates take a fraction of this on the largest request.
_SECONDS, _SECONDS_A_MESSAGE = 4.0, 0.001
_MAX_LENGTH = 2 * MAX_TEXT_CHARACTERS
_MAX_BITS = 1 << 16
# These filters and methods allocate as much memory as a numeric argument tells them to.
_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "batch", "slice"}
_MAX_PADDING = 4096
_DICT_ATTRIBUTES = frozenset(dir(dict))


class OverBudget(SecurityError):
    """A template exceeds its bounds on time or size."""


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, defaults: dict[str, Any]) -> None:
        self._sandbox = environment = _BoundedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        self.source, self.digest = source, hashlib.sha256(source.encode()).hexdigest()
        self._template = environment.load_bounded(source)
        self._defaults = {"tools": None, "documents": None} | defaults

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, override: str | None, defaults: dict[str, Any] | None = None
    ) -> dict[str, "ChatTemplate"]:
        """Those of "default" and "tool_use" that there are. A base model has neither."""
        folder = checkpoint.folder
        files = {
            "default": folder / "chat_template.jinja",
            "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
        }
        files = {"default": Path(override)} if override else files
        sources = {name: _read(path) for name, path in files.items() if override or path.is_file()}
        if override and not sources["default"].strip():
            raise StartupError(f"the chat template {override} is empty")
        try:
            return {
                name: cls(source, special_tokens(checkpoint) | (defaults or {}))
                for name, source in (sources or _from_json(checkpoint)).items()
                if source and name in files
            }
        except jinja2.TemplateSyntaxError as error:
            where = f"the chat template of {override or checkpoint.name}, line {error.lineno}"
            raise StartupError(f"{where}: {error.message}") from error

    def render(
        self,
        messages: list[dict[str, Any]],
        add_generation_prompt: bool,
        extra: dict[str, Any],
        now: datetime | None = None,
    ) -> str:
        given = {
            "messages": messages,
            "add_generation_prompt": add_generation_prompt,
            "strftime_now": lambda pattern: (now or datetime.now()).strftime(pattern),
        }
        seconds = _SECONDS + _SECONDS_A_MESSAGE * len(messages)
        try:
            return self._sandbox.run(self._template, self._defaults | extra | given, seconds)
        except Exception as error:  # a template can fail in any way that Python can
            message = f"the model's chat template rejects these messages: {str(error)[:1000]}"
            raise RequestError(message, param="messages") from error


def special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, as text."""
    settings = checkpoint.read_json("special_tokens_map.json")
    settings |= {k: v for k, v in checkpoint.read_json("tokenizer_config.json").items() if v}
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in tokens.items() if isinstance(text, str)}


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read the chat template {path}: {error}") from error


def _from_json(checkpoint: Checkpoint) -> dict[str, str]:
    for name in ("chat_template.json", "tokenizer_config.json"):
        match checkpoint.read_json(name).get("chat_template"):
            case str(source):
                return {"default": source}
            case list(named):
                entries = (item for item in named if isinstance(item, dict))
                return {str(item.get("name")): str(item.get("template", "")) for item in entries}
            case dict(named):
                return {key: str(source) for key, source in named.items()}
    return {}


class _Budget:
    """A rendering's deadline, in its thread's CPU time so that a busy machine fails no template."""

    def __init__(self, seconds: float) -> None:
        self._end = time.thread_time() + seconds
        self._soonest = time.monotonic() + seconds  # a clock that is far cheaper to read

    def check(self) -> None:
        if time.monotonic() > self._soonest and time.thread_time() > self._end:
            raise OverBudget("it runs for too long")


_budget: ContextVar[_Budget] = ContextVar("budget")


class _BoundedEnvironment(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with bounds on a template's time and on the size of what it builds."""

    intercepted_binops = frozenset({"*", "**", "+"})

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        del self.globals["lipsum"]
        self._safe: set[tuple[type, str]] = set()
        self.filters.update(_each=_each, _bounded=_bounded, _padding=_padding)

    def load_bounded(self, source: str) -> jinja2.Template:
        tree = self.parse(source)
        _add_checks(tree).set_environment(self)
        template = self.from_string(tree)
        template.globals = dict(template.globals)  # each rendering copies it, slowly if a ChainMap
        return template

    def run(self, template: jinja2.Template, variables: dict[str, Any], seconds: float) -> str:
        _budget.set(_Budget(seconds))
        return template.render(variables)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Jinja joins the output of a template, a macro or a block with this."""
        kept, length = [], 0
        for piece in pieces:
            _check_length(length := length + len(piece))
            kept.append(piece)
        return "".join(kept)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja would find `message.role` only after raising and catching an AttributeError."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Caches Jinja's answer, which takes a dozen type checks and depends on no value."""
        if (key := (type(obj), attr)) in self._safe:
            return True
        is_safe = super().is_safe_attribute(obj, attr, value)
        if is_safe and key[0] in (str, dict, list, LoopContext):
            self._safe.add(key)
        return is_safe

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+" and type(left) is type(right) is str:  # most of what templates do
            _check_length(len(left) + len(right))
            _budget.get().check()
            return left + right
        if operator != "+" and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length()
            if max(bits, right.bit_length()) > _MAX_BITS:
                raise OverBudget("it computes a number that is too large")
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, Sized) and isinstance(times, int):
                    _check_length(len(repeated) * times)
        return _bounded(context, super().call_binop(context, operator, left, right))


def _add_checks(node: nodes.Node) -> nodes.Node:
    """Puts time and size checks into a parsed template, at every loop, call and filter."""
    for name, value in node.iter_fields():
        if isinstance(value, nodes.Node):
            checked = _add_checks(value)
            # Jinja needs these to stay the kind of node that they are.
            is_fixed = name in ("call", "filter") or (name == "node" and _is_block_filter(value))
            setattr(node, name, value if is_fixed else checked)
        elif isinstance(value, list):
            value[:] = [_add_checks(x) if isinstance(x, nodes.Node) else x for x in value]
    if isinstance(node, nodes.For):
        node.iter = _through("_each", node.iter)
    if isinstance(node, nodes.Filter | nodes.Call) and _name_of(node) in _PADDING:
        node.args = [_through("_padding", argument) for argument in node.args]
        for keyword in node.kwargs:
            keyword.value = _through("_padding", keyword.value)
    if isinstance(node, nodes.Filter | nodes.Call | nodes.Concat):
        return _through("_bounded", node)
    return node


def _is_block_filter(node: nodes.Node | None) -> bool:
    return node is None or (isinstance(node, nodes.Filter) and _is_block_filter(node.node))


def _name_of(node: nodes.Filter | nodes.Call) -> str:
    return node.name if isinstance(node, nodes.Filter) else getattr(node.node, "attr", "")


def _through(check: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, check, [], [], None, None, lineno=node.lineno)


# These filters take the context only so that Jinja does not run them at compile time.
@jinja2.pass_context
def _each(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _budget.get().check()
        yield item


@jinja2.pass_context
def _bounded(context: Context, value: Any) -> Any:
    _budget.get().check()
    if isinstance(value, (str, list, tuple)):
        _check_length(len(value))
    return value


@jinja2.pass_context
def _padding(context: Context, value: Any) -> Any:
    if isinstance(value, int) and value > _MAX_PADDING:
        raise OverBudget(f"it pads by more than {_MAX_PADDING:,}")
    return value


def _check_length(length: int) -> None:
    if length > _MAX_LENGTH:
        raise OverBudget(f"it writes more than {_MAX_LENGTH:,} characters")
