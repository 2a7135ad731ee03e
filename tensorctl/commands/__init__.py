"""One module or package for each command.

It defines `run`, whose docstring is the help and which returns a `Report`, or `SUBCOMMANDS`, a
dict of such functions.
"""

import importlib
from collections.abc import Callable
from inspect import Parameter, signature
from typing import Any

from tensorctl.options.declare import Option, declared
from tensorctl.options.output import OutputOptions
from tensorctl.output.report import Report

Command = Callable[..., Any]


def functions_of(name: str) -> dict[str | None, Command]:
    """A command's function under None, or its subcommands' under their names."""
    module = importlib.import_module(f"tensorctl.commands.{name}")
    return getattr(module, "SUBCOMMANDS", None) or {None: module.run}


def parameters_of(function: Command) -> list[tuple[Parameter, Option]]:
    """All that a command takes, with the output options where it returns a report."""
    return [*declared(function), *(declared(OutputOptions) if gives_report(function) else ())]


def gives_report(function: Command) -> bool:
    return signature(function, eval_str=True).return_annotation is Report
