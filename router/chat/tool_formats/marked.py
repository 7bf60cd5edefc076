"""The usual shape of a reply: a thought in tags, and then prose in which markers announce calls."""

from abc import abstractmethod
from collections.abc import Callable

from ..conversation import ReplyRules, ReplyStart, Schema, TextConstraint
from ..cursor import Reading, ignore
from ..lark import LarkWriter, literal, one_of
from ..reasoning import ReasoningFormat
from ..reply_stream import ReplyStream
from .base import ToolFormat

# Reads the calls after a marker, or after none if that is empty. It returns False if the text is no
# call, and then leaves the cursor where it was.
ReadCalls = Callable[[str], Reading[bool]]

# At the token limit, this much of a marker is taken for a call: "<tool", but not "<t".
_TELLING_CHARACTERS = 5
# The newlines that templates put around thoughts and calls. Unbounded, they could fill a reply.
_GAP = r"/\n{1,4}/?"


class MarkedCalls(ToolFormat):
    markers: tuple[str, ...]  # each announces calls; the router writes the first
    slips: tuple[str, ...] = ()  # read as markers too, but a grammar does not allow them
    bare = ""  # a reply that starts with this may be calls, with no marker
    marker_optional = False  # the model normally writes no marker, so neither does the router
    grouped = False  # one marker announces all of a message's calls

    @abstractmethod
    def call_reader(self, reply: ReplyStream) -> ReadCalls: ...

    @abstractmethod
    def calls_grammar(self, lark: LarkWriter, rules: ReplyRules) -> str:
        """The expression for what follows the first marker."""

    def bare_pattern(self, rules: ReplyRules) -> str:
        """The terminal for prose that begins like a call with no marker."""
        return f"SPACE {literal(self.bare)} ANY"

    def openers(self, calls: int) -> tuple[str, int]:
        return self.markers[0], 1 if self.grouped else calls

    def read_reply(self, reply: ReplyStream) -> Reading[None]:
        cursor, tags = reply.cursor, reply.tags
        markers = [*self.markers, *self.slips] if reply.rules.allowed else []
        read_calls, answer_closer = self.call_reader(reply), ""
        if tags and (reply.thinking or reply.start != "continuing"):
            if (yield from cursor.take(tags.opener)) or reply.thinking:
                yield from _read_thought(reply, tags.closer, markers, read_calls)
            if tags.answer_opener and (yield from cursor.take(tags.answer_opener)):
                yield from _skip_gap(reply)
                answer_closer = tags.answer_closer
        if isinstance(reply.rules.answer, Schema) and reply.start != "continuing":
            yield from _skip_gap(reply)
        if markers and self.bare and (yield from cursor.comes_next(self.bare)):
            yield from read_calls("")
        if ends := [*markers, *filter(None, [answer_closer])]:
            yield from _read_content(reply, ends, answer_closer, read_calls)
        else:
            reply.add_content(cursor.rest())
            reply.is_plain = True

    def reply_grammar(
        self, lark: LarkWriter, rules: ReplyRules, tags: ReasoningFormat | None, start: ReplyStart
    ) -> str:
        prose = lark.terminal(f"ANY & ~({self._call_like(lark, rules)})") * rules.allows_prose
        answer = rules.answer if not rules.must_call else None
        replies = [prose] if prose else []
        if rules.allowed:
            calls = lark.rule(self.calls_grammar(lark, rules))
            replies.append(f'{self._announcement(lark, rules, prose)} {calls} "\\n"?')
        if isinstance(answer, Schema):
            replies.append(lark.answer(answer))
        if replies and tags and tags.answer_opener and start != "continuing":
            inner = lark.rule(one_of(replies))
            opener, closer = lark.text(tags.answer_opener), lark.text(tags.answer_closer)
            # Where the opener is spelled out, the lexer takes it for the start of prose.
            wrapped = f"{inner} ({closer})?" if prose else inner
            replies = [wrapped, f"{opener} {_GAP} {inner} ({closer})?"]
        may_think = tags is not None and start in ("free", "thinking")
        gap = _GAP if rules.allowed or may_think else ""
        ways = [f"{gap} {one_of(replies)}"] if replies else []
        # Newlines before a text constraint would be content, unless they follow a thought.
        text = [lark.answer(answer)] if isinstance(answer, TextConstraint) else []
        if tags is None or not may_think:
            return one_of(ways + text)
        thought = lark.until(tags.closer)
        after = one_of(ways + [f"{_GAP if _has_gap(rules) else ''} {each}" for each in text])
        if start == "thinking":
            return f"{thought} {after}"
        return one_of([f"{_GAP} {lark.text(tags.opener)} {thought} {after}", *ways, *text])

    def _announcement(self, lark: LarkWriter, rules: ReplyRules, prose: str) -> str:
        """The expression for any prose before the first call, and for that call's marker."""
        if prose:
            unlike = [f"ANY {literal(slip)} ANY" for slip in self.slips]
            unlike += [self.bare_pattern(rules)] if self.bare else []
            spelled = f"(ANY {one_of(map(literal, self.markers))})"
            ways = [lark.rule(spelled + "".join(f" & ~({each})" for each in unlike), lazy=True)]
            ways += [f"{prose}? {lark.text(m)}" for m in self.markers if m in lark.marker_tokens]
        else:
            ways = list(map(lark.text, self.markers))
        return one_of(ways) + ("?" if self.marker_optional or (prose and self.bare) else "")

    def _call_like(self, lark: LarkWriter, rules: ReplyRules) -> str:
        """The pattern of text that the reader could take for a call, which prose must avoid."""
        ways = [f"ANY {literal(marker)} ANY" for marker in (*self.markers, *self.slips)]
        if not rules.allowed:
            # A model that is masked in the middle of a marker writes a misspelled call. Masked at
            # the marker's first character, it answers in prose.
            spelled = [m[0] for m in self.markers if m not in lark.marker_tokens]
            ways += [f"SPACE {literal(first)} ANY" for first in [*spelled, *self.bare]]
        elif self.bare:
            # Prose that is allowed to start like a call would end up as a misspelled one.
            ways.append(self.bare_pattern(rules))
        return " | ".join(ways)


