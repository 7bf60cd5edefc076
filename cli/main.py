"""The `warmturn` command."""

import sys

import typer

from ..wire.errors import StartupError
from . import bench

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(bench.app, name="bench")


def main() -> None:
    try:
        app(prog_name="warmturn")
    except StartupError as error:
        sys.exit(f"warmturn: error: {error}")
