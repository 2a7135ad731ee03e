"""One module or package for each command.

It defines `run`, whose docstring is the help and which returns a `Report`, or `SUBCOMMANDS`, a
dict of such functions.
"""

import importlib
from collections.abc import Callable
from inspect import Parameter, signature
from types import ModuleType
from typing import Any

from tensorctl.options.declare import Option, declared
from tensorctl.options.output import OutputOptions
from tensorctl.output.report import Report

Command = Callable[..., Any]


def module_of(name: str) -> ModuleType:
    return importlib.import_module(f"tensorctl.commands.{name}")


def functions_of(name: str) -> dict[str | None, Command]:
    """A command's function under None, or its subcommands' under their names."""
    module = module_of(name)
    return getattr(module, "SUBCOMMANDS", None) or {None: module.run}


def fields_of(name: str) -> list[str]:
    """The fields of a command's rows, where its module has them as `ROW_TYPES`."""
    return list(getattr(module_of(name), "ROW_TYPES", ()))


def parameters_of(function: Command) -> list[tuple[Parameter, Option]]:
    """All that a command takes, with the output options where it returns a report."""
    every = [*declared(function), *(declared(OutputOptions) if gives_report(function) else ())]
    # A command may declare the output options itself, to learn what will be shown.
    return list({parameter.name: (parameter, option) for parameter, option in every}.values())


def gives_report(function: Command) -> bool:
    return signature(function, eval_str=True).return_annotation is Report
