"""tensorctl inspect."""

from typing import Annotated

from tensorctl.commands.inspect import view as views
from tensorctl.options.common import Only, Reading, Skip
from tensorctl.options.declare import Argument, Option
from tensorctl.output.report import Report
from tensorctl_engine.analysis.inspection import inspect
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.formats import open_checkpoint


def run(
    files: Annotated[
        list[str],
        Argument(metavar="FILE...", help="Files, FILE::NAME, folders, or - for standard input."),
    ],
    reading: Reading,
    only: Only = None,
    skip: Skip = None,
    problems: Annotated[
        bool, Option("--problems", help="List only the tensors with NaN or infinity.")
    ] = False,
    no_stats: Annotated[bool, Option("--no-stats", help="Read the headers only.")] = False,
    hist: Annotated[bool, Option("--hist", help="Draw a histogram in each row.")] = False,
    values: Annotated[bool, Option("--values", help="Show the values too.")] = False,
) -> Report:
    """Say what is in tensor files, and whether it is healthy.

    A readable file is exit 0. Add --expect finite to make NaN or infinity exit 1.

    \b
    Example:
      tensorctl inspect model.safetensors --problems --expect finite
    """

    if no_stats and (problems or hist):
        raise UsageError("--problems and --hist need the values; leave out --no-stats")
    entries = [
        entry
        for file in dict.fromkeys(files)
        for entry in open_checkpoint(file, reading.parsed()).tensors
    ]
    items = inspect(
        entries,
        only=only or (),
        skip=skip or (),
        with_statistics=not no_stats,
        with_histograms=hist,
    )
    rows = [
        views.row_fields(item, measured=not no_stats, with_values=values, with_histogram=hist)
        for item in items
    ]
    shown = [at for at, row in enumerate(rows) if not problems or views.is_problem(row)]
    return Report(
        {"tensors": [rows[at] for at in shown]},
        {"tensors": [views.ROW_TYPES]},
        lambda: views.inspect_sections(items, rows, shown, with_values=values),
        "tensors",
        all_rows=rows,
        row_name=lambda row: row["name"] or row["file"],
    )
