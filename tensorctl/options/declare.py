"""How a command declares its options: as annotated parameters, alone or in groups.

A group is a dataclass of such annotations. A parameter of that type stands for all its options.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any, get_args

# The headings of --help, in their order.
SECTIONS = OPTIONS, JUDGING, PAIRING, READING, LISTING, OUTPUT = (
    "Options",
    "What passes",
    "Choosing by name",
    "Reading files",
    "What is listed",
    "Output",
)


class Option:
    """The arguments of `typer.Option`.

    The metavar also chooses what the shell completes: see `completion.py`. One written `a|b|c`
    completes to those words. An option with no metavar takes no value.
    """

    def __init__(
        self, *flags: str, metavar: str | None = None, section: str = OPTIONS, **settings: Any
    ) -> None:
        self.flags, self.metavar, self.section, self.settings = flags, metavar, section, settings


class Argument(Option):
    """The arguments of `typer.Argument`."""


def _is_group(parameter: inspect.Parameter) -> bool:
    return is_dataclass(parameter.annotation)


def declared(function: Callable[..., Any]) -> Iterator[tuple[inspect.Parameter, Option]]:
    """Each parameter, with its bare type and its declaration, and with groups opened up."""
    for parameter in inspect.signature(function, eval_str=True).parameters.values():
        if _is_group(parameter):
            yield from declared(parameter.annotation)
        else:
            kind, option = get_args(parameter.annotation)
            yield parameter.replace(annotation=kind, kind=parameter.KEYWORD_ONLY), option


def call_with(function: Callable[..., Any], values: dict[str, Any]) -> Any:
    """Call `function` with the values of its declared parameters, putting its groups together."""
    return function(
        **{
            name: call_with(each.annotation, values) if _is_group(each) else values[name]
            for name, each in inspect.signature(function, eval_str=True).parameters.items()
        }
    )
