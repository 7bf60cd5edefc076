"""The one step between every API and every template: makes any order of messages one it takes.

A repair is made only for a template that would fail, lose a message or move it. Each looks only at
the messages since the last reply, and changes no reply, so a later turn leaves earlier tokens where
they were.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from .conversation import Message, Role

_NO_RESULT = "(no result)"
_FILLER_USER, _FILLER_REPLY = Message("user", "Continue."), Message("assistant", "OK.")


@dataclass(frozen=True)
class TemplateTakes:
    """What a template renders as it is given."""

    system: bool = True
    several_systems: bool = True
    system_after: Collection[Role] = ("user", "assistant", "tool")  # the roles that it may follow
    users_in_a_row: bool = True
    replies_in_a_row: bool = True
    reply_first: bool = True
    no_user: bool = True
    user_after_result: bool = True
    missing_result: bool = True
    late_result: bool = True  # one that does not directly follow its call
    several_calls: bool = True


def normalize(messages: Sequence[Message], takes: TemplateTakes, replying: bool) -> list[Message]:
    """`replying` says that the model's reply comes next, and needs a place like any other."""
    messages = _with_a_user(messages, takes, replying)
    result: list[Message] = []
    reply: Message | None = None
    since: list[Message] = []
    for message in messages:
        if message.role == "assistant":
            result += _repair(reply, since, takes, before_reply=True)
            reply, since = message, []
        else:
            since.append(message)
    return result + _repair(reply, since, takes, replying)


def one_call_each(messages: Sequence[Message]) -> list[Message]:
    return normalize(messages, TemplateTakes(several_calls=False), replying=False)


def _with_a_user(
    messages: Sequence[Message], takes: TemplateTakes, replying: bool
) -> Sequence[Message]:
    """Puts a user's message before the first reply, if the template needs one."""
    at = next((i for i, message in enumerate(messages) if message.role != "system"), len(messages))
    first = messages[at] if at < len(messages) else None
    if (first.role != "assistant" if first else not replying) or (at and not takes.system):
        return messages
    # A conversation that opens with calls keeps its filler when a user speaks later.
    lacks_user = (first and first.calls) or all(message.role != "user" for message in messages)
    is_taken = takes.reply_first and (takes.no_user or not lacks_user)
    return messages if is_taken else [*messages[:at], _FILLER_USER, *messages[at:]]


def _repair(
    reply: Message | None, since: list[Message], takes: TemplateTakes, before_reply: bool
) -> list[Message]:
    """Repairs a reply, or the conversation's start, with the messages up to the next reply."""
    results, others = _find_results(reply, since, takes)
    head: list[Message] = []
    if reply is None:
        count = next((i for i, m in enumerate(others) if m.role != "system"), len(others))
        if takes.system:
            head, others = others[:count], others[count:]
            head = head if takes.several_systems or not head else [_join("system", head)]
        elif count:
            others[: count + 1] = [_join("user", others[: count + 1])]
    elif takes.several_calls or len(reply.calls) < 2:
        head = [reply, *(result for answers in results for result in answers)]
    else:
        for place, (call, answers) in enumerate(zip(reply.calls, results, strict=True)):
            head += [replace(Message("assistant") if place else reply, calls=(call,)), *answers]
    if any(message.role == "system" for message in others):
        head, others = _fold_systems(head, others, takes.system_after)
    if not takes.users_in_a_row:
        others = _merge_users(others)
    has_user = any(message.role == "user" for message in others)
    if has_user and reply and reply.calls and not takes.user_after_result:
        head.append(_FILLER_REPLY)
    elif before_reply and not (has_user or takes.replies_in_a_row) and head[-1:] == [reply]:
        others.append(_FILLER_USER)
    return head + others


def _find_results(
    reply: Message | None, since: list[Message], takes: TemplateTakes
) -> tuple[list[list[Message]], list[Message]]:
    """The results that directly follow each call, and the other messages.

    Results go in the order of their calls, since most templates show one without its call's id.
    """
    calls = reply.calls if reply else ()
    results: list[list[Message]] = [[] for _ in calls]
    places: dict[str | None, list[int]] = {}  # some clients give calls the same id
    for place, call in reversed([*enumerate(calls)]):
        places.setdefault(call.id, []).append(place)
    others: list[Message] = []
    furthest = 0  # the last call that has a result
    for message in since:
        free = places.get(message.call_id) if message.role == "tool" else None
        if free and (free[-1] < furthest or not (others and takes.late_result)):
            furthest = max(furthest, free[-1])
            results[free.pop() if len(free) > 1 else free[0]].append(message)
        elif message.role == "tool" and not (takes.late_result and message.call_id is not None):
            label = f"Result of {message.name or 'an earlier tool call'}:\n"
            others.append(Message("user", label + message.content, param=message.param))
        else:
            others.append(message)
    if not takes.missing_result:
        for call, answers in zip(calls, results, strict=True):
            answers[:] = [_join("tool", answers or [Message("tool", _NO_RESULT, call_id=call.id)])]
    return results, others


def _fold_systems(
    head: list[Message], others: list[Message], taken_after: Collection[Role]
) -> tuple[list[Message], list[Message]]:
    """A later system message joins the message before it. As a user turn of its own, it would make
    some templates drop the reasoning so far. Only after a reply does it become one.
    """
    groups = [[message] for message in head[-1:]]
    for message in others:
        before = groups[-1][0].role if groups else "user"
        # Some templates end a call only with what they write before a result or a user's message.
        if message.role != "system" or (
            before in taken_after and not (groups and groups[-1][0].calls)
        ):
            groups.append([message])
        elif before == "assistant":
            groups.append([replace(message, role="user")])
        else:
            groups[-1].append(message)
    joined = [_join(group[0].role, group) for group in groups]
    return (head[:-1] + joined[:1], joined[1:]) if head else (head, joined)


def _merge_users(messages: list[Message]) -> list[Message]:
    runs = [list(run) for _, run in groupby(messages, lambda message: message.role)]
    return [m for run in runs for m in ([_join("user", run)] if run[0].role == "user" else run)]


def _join(role: Role, messages: Sequence[Message]) -> Message:
    if len(messages) == 1 and messages[0].role == role:
        return messages[0]
    content = "\n\n".join(message.content for message in messages if message.content)
    return replace(messages[0], role=role, content=content)
