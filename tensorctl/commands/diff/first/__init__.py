"""tensorctl diff --first."""

from collections.abc import Iterator, Sequence

from tensorctl.commands.diff.fields import REPORT_TYPES, ROW_TYPES, row_fields
from tensorctl.commands.diff.first.drawing import error_drawing
from tensorctl.commands.diff.first.fields import RUN_TYPES, link_fields, run_fields
from tensorctl.commands.diff.first.sentences import answer_lines, scope_lines
from tensorctl.commands.diff.view import Listing, map_field, row_details, rows_table
from tensorctl.commands.shared.checkpoint_view import caveat_fields, caveat_lines, csv_rows
from tensorctl.output.report import Fields, Line, Report, Rows, Section
from tensorctl_engine.analysis.diff.checkpoints import DiffRow
from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.runs.compare import diff_runs
from tensorctl_engine.analysis.runs.result import RunsDiff
from tensorctl_engine.formats.checkpoint import Checkpoint

_ROW_TYPES = {**ROW_TYPES, "reordered": bool}
_TYPES = {**REPORT_TYPES, "tensors": [_ROW_TYPES], **RUN_TYPES}


def first_report(
    actual: Checkpoint, expected: Checkpoint, options: DiffOptions, listing: Listing
) -> Report:
    """Its rows are the pairs that were followed, in order of execution, and then the rest."""
    result = diff_runs(actual, expected, options)
    links = result.followed
    agreed = result.divergence.at if result.divergence else len(links)
    rows = [DiffRow(link.pair, link.comparison, at < agreed) for at, link in enumerate(links)]
    rows += result.unfollowed

    def row(at: int) -> Fields:
        found = row_fields(rows[at]) | link_fields(links[at] if at < len(links) else None)
        return found | ({"map": map_field(rows[at])} if listing.map else {})

    fields = Rows(row, range(len(rows)))
    order = listing.sorted(range(len(rows)), fields, _ROW_TYPES)[: listing.top]
    whole = {
        "tensors": Rows(row, order),
        **run_fields(result),
        "suggested_rename": None,
        "metadata": [],
        **caveat_fields(result.notes, result.unread),
    }
    return Report(
        whole,
        _TYPES,
        lambda: _sections(result, options, rows, fields, order, listing),
        "tensors",
        {"divergence": result.passed},
        all_rows=fields,
        csv_rows=lambda: csv_rows(whole),
    )


def _sections(
    result: RunsDiff,
    options: DiffOptions,
    rows: Sequence[DiffRow],
    fields: Rows,
    order: Sequence[int],
    listing: Listing,
) -> Iterator[Section]:
    yield from answer_lines(result)
    if drawing := error_drawing(result):
        yield drawing
    if listing != Listing(map=listing.map):  # unasked, hundreds of rows would bury the answer
        sort_field = listing.field(_ROW_TYPES)
        entries = [(_label(rows[at], fields[at]), rows[at], fields[at]) for at in order]
        yield rows_table(entries, sort_field and sort_field.path)
    found = result.divergence
    if found and found.link and not found.link.comparison.passed:
        yield from row_details(rows[found.at], fields[found.at], options, 3)
        yield Line("")
    yield from scope_lines(result)
    yield from caveat_lines(result.notes, result.unread)


def _label(row: DiffRow, fields: Fields) -> str:
    name, other = row.pair.label or "(tensor)", fields["expected_name"]
    return name if other in (None, row.pair.name) else f"{name} = {other}"
