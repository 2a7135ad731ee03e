"""tensorctl inspect."""

from typing import Annotated

from typer import Argument, Option

from tensorctl.options import Only, Raw, Skip
from tensorctl.output.report import Report
from tensorctl.wiring import command, new_app
from tensorctl_engine.core.errors import UsageError

app = new_app()


@command(app, "inspect")
def inspect(
    files: Annotated[
        list[str],
        Argument(metavar="FILE...", help="Files, FILE::NAME, folders, or - for standard input."),
    ],
    only: Only = None,
    skip: Skip = None,
    raw: Raw = None,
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
    from tensorctl.parsing import parse_raw
    from tensorctl.views import inspections as views
    from tensorctl_engine.analysis.inspection import inspect
    from tensorctl_engine.formats import open_tensors

    if no_stats and (problems or hist):
        raise UsageError("--problems and --hist need the values; leave out --no-stats")
    entries = [
        entry for file in dict.fromkeys(files) for entry in open_tensors(file, parse_raw(raw))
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
    obstacles = (
        f"{row['name'] or row['file']} cannot be decoded ({reason}); leave it out with --skip"
        for row in rows
        if (reason := row["undecodable"])
    )
    return Report(
        {"tensors": [rows[at] for at in shown]},
        lambda: views.inspect_sections(items, rows, shown, with_values=values),
        "tensors",
        all_rows=rows,
        unanswerable=next(obstacles, None),
    )
