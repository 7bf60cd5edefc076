"""How one model converses: its template, and its way of calling tools and of thinking."""

from dataclasses import dataclass

from ..text.chat_template import ChatTemplate
from ..text.tokenizer import Tokenizer
from .formats import (
    MISTRAL_CALL_ID,
    THOUGHT_FORMATS,
    CallFormat,
    ThoughtFormat,
    find_call_format,
)
from .tool_layout import ToolLayout


@dataclass(frozen=True)
class Dialect:
    template: ChatTemplate
    layout: ToolLayout
    thoughts: ThoughtFormat | None
    marker_tokens: dict[str, int]  # of the markers that have a token of their own
    end_tokens: dict[str, int]

    @classmethod
    def find(
        cls, template: ChatTemplate, tokenizer: Tokenizer, end_tokens: frozenset[int], parser: str
    ) -> "Dialect":
        layout = ToolLayout.probe(template, find_call_format(parser, template.source))
        thoughts = next(
            (
                candidate
                for candidate in THOUGHT_FORMATS
                if candidate.closer in template.source or candidate.closer in tokenizer.added
            ),
            None,
        )
        markers = _call_markers(layout.format)
        markers += [thoughts.opener, thoughts.closer] if thoughts else []
        return cls(
            template,
            layout,
            thoughts,
            {marker: tokenizer.added[marker] for marker in markers if marker in tokenizer.added},
            {text: token for token in end_tokens if (text := tokenizer.piece(token))},
        )

    @property
    def calls(self) -> CallFormat:
        return self.layout.format

    def tokens_to_parse(self, with_calls: bool) -> frozenset[int]:
        """Special tokens that must reach the parser, though a client never sees them."""
        unwanted = [] if with_calls else _call_markers(self.calls)
        return frozenset(t for marker, t in self.marker_tokens.items() if marker not in unwanted)


def _call_markers(calls: CallFormat) -> list[str]:
    named = [calls.arguments_marker, MISTRAL_CALL_ID] if calls.arguments_marker else []
    return [*calls.markers, calls.closer, *named]
