"""Reports a long task as a log line every few seconds, which suits terminals and files alike."""

import logging
import threading
import time

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 3.0


class ProgressLog:
    """A task that ends within the first interval logs nothing. Any thread may advance it."""

    def __init__(self, task: str, total: int, *, in_bytes: bool = True) -> None:
        self.total = total
        self._task, self._in_bytes = task, in_bytes
        self._done = 0
        self._logged_at = time.monotonic()
        self._lock = threading.Lock()

    def advance(self, amount: int) -> None:
        with self._lock:
            self._done += amount
            if (now := time.monotonic()) - self._logged_at < _INTERVAL_SECONDS:
                return
            self._logged_at = now
            total = max(self.total, self._done, 1)
            size = f" of {format_bytes(total)}" if self._in_bytes else ""
            log.info("%s: %d%%%s", self._task, 100 * self._done // total, size)


def format_bytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 1 << 30 else f"{size / 2**20:.0f} MiB"
