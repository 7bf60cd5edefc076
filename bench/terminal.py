"""Prints tables and notes."""

from collections.abc import Iterable

import rich.box
import rich.table
from rich.console import Console

from .tables import Table

_UNLIMITED_WIDTH = 1000


def show(headings: Iterable[str], tables: Iterable[Table], notes: Iterable[str]) -> None:
    # Names and errors come from files and servers, so they are never read as markup.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH

    def printable(text: str) -> str:
        return text.encode(console.encoding, "replace").decode(console.encoding)

    for heading in headings:
        console.print(printable(heading), style="bold")
    for table in tables:
        grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for index, name in enumerate(table.header):
            # A figure cut short with an ellipsis would be a wrong figure.
            grid.add_column(printable(name), justify="right" if index else "left", overflow="fold")
        for row in table.rows:
            grid.add_row(*map(printable, row))
        console.print()
        console.print(grid)
    if lines := [printable(note) for note in notes]:
        console.print("\n" + "\n".join(lines), style="yellow")
