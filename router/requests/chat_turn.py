"""One turn of a conversation: its prompt, how its reply is read, and what is remembered of it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime

from ...wire.pages import PAGE_TOKENS
from ..chat.conversation import Conversation, Message, ReplyRules, ReplyStart
from ..chat.divergence import Divergence
from ..chat.history import FoundRecords, History
from ..chat.normalize import normalize
from ..chat.reasoning import ReasoningWish
from ..chat.rendering import (
    Segment,
    StoredIds,
    StoredReply,
    UserText,
    disguise_markers,
    encode_segments,
    keep_as_rendered,
    render,
)
from ..chat.reply_parser import ReplyParser
from ..limits import check_text, check_value_counts
from ..model import Model
from ..text.stop_strings import StopStrings
from .prompt import Choice, TurnEnd


def read_history(model: Model, conversation: Conversation, wish: ReasoningWish) -> History:
    """Checks, normalizes and hashes a conversation, so that its last turn's record can be found."""
    chat_format, prefill = model.format_for(conversation), conversation.prefill
    _check_size([*conversation.messages, *filter(None, [prefill])])
    replying = conversation.add_generation_prompt or prefill is not None
    variables = chat_format.reasoning_control.variables(wish, model.template_defaults)
    normalized = replace(
        conversation,
        messages=normalize(conversation.messages, chat_format.takes, replying),
        template_variables=variables | conversation.template_variables,
    )
    identity = f"{model.config_digest} {chat_format.tools.name} {chat_format.template.digest}"
    return History(identity, normalized)


class ChatTurn:
    """Renders and tokenizes a conversation, with earlier replies as the ids that were sampled.

    It is CPU work, to be built off the event loop. A prompt far over `limit` tokens is refused
    early; one that is accepted may still be over.
    """

    def __init__(self, model: Model, history: History, records: FoundRecords, limit: int) -> None:
        self.conversation = conversation = history.conversation
        self.model, self.chat_format, self._history = model, model.format_for(conversation), history
        self._date, replies = history.restore(records.own) if records.own else (datetime.now(), {})
        tokenizer, salt = model.tokenizer, conversation.cache_salt
        disguised = disguise_markers(conversation, tokenizer.markers, self.chat_format.reasoning)
        self.rendering = rendering = render(self.chat_format, disguised, replies, self._date)

        def encode(segments: Sequence[Segment]) -> list[int]:
            return encode_segments(segments, tokenizer, model.end_tokens, limit, salt)

        self.tokens = encode(rendering.segments)
        # Where the next conversation with this system prompt and these tools will part from it.
        shared = _before_first_message(disguised.messages, rendering.segments)
        pages = len(encode(shared)) // PAGE_TOKENS
        self.resume_points = [pages * PAGE_TOKENS] if pages else []
        replies = dict(rendering.restored)
        if thoughts := _unrecorded_thoughts(conversation.messages, replies):
            kept = keep_as_rendered(self.chat_format, disguised, rendering, thoughts, self._date)
            if kept and encode(kept.segments) == self.tokens:
                replies |= kept.restored
        history.carry(self.tokens, replies)
        self.divergence: Divergence | None = None
        if records.previous:
            self.divergence = history.compare(records.previous, rendering.restored, self.tokens)

    @property
    def follows_a_reply(self) -> bool:
        return any(message.role == "assistant" for message in self.conversation.messages)

    @property
    def start(self) -> ReplyStart:
        tags, last = self.chat_format.reasoning, self.rendering.segments[-1]
        ending = "" if isinstance(last, StoredIds) else last.text.rstrip()
        if self.conversation.prefill:
            is_open = tags and ending.rfind(tags.opener) > ending.rfind(tags.closer)
            return "thinking" if is_open else "continuing"
        if tags and ending.endswith(tags.opener):
            return "thinking"
        return "answering" if tags and ending.endswith(tags.closer) else "free"

    def new_parser(self, rules: ReplyRules, stops: StopStrings) -> ReplyParser:
        chat_format = self.chat_format
        return ReplyParser(chat_format.tools, rules, chat_format.reasoning, self.start, stops)

    def end(self, choice: Choice, reply: Message | None = None) -> TurnEnd:
        """The tools that a finished choice calls, and the records for the next turn.

        `reply` is the choice's message as the client will send it back, if that is not as it was.
        """
        reply, conversation = reply or choice.message(), self.conversation
        stored, lead = None, self.rendering.lead
        tokens = choice.tokens_as_seen(self.model.end_tokens)
        if prefill := conversation.prefill:
            content, reasoning = (
                prefill.content + reply.content,
                prefill.reasoning + reply.reasoning,
            )
            reply = replace(reply, content=content, reasoning=reasoning)
        # The ids can be restored only if the template opened a new assistant message for them.
        is_own_turn = conversation.add_generation_prompt or prefill is not None
        is_own_turn &= all(message.role != "assistant" for message in conversation.messages[-1:])
        if lead is not None and tokens is not None and is_own_turn:
            stored = StoredReply(lead, tokens)
        computed = max(len(tokens or ()) - 1, 0)
        return TurnEnd(
            tools=[call.name for call in reply.calls] if choice.finish == "tool_calls" else [],
            records=self._history.records(reply, stored, self._date, len(self.tokens), computed),
        )


def _before_first_message(
    messages: Sequence[Message], segments: Sequence[Segment]
) -> Sequence[Segment]:
    """The segments before the first message that is not the system's, if it can be found."""
    first = next((UserText(m.content.strip()) for m in messages if m.role != "system"), None)
    return segments[: segments.index(first)] if first in segments else ()


def _unrecorded_thoughts(messages: Sequence[Message], recorded: Collection[int]) -> list[int]:
    """The replies whose reasoning a template may show now, and drop when a user next speaks."""
    start = next((i for i in reversed(range(len(messages))) if messages[i].role == "user"), 0)
    return [i for i in range(start, len(messages)) if messages[i].reasoning and i not in recorded]


def _check_size(messages: Sequence[Message]) -> None:
    calls = [call for message in messages for call in message.calls]
    texts = [text for m in messages for text in (m.content, m.reasoning, m.name, m.call_id)]
    texts += [text for call in calls for text in (call.id, call.name, call.arguments)]
    check_text(sum(map(len, filter(None, texts))), "messages")
    check_value_counts((call.arguments.encode() for call in calls), "messages")
