"""The options of every command that prints a report."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated

from tensorctl.options.declare import OUTPUT, Option
from tensorctl_engine.core.errors import UsageError, choose

FORMATS = ("table", "json", "markdown", "csv")


@dataclass
class OutputOptions:
    format: Annotated[
        str | None,
        Option(
            "--format", metavar="|".join(FORMATS), section=OUTPUT, help="How to print the report."
        ),
    ] = None
    json: Annotated[bool, Option("--json", section=OUTPUT, help="Short for --format json.")] = False
    get: Annotated[
        list[str] | None,
        Option(
            "--get",
            metavar="FIELD[,FIELD]",
            section=OUTPUT,
            help="Print only these fields, with tabs between them.",
        ),
    ] = None
    expect: Annotated[
        list[str] | None,
        Option(
            "--expect",
            metavar="FIELD=VALUE",
            section=OUTPUT,
            help="Exit 1 unless this holds on every row. Also <, >, <=, >=, != or a bare FIELD.",
        ),
    ] = None
    debug: Annotated[
        bool, Option("--debug", section=OUTPUT, help="Show the traceback of an error.")
    ] = False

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

    def expects(self, fields: Collection[str]) -> bool:
        """Whether an --expect names one of these fields of a row."""
        return any(_names_one(text, fields) for text in self.expect or ())

    def prints(self, fields: Collection[str], *, in_the_table: bool) -> bool:
        """Whether one of these fields of a row is printed, given whether the table has one."""
        if self.paths:
            return any(_names_one(path, fields) for path in self.paths)
        return in_the_table or self.style in ("json", "csv")


def _names_one(text: str, fields: Collection[str]) -> bool:
    """`tensors` leads to every field of a row."""
    first_word = re.split(r"[^\w]", text.strip().lower())[0]
    return first_word in (*fields, "tensors")
