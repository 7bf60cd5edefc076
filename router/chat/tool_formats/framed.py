"""Formats in which fixed text frames a call's name and its arguments."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..conversation import ReplyRules, Schema
from ..cursor import Cursor, Reading, ignore
from ..json_schema import arguments_schema
from ..lark import LarkWriter, literal, one_of
from ..reply_stream import ReplyStream
from .base import NamedCall, names_of, to_json
from .json_values import JsonReader
from .marked import MarkedCalls, ReadCalls

# Emits the arguments of a call to the named tool as JSON, and returns whether they were whole.
ReadArguments = Callable[[str], Reading[bool]]


class FramedCalls(MarkedCalls):
    """A group of calls is: the marker, `opening`, the calls with `separator` between, `closing`.

    A call is: `before_name`, the name, `after_name`, the arguments, `after_arguments`. Unless the
    calls are `grouped`, each is a group of its own. The reader takes any space where these have
    some. Arguments are JSON, unless a subclass overrides the methods for them.
    """

    opening = closing = separator = ""
    before_name = after_name = after_arguments = ""

    @property
    def syntax(self) -> Sequence[str]:
        frame = self.before_name, self.after_name, self.after_arguments, self.closing
        return *self.markers, *frame

    def write_name(self, name: str, number: int) -> str:
        return name

    def read_name(self, written: str) -> str:
        return written

    def name_grammar(self, name: str) -> str:
        return literal(name)

    def write_arguments(self, arguments: Any) -> str:
        return arguments if isinstance(arguments, str) else to_json(arguments)

    def arguments_follow(self, cursor: Cursor) -> Reading[bool]:
        """Whether what comes after a name makes it a call. The cursor stays."""
        return (yield from cursor.after_space()) == "{" or (
            yield from cursor.comes_next(self.after_arguments)
        )

    def arguments_reader(self, reply: ReplyStream) -> ReadArguments:
        """One reader serves all of a reply's calls."""
        values = JsonReader(reply.cursor, self._boundaries())

        def read(name: str) -> Reading[bool]:
            yield from reply.cursor.skip_space()
            if (yield from reply.cursor.peek()) != "{":
                reply.add_arguments("{}")
                return True
            return (yield from values.read(reply.add_arguments))

        return read

    def arguments_grammar(self, lark: LarkWriter, schema: Schema) -> str:
        return lark.json(schema)

    def write(self, calls: Sequence[NamedCall]) -> str:
        written = (
            self.before_name
            + self.write_name(name, number)
            + self.after_name
            + self.write_arguments(arguments)
            + self.after_arguments
            for number, (name, arguments) in enumerate(calls)
        )
        return self.markers[0] + self.opening + self._between().join(written) + self.closing

    def calls_grammar(self, lark: LarkWriter, rules: ReplyRules) -> str:
        each = one_of(
            f"{one_of(map(self.name_grammar, names_of(tool, rules)))} {lark.text(self.after_name)} "
            + self.arguments_grammar(lark, arguments_schema(tool, rules))
            for tool in rules.allowed
        )
        call = lark.rule(f"{lark.text(self.before_name)} {each} {lark.text(self.after_arguments)}")
        opening, closing = lark.text(self.opening), lark.text(self.closing)
        separator, group = lark.text(self.separator), f"{opening} {call} {closing}"
        if not rules.parallel:
            return group
        if not self.grouped:
            return f"{group} ({separator} {lark.text(self.markers[0])} {group})*"
        if self.separator and self.closing.startswith(self.separator):
            # The lexer never goes back, so it must read what both begin with as one piece.
            rest = lark.text(self.closing.removeprefix(self.separator))
            return f"{opening} ({call} {separator})+ {rest}"
        return f"{opening} {call} ({separator} {call})* {closing}"

    def call_reader(self, reply: ReplyStream) -> ReadCalls:
        return partial(self._read_group, reply, self.arguments_reader(reply))

    def _between(self) -> str:
        if self.grouped:
            return self.separator
        return self.closing + self.separator + self.markers[0] + self.opening

    def _boundaries(self) -> list[str]:
        """The markers at which a broken call is over."""
        later = self.before_name.split()[:1] if self.closing else []
        return [*self.after_arguments.split()[-1:], *later, *self.closing.split(), *self.markers]

    def _read_group(self, reply: ReplyStream, read: ReadArguments, marker: str) -> Reading[bool]:
        """After a reply's first call, one that cannot be read is dropped."""
        cursor, origin, is_slip = reply.cursor, reply.cursor.position, marker in self.slips
        cursor.position -= len(marker) if is_slip else 0
        before = reply.calls
        while (yield from cursor.take_words(self.before_name)):
            is_call = yield from self._read_call(reply, read, must_be_known=is_slip)
            if not (is_call or reply.calls > before or (reply.calls and not is_slip)):
                break
            if not (is_call and (yield from cursor.take_words(self.after_arguments))):
                yield from self._skip_debris(cursor)
            if not self.closing:
                break
        is_read = reply.calls > before or bool(reply.calls and not is_slip)
        if is_read:
            yield from cursor.take_words(self.closing)
            yield from cursor.skip_space()
        if cursor.cut:
            cursor.position = cursor.length
        elif not is_read:
            cursor.position = origin
        return is_read or cursor.cut

    def _read_call(
        self, reply: ReplyStream, read: ReadArguments, must_be_known: bool
    ) -> Reading[bool]:
        cursor = reply.cursor
        yield from cursor.skip_space()
        name = self.read_name((yield from cursor.word()))
        if not name or (must_be_known and name not in reply.tools):
            return False
        if not (yield from cursor.take_words(self.after_name)):
            return False
        if not (yield from self.arguments_follow(cursor)):
            return False
        reply.start_call(name)
        is_whole = yield from read(name)
        reply.unfinished += not is_whole
        return True

    def _skip_debris(self, cursor: Cursor) -> Reading[None]:
        """Moves past the end of a broken call, or up to whatever else comes first."""
        call_end, *others = self._boundaries()
        _, found = yield from cursor.until([call_end, *others], ignore)
        cursor.position -= len(found) if found.strip() in others else 0
