"""`warmturn bench`."""

import typer

app = typer.Typer(help="Measure any OpenAI-compatible server.")
