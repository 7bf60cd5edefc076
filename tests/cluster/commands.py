import typer.main

from warmturn.cli.main import app


def parse(arguments):
    """The settings that `warmturn` would take from this command line. Nothing is started."""
    role, *rest = map(str, arguments)
    return typer.main.get_command(app).commands[role].make_context(role, rest).params
