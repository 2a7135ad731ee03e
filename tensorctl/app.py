"""The list of commands. Only the one that is named gets imported, to keep start-up short."""

from __future__ import annotations

import importlib
from typing import Annotated, Any

import typer
import typer.main

from tensorctl import __version__
from tensorctl.wiring import new_app

COMMANDS = {
    "create": "Make a tensor on a place and show it.",
    "reduce": "Take the mean, sum, min, max or std over some axes.",
    "moveaxis": "Move axes, as a view or as a dense tensor.",
    "copy": "Copy across places and layouts, and verify every bit.",
    "place": "List, compare and require places.",
    "inspect": "Say what is in tensor files, and whether it is healthy.",
    "diff": "Say whether tensors differ, where, and why.",
    "check": "Search installed frameworks for tensor bugs.",
    "completion": "Print the completion script for bash, zsh or fish.",
}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorctl {__version__}")
        raise typer.Exit


def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Where does this tensor live, how is it laid out, and did it get there intact?

    Exit codes: 0 the answer is yes, 1 the answer is no, 2 there is no answer.

    \b
    Example:
      tensorctl reduce --shape 2,0,4 --axis 1
    """


def load_command(name: str | None) -> Any:
    """The parser of one command, or with None the overview, which has only their names."""
    if name is not None:
        return typer.main.get_command(importlib.import_module(f"tensorctl.commands.{name}").app)
    app = new_app(_overview.__doc__)
    app.callback()(_overview)
    for command, summary in COMMANDS.items():
        app.command(command, help=summary)(_misplaced_command)
    return typer.main.get_command(app)


def _misplaced_command() -> None:
    raise typer.BadParameter("the command's name comes first")


def dispatch(arguments: list[str]) -> int:
    if arguments[:1] == ["__complete"]:
        from tensorctl.completion import complete

        print(*complete(arguments[1:], COMMANDS, load_command), sep="\n")
        return 0
    name = arguments[0] if arguments and arguments[0] in COMMANDS else None
    command = load_command(name)
    program = f"tensorctl {name}" if name else "tensorctl"
    # Not `command.main`, which would turn a closed pipe into exit 1: "the answer is no".
    try:
        with command.make_context(program, arguments[bool(name) :]) as context:
            code: int = command.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    return code
