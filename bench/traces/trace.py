"""A trace file as a stream of conversations, with a count of what was skipped."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Generator, Iterator
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

from ..conversation import Conversation
from ..errors import BadRecord, BenchError
from ..result import Skipped
from ..settings import WorkloadSettings
from ..text_file import open_text
from .layouts import Entry, Fields, Layout, find_layout, is_header
from .records import Record, read_records

# Logs are written as requests end, so they are a little out of order.
_SORT_WINDOW = 1000
_SESSIONS_REMEMBERED = 20_000
_RECORDS_TO_RECOGNISE = 100


class Trace:
    def __init__(self, settings: WorkloadSettings, context_limit: int | None) -> None:
        self.path = Path(settings.workload).expanduser()
        if not self.path.exists():
            raise BenchError(f"--workload '{settings.workload}': not chat, agent, random or a file")
        if not self.path.is_file():
            raise BenchError(f"{self.path} is not a plain file, and a trace is read twice")
        self._settings = settings
        self._context_limit = context_limit
        self.layout = self._recognise()
        # Of the latest pass over the file.
        self.skipped: dict[str, Skipped] = {}

    def conversations(self, *, timed: bool) -> Iterator[Conversation]:
        self.skipped = {}
        entries = self._in_time_order(self._entries()) if timed else self._entries()
        origin = None
        turns_seen: OrderedDict[str, int] = OrderedDict()
        for _, (conversation, time, session) in entries:
            if timed and time is not None:
                origin = time if origin is None else origin
                conversation = replace(conversation, arrival=float(time - origin))
            if session:
                turns_seen[session] = turns_seen.pop(session, 0) + 1
                conversation = replace(conversation, first_turn=turns_seen[session])
                if len(turns_seen) > _SESSIONS_REMEMBERED:
                    turns_seen.popitem(last=False)
            yield conversation

    def _records(self) -> Generator[Record, None, None]:
        with open_text(self.path) as file:
            yield from read_records(file, self.path, is_header)

    def _recognise(self) -> Layout:
        seen = "no JSON record or known header in its first lines"
        for index, record in enumerate(itertools.islice(self._records(), _RECORDS_TO_RECOGNISE)):
            if isinstance(record.value, BadRecord):
                what = record.value.cause
            elif layout := find_layout(record.value):
                return layout
            else:
                what = f"the fields are {list(record.value)[:8]}"
            if index == 0:
                seen = f"line {record.line}: {what}"
        raise BenchError(
            f"{self.path} is not a trace with requests in it ({seen}). Known layouts: "
            "ShareGPT (conversations), Mooncake (timestamp, input_length, output_length), "
            "Azure (TIMESTAMP, ContextTokens, GeneratedTokens), BurstGPT (Timestamp, Request "
            "tokens, Response tokens) and OpenAI requests (messages, prompt or body)"
        )

    def _entries(self) -> Iterator[tuple[int, Entry]]:
        used = 0
        for record in self._records():
            try:
                entry = self._convert(record, used)
            except BadRecord as bad:
                self._skip(record.line, bad)
                continue
            used += 1
            yield record.line, entry
        if not used:
            causes = "; ".join(skipped.describe() for skipped in self.skipped.values())
            raise BenchError(f"{self.path} has no usable record: {causes}")

    def _convert(self, record: Record, number: int) -> Entry:
        if isinstance(record.value, BadRecord):
            raise record.value
        entry = self.layout.convert(Fields(record.value, number, record.delimiter), self._settings)
        needed = entry.conversation.context_needed()
        if self._context_limit is not None and needed > self._context_limit:
            raise BadRecord(
                f"too long for a context of {self._context_limit} tokens "
                "(see --input-scale and --output-scale)",
                needed,
            )
        return entry

    def _skip(self, line: int, bad: BadRecord) -> None:
        if bad.cause in self.skipped:
            self.skipped[bad.cause].count += 1
        else:
            value = None if bad.value is None else ascii(bad.value)[:60]
            self.skipped[bad.cause] = Skipped(cause=bad.cause, count=1, line=line, value=value)

    def _in_time_order(self, entries: Iterator[tuple[int, Entry]]) -> Iterator[tuple[int, Entry]]:
        window: list[tuple[Decimal, int, int, Entry]] = []
        latest = Decimal("-Infinity")
        for order, (line, entry) in enumerate(entries):
            time = entry.time or Decimal(0)
            if time < latest:
                raise BenchError(
                    f"{self.path}, line {line}: its time is before that of {_SORT_WINDOW} earlier "
                    "records: sort the file by time, or pass --ignore-timestamps"
                )
            heapq.heappush(window, (time, order, line, entry))
            if len(window) > _SORT_WINDOW:
                latest, _, line, entry = heapq.heappop(window)
                yield line, entry
        yield from ((line, entry) for _, _, line, entry in sorted(window))
