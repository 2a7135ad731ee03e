"""tensorctl diff."""

from typing import Annotated

from tensorctl.commands.diff.view import ROW_TYPES, diff_sections, row_fields
from tensorctl.options.common import Atol, Only, Reading, Rtol, Skip
from tensorctl.options.declare import Argument, Option
from tensorctl.options.parsing import (
    parse_named_tolerance,
    parse_rename,
    parse_tolerance,
)
from tensorctl.output.report import Report
from tensorctl_engine.analysis.diff.mismatch_map import MismatchMap, mismatch_map
from tensorctl_engine.analysis.diff.pairing import Rename
from tensorctl_engine.analysis.diff.run import Diff, DiffRules, diff
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.tolerance import Tolerance, given_tolerance
from tensorctl_engine.formats import open_checkpoint


def run(
    actual: Annotated[str, Argument(metavar="ACTUAL", help="A file, FILE::NAME, a folder or -.")],
    expected: Annotated[str, Argument(metavar="EXPECTED", help="What it should hold.")],
    reading: Reading,
    rtol: Rtol = None,
    atol: Atol = None,
    tol: Annotated[
        list[str] | None,
        Option(
            "--tol",
            metavar="GLOB=RTOL,ATOL",
            help="The tolerance for matching names, integers too. The last match wins.",
        ),
    ] = None,
    exact: Annotated[bool, Option("--exact", help="Pass only identical bits.")] = False,
    cast: Annotated[
        bool, Option("--cast", help="Compare across dtypes: pass a correct rounding.")
    ] = False,
    rename: Annotated[
        list[str] | None,
        Option("--rename", metavar="OLD=NEW", help="Rewrite ACTUAL's names. Repeatable."),
    ] = None,
    only: Only = None,
    skip: Skip = None,
    allow_missing: Annotated[
        bool, Option("--allow-missing", help="Excuse tensors that only EXPECTED has.")
    ] = False,
    allow_extra: Annotated[
        bool, Option("--allow-extra", help="Excuse tensors that only ACTUAL has.")
    ] = False,
    list_all: Annotated[
        bool, Option("--all", help="List every tensor, and the details of every failure.")
    ] = False,
    draw_maps: Annotated[bool, Option("--map", help="Draw where the mismatches lie.")] = False,
) -> Report:
    """Say whether tensors differ, where, and why. Any two formats can be compared.

    \b
    Example:
      tensorctl diff export.safetensors model.safetensors --cast
    """

    if all(side.partition("::")[0] == "-" for side in (actual, expected)):
        raise UsageError("standard input can be only one of the two sides")
    rules = DiffRules(
        given_tolerance(parse_tolerance(rtol, "--rtol"), parse_tolerance(atol, "--atol")),
        [(glob, Tolerance(*pair)) for glob, pair in map(parse_named_tolerance, tol or ())],
        exact,
        cast,
        [Rename(*parse_rename(text)) for text in rename or ()],
        only or (),
        skip or (),
        allow_missing,
        allow_extra,
    )
    result = diff(
        open_checkpoint(actual, reading.parsed()).tensors,
        open_checkpoint(expected, reading.parsed()).tensors,
        rules,
    )
    maps = _maps(result) if draw_maps else {}
    rows = [row_fields(row) for row in result.rows]
    for row in rows if draw_maps else ():
        row["map"] = maps[row["name"]]._asdict() if row["name"] in maps else None
    return Report(
        {"tensors": rows, "suggested_rename": result.suggested_rename},
        {"tensors": [ROW_TYPES], "suggested_rename": str},
        lambda: diff_sections(result, maps, list_all=list_all),
        "tensors",
        {"verdict": result.passed},
    )


def _maps(result: Diff) -> dict[str | None, MismatchMap]:

    return {
        pair.name: mismatch_map(pair.actual.tensor, pair.expected.tensor, comparison.judge)
        for pair, comparison, passed in result.rows
        if not passed and pair.actual and pair.expected and comparison.judge
    }
