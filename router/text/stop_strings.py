"""Finds stop strings in text that is still arriving, in time linear in that text."""

from collections.abc import Sequence
from copy import copy


class _Matcher:
    """Knuth-Morris-Pratt for one string. Its table grows only as far as a text has matched."""

    def __init__(self, stop: str) -> None:
        self.stop = stop
        self._borders = [0, 0]  # by a prefix's length: the longest shorter prefix that ends it

    def advance(self, matched: int, text: str) -> tuple[int, int]:
        """Reads `text` after `matched` characters of the string, up to the end of a whole match.

        Returns how many characters of the string match now, and how many of `text` were read.
        """
        for read, character in enumerate(text, 1):
            matched = self._step(matched, character)
            if matched == len(self.stop):
                return matched, read
            if matched == len(self._borders):
                self._borders.append(self._step(self._borders[-1], self.stop[matched - 1]))
        return matched, len(text)

    def _step(self, matched: int, character: str) -> int:
        while matched and self.stop[matched] != character:
            matched = self._borders[matched]
        return matched + (self.stop[matched] == character)


class StopStrings:
    """Ends a text at a stop string, holding back whatever could still become one."""

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self.armed = True  # until then, text passes unread
        self.found = ""  # the string that ended the text
        self.hidden = 0  # how many of the characters that were added it cut off
        self.strings, self._keep_stop = stops, keep_stop
        self._matchers, self._firsts = list(map(_Matcher, stops)), {stop[0] for stop in stops}
        self._matched: Sequence[int] = [0] * len(stops)
        self._withheld = ""  # the longest of the matches so far

    def for_choice(self) -> "StopStrings":
        """A copy that shares the tables, for another choice of the same request."""
        return copy(self)

    def add(self, text: str) -> str:
        """Returns the text that is now certain to be part of the answer."""
        if not self._withheld and (not self.armed or self._firsts.isdisjoint(text)):
            return text
        before, matches, found = len(self._withheld), [], []
        for matcher, earlier in zip(self._matchers, self._matched, strict=True):
            may_match = earlier or matcher.stop[0] in text
            matched, read = matcher.advance(earlier, text) if may_match else (0, 0)
            matches.append(matched)
            if matched == len(matcher.stop):
                found.append((before + read, before + read - matched))
        text, self._matched = self._withheld + text, matches
        if found:
            # The stop that is complete first wins, however the text is split.
            end, start = min(found)
            kept = end if self._keep_stop else start
            self.found, self.hidden, self._withheld = text[start:end], len(text) - kept, ""
            return text[:kept]
        safe = len(text) - max(matches)
        self._withheld = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Returns what was held back. A match cannot go on across this place."""
        withheld, self._withheld, self._matched = self._withheld, "", [0] * len(self.strings)
        return withheld
