"""How one model converses: all that is worked out at start-up from a template and a tokenizer."""

from collections.abc import Iterable

from ..text.chat_template import ChatTemplate
from ..text.stop_strings import StopStrings
from ..text.tokenizer import Tokenizer
from .conversation import Conversation, Message, ReplyRules, Role
from .layout import SAMPLE_TOOL, ToolLayout, sample_calls, sample_result
from .normalize import TemplateTakes
from .reasoning import ReasoningControl, find_reasoning_format
from .reply_parser import ReplyParser
from .tool_formats import find_tool_format
from .tool_formats.hermes import HermesCalls


class ChatFormat:
    def __init__(
        self, template: ChatTemplate, tokenizer: Tokenizer, end_tokens: frozenset[int], parser: str
    ) -> None:
        self.template = template
        found = find_tool_format(parser, template.source)
        layout = ToolLayout.probe(template, found, is_known=True) if found else None
        if layout and parser == "auto" and not _reads_its_own_calls(layout):
            layout = None
        # The model gets our description of the tools, in a syntax that it may not be trained on.
        self.is_generic = layout is None
        self.layout = layout or ToolLayout.probe(template, HermesCalls(), is_known=False)
        self.tools = tools = self.layout.format
        self.takes = _probe_orders(self.layout)
        self.reasoning = tags = tools.reasoning or find_reasoning_format(
            template.source, tokenizer.added
        )
        self.reasoning_control = ReasoningControl.probe(template)

        def tokens_in(texts: Iterable[str]) -> dict[str, int]:
            text = "\0".join(texts)
            return {name: id_ for name, id_ in tokenizer.marker_ids.items() if name in text}

        of_reasoning = tokens_in(
            [tags.opener, tags.closer, tags.answer_opener, tags.answer_closer] if tags else []
        )
        # The ids of those markers that are single tokens.
        self.marker_tokens = tokens_in(tools.syntax) | of_reasoning
        self._reasoning_tokens = frozenset(of_reasoning.values())
        self.end_texts = [text for token in end_tokens if (text := tokenizer.piece(token))]

    def tokens_to_parse(self, with_calls: bool) -> frozenset[int]:
        """Special tokens that must reach the reply's parser, though a client never sees them."""
        return frozenset(self.marker_tokens.values()) if with_calls else self._reasoning_tokens


def _reads_its_own_calls(layout: ToolLayout) -> bool:
    """False for a template that has a known format's markers, and another syntax between them."""
    if not layout.writes_calls:
        return True
    messages = [Message("user", "a_question"), sample_calls(1), sample_result(1)]
    text = layout.render(Conversation(messages, [SAMPLE_TOOL])).partition("a_question")[2]
    rules = ReplyRules([SAMPLE_TOOL], [SAMPLE_TOOL])
    parser = ReplyParser(layout.format, rules, None, "free", StopStrings(()))
    parser.add(text)
    parser.finish(cut=False)
    calls = [(call.name, call.parsed_arguments()) for call in parser.given.message().calls]
    return calls[:1] == [("look", {"at": "place_1"})]


def _probe_orders(layout: ToolLayout) -> TemplateTakes:
    def shows(*orders: str) -> bool:
        """Each letter is a message: system, user, assistant, a call, two calls, or a result."""
        roles: dict[str, Role] = {"s": "system", "u": "user", "a": "assistant"}
        fixed = {"c": sample_calls(1), "C": sample_calls(1, 2), "r": sample_result(1)}
        return all(
            layout.shows(
                [fixed.get(x) or Message(roles[x], f"text_{i}") for i, x in enumerate(order)],
                tools,
            )
            for order in orders
            for tools in ([SAMPLE_TOOL], [])
            if tools or "c" not in order.lower()
        )

    system, parallel = layout.takes_system_message, layout.format.parallel
    later: dict[Role, str] = {
        "user": "sus susau usuau",
        "assistant": "uasu uas uasau",
        "tool": "ucrs ucrsau",
    }
    return TemplateTakes(
        system=system,
        several_systems=shows("ssu", "ssuau"),
        system_after=[role for role, orders in later.items() if system and shows(*orders.split())],
        users_in_a_row=shows("uu", "uauu"),
        replies_in_a_row=shows("uaau", "uacr"),
        reply_first=shows("au", *["sau"] * system),
        no_user=shows("cr", *["s", "scr"] * system),
        user_after_result=shows("ucru", "ucruau"),
        missing_result=parallel and shows("uc", "ucau", "uCrau", "ucu", "uaau"),
        late_result=layout.writes_results and shows("ucur", "ucaur", "ucaurau"),
        several_calls=parallel,
    )
