"""Shows how far a run has come, on standard error."""

import asyncio
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from .tally import Tally

_REDRAW_SECONDS = 0.5
_LOG_SECONDS = 15.0


class ProgressBar:
    """A bar on a terminal; in a log, a line now and then."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[failed]}", style="red"),
            TimeElapsedColumn(),
            console=self._console,
            # A drawing thread would take the interpreter's lock from the timed streams.
            auto_refresh=False,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("warming up", total=None, failed="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    async def follow(self, title: str, total: int | None, tally: Tally) -> None:
        self._bar.reset(self._task, description=title, total=total, failed="")
        while True:
            await asyncio.sleep(_REDRAW_SECONDS if self._console.is_terminal else _LOG_SECONDS)
            done, failed = tally.requests + tally.abandoned, tally.requests - tally.succeeded
            note = f"{failed} failed" if failed else ""
            if self._console.is_terminal:
                self._bar.update(self._task, completed=done, failed=note, refresh=True)
            else:
                self._console.print(f"{title}: {done} of {total or '?'} requests {note}".rstrip())
