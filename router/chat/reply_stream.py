"""What a `ToolFormat` reads a reply from, and what it gives the reply's parts to."""

import secrets
from functools import cached_property

from ..text.stop_strings import StopStrings
from .conversation import (
    Arguments,
    CallStart,
    Content,
    Part,
    Reasoning,
    ReplyRules,
    ReplyStart,
    Tool,
)
from .cursor import Cursor
from .reasoning import ReasoningFormat


class ReplyStream:
    """Stop strings apply here, to content only. Once one has matched, no further part is taken."""

    def __init__(
        self, rules: ReplyRules, tags: ReasoningFormat | None, start: ReplyStart, stops: StopStrings
    ) -> None:
        self.rules, self.tags, self.start, self._stops = rules, tags, start, stops
        self.cursor = Cursor()
        self.parts: list[Part] = []  # the parser takes them away
        self.thinking = start == "thinking"
        self.calls = 0
        self.unfinished = 0  # calls whose arguments never closed
        # A reader sets these so that plain content can bypass the cursor.
        self.is_plain = False  # all that is still to come is content
        self.awaited: set[str] = set()  # while content is read, the markers' first characters
        self.bypassed = 0  # characters
        self.stopped_at = 0  # the length of the reply's text that a stop string left

    @cached_property
    def tools(self) -> dict[str, Tool]:
        """The offered tools, by every name that a call may use."""
        tools = {tool.name: tool for tool in self.rules.offered}
        return {alias: tools[name] for alias, name in self.rules.aliases.items()} | tools

    def add_content(self, text: str) -> None:
        """`text` must end at the cursor."""
        if (stops := self._stops).strings:
            if stops.found:
                return
            text = stops.add(text)
            self.stopped_at = self.bypassed + self.cursor.position - stops.hidden
        if text:
            self.parts.append(Content(text))

    def end_content(self) -> None:
        """Gives out what was held back as the possible start of a stop string."""
        if self._stops.strings and (withheld := self._stops.flush()):
            self.parts.append(Content(withheld))

    def add_reasoning(self, text: str) -> None:
        if text:
            self._add(Reasoning(text))

    def start_call(self, name: str) -> None:
        name = self.tools[name].name if name in self.tools else name
        self._add(CallStart(self.calls, f"call_{secrets.token_hex(12)}", name))
        self.calls += not self._stops.found

    def add_arguments(self, text: str) -> None:
        if text:
            self._add(Arguments(self.calls - 1, text))

    def _add(self, part: Part) -> None:
        if not self._stops.found:
            self.end_content()
            self.parts.append(part)
