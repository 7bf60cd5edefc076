"""A response's numbered events. Each is written at once, since its items change afterwards."""

import orjson

from ..job import Json, server_sent_event

Frame = tuple[bytes, bytes]  # an event up to its number, and from there to its text


def delta_frame(event: str, fields: Json) -> Frame:
    """No name of an event has a digit, so the first is its number."""
    before, after = _event(event, 0, fields | {"delta": ""}).split(b"0", 1)
    return before, after.removesuffix(b'""}\n\n')


class Events:
    def __init__(self, wanted: bool) -> None:
        self._wanted, self._number = wanted, 0
        self._unsent: list[bytes] = []

    def announce(self, event: str, fields: Json) -> None:
        if self._wanted:
            self._unsent.append(_event(event, self._number, fields))
            self._number += 1

    def announce_delta(self, frame: Frame, text: str) -> None:
        if self._wanted:
            event = b"%b%d%b%b}\n\n" % (frame[0], self._number, frame[1], orjson.dumps(text))
            self._unsent.append(event)
            self._number += 1

    def take(self) -> bytes:
        unsent = b"".join(self._unsent)
        self._unsent.clear()
        return unsent


def _event(event: str, number: int, fields: Json) -> bytes:
    kind = f"response.{event}"
    data = server_sent_event({"type": kind, "sequence_number": number, **fields})
    return f"event: {kind}\n".encode() + data
