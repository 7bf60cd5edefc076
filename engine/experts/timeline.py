"""Times what the two lanes of a rank do."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from ...wire import group_pb2 as pb

LaneName = Literal["compute", "communication", "step"]


class Timeline:
    def __init__(self) -> None:
        self.busy: defaultdict[LaneName, float] = defaultdict(float)  # seconds, until it is cleared
        self.spans: list[pb.Span] | None = None  # a list while a trace is recorded

    @contextmanager
    def span(self, lane: LaneName, name: str, layer: int = -1, half: str = "") -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self.busy[lane] += seconds
        if (spans := self.spans) is not None:
            span = pb.Span(lane=lane, name=name, layer=layer, half=half, seconds=seconds)
            span.start = time.time() - seconds
            spans.append(span)
