"""--help, with commands and options under headings."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

from tensorctl.options.declare import SECTIONS


def _write(formatter: Any, sections: dict[str, list[tuple[str, str]]]) -> None:
    for heading, rows in sections.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=24)


class CommandWithSections(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {name: [] for name in ("Arguments", *SECTIONS)}
        for parameter in self.get_params(ctx):
            heading = getattr(parameter, "rich_help_panel", None) or SECTIONS[-1]
            if record := parameter.get_help_record(ctx):
                sections[heading].append(record)
        _write(formatter, sections)


class GroupWithSections(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            heading = getattr(command, "rich_help_panel", None) or "Commands"
            sections.setdefault(heading, []).append((name, command.help or ""))
        _write(formatter, sections)
