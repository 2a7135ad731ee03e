"""The options that commands share.

A metavar also chooses what the shell completes: see `completion.py`. One written `a|b|c`
completes to those words.
"""

from typing import Annotated

from typer import Option

from tensorctl.wiring import OptionGroup

FORMATS = ("table", "json", "markdown", "csv")


class OutputOptions(OptionGroup):
    format: Annotated[
        str | None, Option("--format", metavar="|".join(FORMATS), help="How to print the report.")
    ] = None
    json: Annotated[bool, Option("--json", help="Short for --format json.")] = False
    get: Annotated[
        list[str] | None,
        Option("--get", metavar="FIELD[,FIELD]", help="Print only these fields, bare."),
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


Raw = Annotated[
    str | None,
    Option("--raw", metavar="DTYPE[:SHAPE]", help="Read a headerless dump, as in float32:2x3."),
]
Only = Annotated[
    list[str] | None,
    Option("--only", metavar="GLOB", help="Take only the names that match. Repeatable."),
]
Skip = Annotated[
    list[str] | None,
    Option("--skip", metavar="GLOB", help="Leave out the names that match. Repeatable."),
]
Rtol = Annotated[
    str | None, Option("--rtol", metavar="NUMBER", help="The relative tolerance for floats.")
]
Atol = Annotated[
    str | None, Option("--atol", metavar="NUMBER", help="The absolute tolerance for floats.")
]
