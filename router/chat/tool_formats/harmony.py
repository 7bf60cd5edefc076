"""gpt-oss's Harmony: a reply is messages, whose headers name a channel and perhaps a recipient.

`<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>commentary to=functions.f
<|constrain|>json<|message|>{...}` is a thought and a call. A call ends the reply.
"""

import re
from collections.abc import Sequence

from ..conversation import ReplyRules, ReplyStart, Schema
from ..cursor import Emit, Reading, ignore
from ..json_schema import arguments_schema
from ..lark import LarkWriter, literal, one_of
from ..reasoning import ReasoningFormat
from ..reply_stream import ReplyStream
from .base import NamedCall, ToolFormat, names_of, to_json
from .json_values import JsonReader

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CONSTRAIN = "<|constrain|>"
_NEXT = f"{_END}{_START}assistant"
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class HarmonyCalls(ToolFormat):
    name = "harmony"
    parallel = False
    reasoning = ReasoningFormat("harmony", f"{_CHANNEL}analysis{_MESSAGE}", _NEXT)

    def detect(self, template: str) -> bool:
        return all(token in template for token in (_START, _CHANNEL, _MESSAGE))

    @property
    def syntax(self) -> Sequence[str]:
        return (_CONSTRAIN,)

    def write(self, calls: Sequence[NamedCall]) -> str:
        return _NEXT.join(
            f" to=functions.{name}{_CHANNEL}commentary json{_MESSAGE}{to_json(arguments)}"
            for name, arguments in calls
        )

    def openers(self, calls: int) -> tuple[str, int]:
        return f"{_START}assistant to=", calls

    def write_remark(self, text: str) -> str:
        return f"{_START}assistant{_CHANNEL}analysis{_MESSAGE}{text}{_END}"

    def read_reply(self, reply: ReplyStream) -> Reading[None]:
        cursor, values = reply.cursor, JsonReader(reply.cursor, [_END])
        spoken: set[Emit] = set()
        has_header = reply.start != "continuing"
        while (yield from cursor.after_space()):
            header: list[str] = []
            if has_header and (yield from self._header_follows(reply)):
                found, _ = yield from cursor.until([_MESSAGE], header.append)
                if not found:
                    return
            recipient = _RECIPIENT.search(text := "".join(header))
            if recipient and reply.rules.allowed:
                yield from self._read_call(reply, recipient[1], values)
            else:
                reply.thinking = bool(recipient) or f"{_CHANNEL}analysis" in text
                emit = reply.add_reasoning if reply.thinking else reply.add_content
                emit("\n" if emit in spoken else "")
                spoken.add(emit)
                yield from self._read_text(reply, emit)
                reply.thinking = False
            has_header = True

    def reply_grammar(
        self, lark: LarkWriter, rules: ReplyRules, tags: ReasoningFormat | None, start: ReplyStart
    ) -> str:
        def header(channel: str) -> str:
            return lark.text(f"{_CHANNEL}{channel}{_MESSAGE}")

        text = lark.terminal(f"ANY & ~(ANY {literal(_END)} ANY)")
        answer = lark.answer(rules.answer) if rules.answer else text
        if start == "continuing":
            return answer
        kind = _json_kind(lark) if isinstance(rules.answer, Schema) else lark.text(_MESSAGE)
        ways = [] if rules.must_call else [f'{lark.text(_CHANNEL)} "final" {kind} {answer}']
        aside = f"{lark.until(_END)} {lark.text(f'{_START}assistant')}"
        if rules.allowed:
            remark = f"({header('commentary')} {aside})?" if rules.allows_prose else ""
            ways.append(f"{remark} {self._call_grammar(lark, rules)}")
        return f"({header('analysis')} {aside})* {one_of(ways)}"

    def _call_grammar(self, lark: LarkWriter, rules: ReplyRules) -> str:
        """The recipient may come before or after the channel."""
        channel = f'{lark.text(_CHANNEL)} "commentary"'
        kind = _json_kind(lark)
        calls = []
        for tool in rules.allowed:
            recipient = one_of(literal(f" to=functions.{name}") for name in names_of(tool, rules))
            arguments = lark.json(arguments_schema(tool, rules))
            calls.append(f"({channel} {recipient} | {recipient} {channel}) {kind} {arguments}")
        return lark.rule(one_of(calls))

    def _header_follows(self, reply: ReplyStream) -> Reading[bool]:
        for start in (_CHANNEL, _START, _MESSAGE, "to="):
            if (yield from reply.cursor.comes_next(start)):
                return True
        return reply.cursor.cut

    def _read_call(self, reply: ReplyStream, name: str, values: JsonReader) -> Reading[None]:
        cursor = reply.cursor
        reply.start_call(name)
        yield from cursor.skip_space()
        if (yield from cursor.peek()) == "{":
            is_whole = yield from values.read(reply.add_arguments)
            yield from self._read_text(reply, ignore)
        else:
            is_whole = (yield from self._read_text(reply, reply.add_arguments)) or not cursor.cut
        reply.unfinished += not is_whole

    def _read_text(self, reply: ReplyStream, emit: Emit) -> Reading[bool]:
        reply.awaited = {"<"} if emit == reply.add_content else set()
        found, withheld = yield from reply.cursor.until([_END, _START], emit)
        reply.awaited = set()
        if not found:
            emit(withheld)
        elif withheld.endswith(_START):  # it begins the next header
            reply.cursor.position -= len(_START)
        return found


def _json_kind(lark: LarkWriter) -> str:
    """The expression for the end of a JSON message's header."""
    return f'(" "? {lark.text(_CONSTRAIN)} "json" | " json")? {lark.text(_MESSAGE)}'
