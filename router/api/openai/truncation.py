"""`truncation: "auto"`: drops the oldest messages of a conversation that does not fit.

Dropping only as many as needed would move every token in every turn. So a conversation is cut at
places about half a context apart, which depend only on what is before them, and later turns keep
the same cut until they no longer fit.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from ....common.errors import RequestError
from ...chat.conversation import Conversation, Message
from ...limits import CONTEXT_CODE, ContextOverflow
from ...requests.chat_turn import ChatTurn

_CHARACTERS_A_TOKEN = 3
_REPLY_SHARE = 8  # a reply gets at least this part of the context, unless it asks for less


async def truncated_turn(
    conversation: Conversation,
    limit: int,
    max_tokens: int | None,
    build: Callable[[Conversation], Awaitable[ChatTurn]],
) -> ChatTurn:
    """Keeps the leading system messages, and never parts a call from its results."""
    messages, room = conversation.messages, min(max_tokens or limit, limit // _REPLY_SHARE)
    kept = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
    cuts = _cuts(messages, kept, limit * _CHARACTERS_A_TOKEN // 2)

    async def attempt(cut: int) -> ChatTurn:
        rest = messages[cut:]
        shown = {call.id for message in rest for call in message.calls}
        rest = [m if m.call_id in shown else replace(m, call_id=None) for m in rest]
        return await build(replace(conversation, messages=[*messages[:kept], *rest]))

    low, high, best = 0, len(cuts) - 1, None
    while low < high:
        middle = (low + high) // 2 if low else 0  # most conversations need no cut
        try:
            if len((turn := await attempt(cuts[middle])).tokens) + room > limit:
                raise ContextOverflow("input", limit)
        except RequestError as error:
            if error.code != CONTEXT_CODE:
                raise
            low = middle + 1
        else:
            high, best = middle, turn
    return best or await attempt(cuts[high])


def _cuts(messages: Sequence[Message], first: int, step: int) -> list[int]:
    """The places at which the kept messages may start. After the last regular one, any will do."""
    starts = [
        i for i in range(first + 1, len(messages)) if messages[i].role in ("user", "assistant")
    ]
    regular, size, done = [first], 0, first
    for start in starts:
        size += sum(map(_size, messages[done:start]))
        done = start
        if size >= step:
            regular.append(start)
            size = 0
    return regular + [start for start in starts if start > regular[-1]]


def _size(message: Message) -> int:
    arguments = sum(len(call.arguments) for call in message.calls)
    return len(message.content) + len(message.reasoning) + arguments
