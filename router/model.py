"""What the router knows of the model: its text handling and its defaults. It needs no weights."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from ..common.checkpoint import Checkpoint
from ..common.errors import RequestError, StartupError
from ..common.settings import RouterSettings
from .chat.chat_format import ChatFormat
from .chat.conversation import Conversation
from .text.chat_template import ChatTemplate, special_tokens
from .text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SamplingDefaults:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    max_new_tokens: int = 0  # 0 is no limit


@dataclass(frozen=True)
class Model:
    names: Sequence[str]  # in the API; the first is the main one
    config_digest: str
    vocabulary: int
    tokenizer: Tokenizer
    special_tokens: dict[str, str]
    chat_formats: dict[str, ChatFormat]  # by the template's name; a base model has none
    template_defaults: dict[str, Any]
    end_tokens: frozenset[int]
    defaults: SamplingDefaults

    @property
    def name(self) -> str:
        return self.names[0]

    def chat_format(self, with_tools: bool) -> ChatFormat | None:
        """That of the template which transformers would pick, or else of the only one."""
        order = ("tool_use", "default") if with_tools else ("default", "tool_use")
        return next((self.chat_formats[name] for name in order if name in self.chat_formats), None)

    def format_for(self, conversation: Conversation) -> ChatFormat:
        if found := self.chat_format(bool(conversation.tools)):
            return found
        raise RequestError(
            f"{self.name} has no chat template: use /v1/completions, or start the server "
            "with --chat-template",
            param="messages",
        )

    def describe_formats(self) -> dict[str, Any]:
        """For /status."""
        found = self.chat_format(with_tools=True)
        return {
            "tool_format": found and found.tools.name,
            "tool_format_is_generic": bool(found and found.is_generic),
            "reasoning_format": found and found.reasoning and found.reasoning.name,
        }

    def log_formats(self) -> None:
        if found := self.chat_format(with_tools=True):
            reasoning = found.reasoning.name if found.reasoning else "none"
            log.info("tool format: %s; reasoning format: %s", found.tools.name, reasoning)
            if found.is_generic:
                log.warning(
                    "the chat template has no known tool format, so tools get a generic prompt "
                    "that the model may not be trained on; --tool-call-parser names a format"
                )

    @classmethod
    def load(cls, checkpoint: Checkpoint, settings: RouterSettings) -> "Model":
        tokenizer = Tokenizer.load(checkpoint)
        generation = checkpoint.read_json("generation_config.json")
        # Gemma 3's text_config leaves its vocab_size to a default, which only workers know.
        default = tokenizer.size if "text_config" in checkpoint.config else None
        vocabulary = checkpoint.text_config.get("vocab_size", default)
        if not isinstance(vocabulary, int):
            raise StartupError(f"{checkpoint.name}: config.json has no vocab_size")
        # A checkpoint's files often name different end tokens. Any of them ends a reply.
        ends: list[Any] = [tokenizer.id_of(special_tokens(checkpoint).get("eos_token", ""))]
        for source in (generation, checkpoint.config, checkpoint.text_config):
            given = source.get("eos_token_id")
            ends += given if isinstance(given, list) else [given]
        end_tokens = frozenset(t for t in ends if isinstance(t, int) and 0 <= t < vocabulary)
        variables = _read_template_defaults(settings.default_chat_template_kwargs)
        templates = ChatTemplate.load(checkpoint, settings.chat_template, variables)
        for name in variables:
            if not any(name in template.source for template in templates.values()):
                log.warning("--default-chat-template-kwargs: the template has no '%s'", name)
        chat_formats = {
            name: ChatFormat(template, tokenizer, end_tokens, settings.tool_call_parser)
            for name, template in templates.items()
        }
        return cls(
            names=list(dict.fromkeys(settings.served_model_name or [checkpoint.name])),
            config_digest=checkpoint.config_digest(),
            vocabulary=vocabulary,
            tokenizer=tokenizer,
            special_tokens=special_tokens(checkpoint),
            chat_formats=chat_formats,
            template_defaults=variables,
            end_tokens=end_tokens,
            defaults=_read_defaults(generation, checkpoint.name),
        )


def _read_template_defaults(text: str | None) -> dict[str, Any]:
    try:
        variables = orjson.loads(text or "{}")
    except orjson.JSONDecodeError as error:
        raise StartupError(f"--default-chat-template-kwargs is not JSON: {error}") from error
    if not isinstance(variables, dict):
        raise StartupError("--default-chat-template-kwargs must be a JSON object")
    for name, value in variables.items():
        if value in ("false", "False"):  # a template would take it as true
            raise StartupError(f"--default-chat-template-kwargs: write {name}'s false unquoted")
    return variables


def _read_defaults(generation: dict[str, Any], model: str) -> SamplingDefaults:
    values: dict[str, Any] = {}
    for name, default in vars(SamplingDefaults()).items():
        if (value := generation.get(name)) is None:
            continue
        if type(value) not in (int, float) or not (0 <= value < 2**31 or name == "top_k"):
            raise StartupError(f"{model}: generation_config.json: {name} cannot be {value!r}")
        values[name] = type(default)(value)
    if generation.get("do_sample") is False:
        values["temperature"] = 0.0
    return SamplingDefaults(**values)
