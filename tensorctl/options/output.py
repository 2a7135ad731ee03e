"""The options of every command that prints a report."""

from dataclasses import dataclass
from typing import Annotated

from tensorctl.options.declare import Option
from tensorctl_engine.core.errors import UsageError, choose

FORMATS = ("table", "json", "markdown", "csv")


@dataclass
class OutputOptions:
    format: Annotated[
        str | None, Option("--format", metavar="|".join(FORMATS), help="How to print the report.")
    ] = None
    json: Annotated[bool, Option("--json", help="Short for --format json.")] = False
    get: Annotated[
        list[str] | None,
        Option(
            "--get",
            metavar="FIELD[,FIELD]",
            help="Print only these fields, with tabs between them.",
        ),
    ] = None
    expect: Annotated[
        list[str] | None,
        Option(
            "--expect",
            metavar="FIELD=VALUE",
            help="Exit 1 unless this holds on every row. Also <, >, <=, >=, != or a bare FIELD.",
        ),
    ] = None
    debug: Annotated[bool, Option("--debug", help="Show the traceback of an error.")] = False

    @property
    def style(self) -> str:
        named = None if self.format is None else choose(self.format, FORMATS, "format")
        if self.json and named not in (None, "json"):
            raise UsageError(f"--json and --format {named} disagree; give one of them")
        style = "json" if self.json else named or "table"
        if self.get and style != "table":
            raise UsageError(f"--get prints bare fields, not {style}; give one of them")
        return style

    @property
    def paths(self) -> list[str]:
        """The fields that --get names."""
        paths = [path.strip() for text in self.get or () for path in text.split(",")]
        if self.get and not any(paths):
            raise UsageError("--get needs the name of a field, as in --get shape")
        return [path for path in paths if path]
