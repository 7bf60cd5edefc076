"""Decides whether a reply needs a grammar, and writes the one that the decode worker enforces."""

from ...wire import worker_pb2 as pb
from .chat_format import ChatFormat
from .conversation import ReplyRules, ReplyStart, Schema, TextConstraint
from .lark import LarkWriter


def needs_grammar(rules: ReplyRules) -> bool:
    """Whether decoding must be constrained. Under plain `tool_choice: "auto"` it is not."""
    limits_calls = len(rules.allowed) < len(rules.offered) or (rules.allowed and not rules.parallel)
    is_strict = any(tool.strict or tool.enforced for tool in rules.allowed)
    return bool(rules.must_call or rules.answer or limits_calls or is_strict)


def reply_grammar(
    chat_format: ChatFormat, rules: ReplyRules, start: ReplyStart, end_token: int
) -> pb.Grammar:
    """Only writes the Lark source. The router never runs llguidance, which a schema can crash."""
    lark = LarkWriter(chat_format.marker_tokens)
    reply = chat_format.tools.reply_grammar(lark, rules, chat_format.reasoning, start)
    return lark.finish(reply, end_token)


def completion_grammar(answer: Schema | TextConstraint, end_token: int) -> pb.Grammar:
    lark = LarkWriter({})
    return lark.finish(lark.answer(answer), end_token)
