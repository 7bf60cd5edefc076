"""Refuses a tool's result that answers no call, which a model would take for another's."""

from collections import Counter

from ..chat.conversation import Message
from .schemas import invalid


class OpenCalls:
    def __init__(self, where: str) -> None:
        self._where = where
        self._waiting: Counter[str | None] = Counter()  # some clients give calls the same id

    def see(self, message: Message, param: str) -> None:
        """`param` is where the request has the id of a result."""
        self._waiting.update(call.id for call in message.calls)
        if message.role != "tool":
            return
        if not self._waiting[message.call_id]:
            call = f"the call '{str(message.call_id)[:128]}'"
            if message.call_id in self._waiting:
                raise invalid(param, f"{call} already has a result")
            raise invalid(param, f"{call} is not in {self._where}")
        self._waiting[message.call_id] -= 1

    def clear(self) -> None:
        self._waiting.clear()