def _read_thought(
    reply: ReplyStream, closer: str, markers: list[str], read_calls: ReadCalls
) -> Reading[None]:
    """A call in a thought is part of it, unless the model ends its reply without closing it."""
    cursor, reply.thinking = reply.cursor, True
    yield from cursor.skip_space()
    found, withheld = yield from cursor.until([closer, *markers], reply.add_reasoning)
    if found and withheld.strip() != closer:
        start = cursor.position - len(withheld)
        closed, _ = yield from cursor.until([closer], ignore)
        cursor.position, ends = start, [closer] if closed or cursor.cut else markers
        while True:
            found, withheld = yield from cursor.until(ends, reply.add_reasoning)
            if not found or closed or (yield from read_calls(withheld.strip())):
                break
            reply.add_reasoning(withheld)
    reply.add_reasoning("" if found else withheld.rstrip())
    reply.thinking = False
    yield from _skip_gap(reply)


def _has_gap(rules: ReplyRules) -> bool:
    """Whether newlines may part a thought from the answer: not if a choice begins with one."""
    answer = rules.answer
    return not (isinstance(answer, TextConstraint) and any(t[:1] == "\n" for t in answer.texts))


def _skip_gap(reply: ReplyStream) -> Reading[None]:
    """Moves past the space before an answer. Spaces may be part of a constrained text."""
    if not isinstance(reply.rules.answer, TextConstraint):
        yield from reply.cursor.skip_space()
    elif _has_gap(reply.rules):
        while (yield from reply.cursor.peek()) == "\n":
            reply.cursor.position += 1


def _read_content(
    reply: ReplyStream, ends: list[str], answer_closer: str, read_calls: ReadCalls
) -> Reading[None]:
    cursor = reply.cursor
    while True:
        reply.awaited = {marker[0] for marker in ends}
        found, withheld = yield from cursor.until(ends, reply.add_content)
        reply.awaited = set()
        if not found:
            break
        if (marker := withheld.strip()) == answer_closer:
            yield from cursor.skip_space()
        elif not (yield from read_calls(marker)):
            reply.add_content(withheld)
    expected = reply.rules.must_call or reply.calls
    call_was_next = expected or len(withheld.strip()) >= _TELLING_CHARACTERS
    reply.add_content("" if cursor.cut and call_was_next else withheld)
