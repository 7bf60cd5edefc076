"""`truncation: "auto"`: drops the oldest messages of a conversation that does not fit.

Dropping only as many as needed would move every token in every turn. So a conversation is cut at
places about a third of a context apart, which depend only on what is before them. Later turns keep
the same cut until they no longer fit.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import pairwise

from ....common.errors import RequestError
from ...chat.conversation import Conversation, Message
from ...limits import CONTEXT_CODE
from ...requests.chat_turn import ChatTurn
from ...text.tokenizer import Tokenizer
from ..job import JobContext

_FRAME_TOKENS = 8  # about what a template adds to a message or a call
_REPLY_SHARE = 8  # a reply gets at least this part of the context, unless it asks for less


async def truncated_turn(
    context: JobContext,
    conversation: Conversation,
    max_tokens: int | None,
    build: Callable[[Conversation], Awaitable[ChatTurn]],
) -> ChatTurn:
    """Keeps the leading system messages, and never parts a call from its results."""
    messages, limit = conversation.messages, context.limit
    room = min(max_tokens or limit, limit // _REPLY_SHARE)
    kept = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))

    async def attempt(cut: int) -> ChatTurn:
        rest = messages[cut:]
        shown = {call.id for message in rest for call in message.calls}
        rest = [m if m.call_id in shown else replace(m, call_id=None) for m in rest]
        turn = await build(replace(conversation, messages=[*messages[:kept], *rest]))
        if cut > kept and turn.divergence and turn.divergence.at == kept:
            turn.divergence = replace(turn.divergence, cause="truncation dropped old messages")
        return turn

    async def if_it_fits(cut: int) -> ChatTurn | None:
        try:
            turn = await attempt(cut)
        except RequestError as error:
            if error.code != CONTEXT_CODE:
                raise
            return None
        return turn if len(turn.tokens) + room <= limit else None

    if best := await if_it_fits(kept):
        return best
    cuts = await context.threads.run(
        lambda: _cuts(context.model.tokenizer, messages, kept, limit // 3)
    )
    low, high = 1, len(cuts) - 1
    while low < high:
        middle = (low + high) // 2
        if turn := await if_it_fits(cuts[middle]):
            high, best = middle, turn
        else:
            low = middle + 1
    return best or await attempt(cuts[high])


def _cuts(tokenizer: Tokenizer, messages: Sequence[Message], first: int, step: int) -> list[int]:
    """The places at which the kept messages may start. After the last regular one, any will do."""
    starts = [
        i for i in range(first + 1, len(messages)) if messages[i].role in ("user", "assistant")
    ]
    regular, size = [first], 0
    for done, start in pairwise([first, *starts]):
        for message in messages[done:start]:
            texts = [message.reasoning + message.content, *(c.arguments for c in message.calls)]
            # More than a step's worth of characters need not be counted.
            size += sum(len(tokenizer.encode(text[: 8 * step])) + _FRAME_TOKENS for text in texts)
        if size >= step:
            regular.append(start)
            size = 0
    return regular + [start for start in starts if start > regular[-1]]
