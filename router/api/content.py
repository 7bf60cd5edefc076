"""What every API does with content that is not plain text, and with a request's reasoning."""

import base64
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast, get_args

from ..chat.conversation import Conversation, Message
from ..chat.reasoning import Effort, ReasoningWish
from ..limits import MAX_TEXT_CHARACTERS
from .bodies import TemplateFields, check_json, name_of, unsupported

_SEAL = "warmturn1:"  # a version, since clients store what it marks
_MEDIA = {"image": "An image", "screenshot": "An image", "audio": "Audio", "video": "A video"}
_MEDIA |= {"file": "A file", "document": "A file"}


class LeftOutMedia:
    """An error would end an agent's run, so the model is told what it cannot see.

    A request with no tools and no results is refused, since its answer would only be wrong.
    """

    def __init__(self) -> None:
        self._first: tuple[str, Any] | None = None

    def note(self, kind: Any, param: str) -> str:
        """The text in place of a part of this type. `param` is the path of the type."""
        words = kind.split("_") if isinstance(kind, str) else []
        if not (what := next((_MEDIA[word] for word in words if word in _MEDIA), "")):
            raise unsupported(param, f"{name_of(kind)} parts")
        self._first = self._first or (param, kind)
        return f"[{what} was left out here: this model reads only text.]"

    def check(self, messages: Sequence[Message], has_tools: bool) -> None:
        if self._first and not (has_tools or any(m.role == "tool" for m in messages)):
            raise unsupported(self._first[0], f"{name_of(self._first[1])} parts, only text")


def continuing(conversation: Conversation) -> Conversation:
    """Makes the last message, which is the assistant's, the start of the reply."""
    *earlier, last = conversation.messages
    return replace(conversation, messages=earlier, prefill=last)


def template_variables(body: TemplateFields) -> dict[str, Any]:
    check_json(body.chat_template_kwargs, "chat_template_kwargs", MAX_TEXT_CHARACTERS)
    return body.chat_template_kwargs


def reasoning_wish(body: TemplateFields, effort: Any = None) -> ReasoningWish:
    """Values that no API defines are ignored, as are all of them by a template with no switch."""
    reasoning = body.reasoning if isinstance(body.reasoning, dict) else {}
    efforts = effort, body.reasoning_effort, reasoning.get("effort")
    asked = cast(Effort | None, next((e for e in efforts if e in get_args(Effort)), None))
    match body.thinking, reasoning.get("enabled"):
        case ({"type": "disabled"}, _) | (_, False):
            return ReasoningWish(False)
        case ({"type": "enabled"}, _) | (_, True):
            return ReasoningWish(True, asked)
        case {"type": "adaptive" | "between_tools"}, _:
            return ReasoningWish("adaptive", asked)
    return ReasoningWish(None, asked)


def seal(thought: str) -> str:
    """A thought as the opaque field that a client sends back. It is encoded, not encrypted."""
    return _SEAL + base64.b64encode(thought.encode()).decode()


def unseal(sealed: str) -> str:
    """Empty for another server's."""
    if sealed.startswith(_SEAL):
        with contextlib.suppress(ValueError):
            return base64.b64decode(sealed.removeprefix(_SEAL), validate=True).decode()
    return ""
