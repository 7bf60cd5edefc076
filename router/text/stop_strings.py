"""Ends a text at a stop string, without ever letting part of one out."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self.stopped = False
        self.strings, self._keep_stop = stops, keep_stop
        self._firsts = {stop[0] for stop in stops}
        self._held = ""

    def add(self, text: str) -> str:
        """Returns the text that is now certain to be part of the answer."""
        text = self._held + text
        if self._firsts.isdisjoint(text):
            return text
        # The stop that is complete first wins, so the result is the same however text is split.
        found = [(start + len(s), start) for s in self.strings if (start := text.find(s)) >= 0]
        if found:
            end, start = min(found)
            self.stopped, self._held = True, ""
            return text[: end if self._keep_stop else start]
        safe = min([possible_start(text, stop) for stop in self.strings if stop[0] in text])
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    start = max(len(text) - len(stop) + 1, 0)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
