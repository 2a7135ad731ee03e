"""Declaring commands, so that shared options are written once and every report ends alike."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from tensorctl.output.report import Report


def new_app(summary: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=summary,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


class OptionGroup:
    """Options that several commands share, written as annotated attributes with defaults.

    A command's parameter of such a type stands for all of the group's options.
    """

    def __init__(self, **values: Any) -> None:
        self.__dict__.update(values)

    @classmethod
    def parameters(cls) -> list[inspect.Parameter]:
        kind = inspect.Parameter.KEYWORD_ONLY
        return [
            inspect.Parameter(name, kind, default=getattr(cls, name), annotation=annotation)
            for name, annotation in inspect.get_annotations(cls, eval_str=True).items()
        ]


def command(app: typer.Typer, name: str) -> Callable[[Callable[..., Report]], None]:
    """Register a function that returns a report, adding the options of every command."""
    from tensorctl.options import OutputOptions

    def register(function: Callable[..., Report]) -> None:
        groups: dict[str, type[OptionGroup]] = {}
        parameters: list[inspect.Parameter] = []
        for parameter in inspect.signature(function, eval_str=True).parameters.values():
            annotation = parameter.annotation
            if inspect.isclass(annotation) and issubclass(annotation, OptionGroup):
                groups[parameter.name] = annotation
                parameters += annotation.parameters()
            else:
                parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
        parameters += OutputOptions.parameters()

        def invoke(**values: Any) -> int:
            from tensorctl.output.deliver import deliver

            def take(group: type[OptionGroup]) -> Any:
                return group(**{name: values.pop(name) for name in group.__annotations__})

            output = take(OutputOptions)
            grouped = {name: take(group) for name, group in groups.items()}
            return deliver(lambda: function(**values, **grouped), output)

        invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        invoke.__annotations__ = {each.name: each.annotation for each in parameters}
        app.command(name, help=function.__doc__)(invoke)

    return register
