"""The list of commands, and handing the one that is named to Typer."""

import importlib
import inspect
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tensorctl import __version__
from tensorctl.commands import Command, functions_of, gives_report, module_of, parameters_of
from tensorctl.help import CommandWithSections, GroupWithSections
from tensorctl.options.declare import Argument, call_with
from tensorctl.options.output import OutputOptions
from tensorctl.output.deliver import deliver
from tensorctl_engine.core.errors import UsageError

JOBS = {
    "Check files and exports": {
        "inspect": "Say what is in tensor files, and whether it is healthy.",
        "diff": "Say whether a copy, an export or a run differs, where, and why.",
        "match": "Find which tensor of a port is which, and how it was rearranged.",
    },
    "Debug a run": {
        "record": "Save each layer's output while a program runs, for diff --first.",
        "watch": "Stop a program at its first harmful NaN, and name the operation.",
    },
    "Find a framework's bugs": {
        "audit": "Check each operation that a program makes, on its real tensors.",
        "check": "Search a framework, or your own kernels, for tensor bugs.",
    },
    "Places and layouts": {
        "create": "Make a tensor on a place and show it.",
        "reduce": "Take the mean, sum, min, max or std over some axes.",
        "moveaxis": "Move axes, as a view or as a dense tensor.",
        "copy": "Copy across places and layouts, and verify every bit.",
        "place": "List, compare and require places.",
    },
    "Set up": {"completion": "Print the completion script for bash, zsh or fish."},
}
COMMANDS = [name for commands in JOBS.values() for name in commands]
PIPE_CLOSED = 141


def dispatch(arguments: list[str]) -> int:
    if arguments[:1] == ["__complete"]:
        completion = importlib.import_module("tensorctl.completion")
        print(*completion.complete(arguments[1:], COMMANDS), sep="\n")
        return 0
    name = arguments[0] if arguments and arguments[0] in COMMANDS else None
    program = f"tensorctl {name}" if name else "tensorctl"
    app = _command_app(name) if name else _overview_app()
    try:
        return app(arguments[bool(name) :], prog_name=program, standalone_mode=False) or 0
    except SystemExit as stop:
        # Typer ends with 1 on a closed pipe, which here would mean "the answer is no".
        if stop.code != 1:
            raise
        return PIPE_CLOSED
    except Exception as error:
        # Typer 0.27 exports no base class for its usage errors.
        if not hasattr(error, "format_message"):
            raise
        raise UsageError(f"{error.format_message()} (see '{program} --help')") from None


def _new_app(summary: str | None, group: type[TyperGroup] = TyperGroup) -> typer.Typer:
    return typer.Typer(
        cls=group,
        help=summary,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


def _command_app(name: str) -> typer.Typer:
    functions = functions_of(name)
    app = _new_app(None if None in functions else module_of(name).__doc__)
    for subcommand, function in functions.items():
        add = app.command(subcommand or name, cls=CommandWithSections, help=function.__doc__)
        add(_for_typer(function))
    return app


def _for_typer(function: Command) -> Command:
    """A function whose signature has one parameter for each option, and that gives an exit code."""

    def invoke(**values: Any) -> Any:
        if not gives_report(function):
            return call_with(function, values)
        return deliver(lambda: call_with(function, values), call_with(OutputOptions, values))

    parameters = []
    for parameter, option in parameters_of(function):
        make: Command = typer.Argument if isinstance(option, Argument) else typer.Option
        section = "Arguments" if isinstance(option, Argument) else option.section
        declaration = make(
            *option.flags, metavar=option.metavar, rich_help_panel=section, **option.settings
        )
        parameters.append(
            parameter.replace(annotation=Annotated[parameter.annotation, declaration])
        )
    invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    invoke.__annotations__ = {each.name: each.annotation for each in parameters}
    return invoke


def _overview_app() -> typer.Typer:
    """It knows only the commands' names, so that it imports none of them."""
    app = _new_app(_overview.__doc__, GroupWithSections)
    app.callback()(_overview)
    for job, commands in JOBS.items():
        for command, summary in commands.items():
            app.command(command, help=summary, rich_help_panel=job)(_misplaced_command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorctl {__version__}")
        raise typer.Exit


def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Check that a model's export is right, find where two runs part, and find what made a NaN.

    Exit codes: 0 the answer is yes, 1 the answer is no, 2 there is no answer.

    \b
    Examples:
      tensorctl diff model-Q4_0.gguf original/
      tensorctl diff bad.safetensors good.safetensors --first
      tensorctl watch -- python train.py
    """


def _misplaced_command() -> None:
    raise typer.BadParameter("the command's name comes first")
