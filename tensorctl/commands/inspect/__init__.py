"""tensorctl inspect."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from tensorctl.commands.inspect.fields import (
    MEASURED_FIELDS,
    REPORT_TYPES,
    ROW_TYPES,
    row_fields,
    totals_fields,
)
from tensorctl.commands.inspect.summary import SCREEN_COLUMNS, summary_sections
from tensorctl.commands.inspect.view import Listed, is_problem, listing_sections, metadata_lines
from tensorctl.commands.shared.checkpoint_view import (
    caveat_fields,
    caveat_lines,
    csv_rows,
    metadata_field,
)
from tensorctl.commands.shared.listing import Order
from tensorctl.options.common import Only, Reading, Skip
from tensorctl.options.declare import Argument, Option
from tensorctl.options.output import OutputOptions
from tensorctl.output.report import Fields, Line, Report, Section
from tensorctl_engine.analysis.inspection import Inspected, inspect
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.formats import Checkpoint, ReadOptions, open_checkpoint
from tensorctl_engine.io.stores import without_secrets


def run(
    files: Annotated[
        list[str],
        Argument(metavar="FILE", help="Files, folders, URLs, FILE::NAME, or - for standard input."),
    ],
    *,
    summary: Annotated[
        bool, Option("--summary", help="Fit a model on one screen, with its layers folded.")
    ] = False,
    problems: Annotated[
        bool, Option("--problems", help="List only the tensors with NaN or infinity.")
    ] = False,
    fits: Annotated[
        str | None,
        Option("--fits", metavar="DTYPE", help="Exit 1 unless every float survives this cast."),
    ] = None,
    only: Only = None,
    skip: Skip = None,
    order: Order,
    no_stats: Annotated[bool, Option("--no-stats", help="Read the headers only.")] = False,
    hist: Annotated[bool, Option("--hist", help="Draw a histogram in each row.")] = False,
    values: Annotated[bool, Option("--values", help="Show the values too.")] = False,
    reading: Reading,
    output: OutputOptions,
) -> Report:
    """Say what is in tensor files, and whether it is healthy.

    A readable file is exit 0. Add --expect finite to make NaN or infinity exit 1.

    \b
    Example:
      tensorctl inspect model.safetensors --problems --expect finite
    """
    if no_stats and (problems or hist or fits is not None):
        raise UsageError("--problems, --hist and --fits need the values; leave out --no-stats")
    if summary and (hist or values):
        raise UsageError("--hist and --values are for single tensors; leave out --summary")
    target = None if fits is None else DType.parse(fits)
    sort_field = order.field(ROW_TYPES)
    checkpoint = _joined(
        list(dict.fromkeys(files)), reading.parsed(skip)._replace(allow_empty=True)
    )
    if not checkpoint.tensors:
        return _of_metadata_alone(checkpoint, asks_of_tensors=bool(target or only))
    if target:
        checkpoint.require_all_read(skip or ())
    prints_all = not problems and output.prints(MEASURED_FIELDS, in_the_table=True)
    measures_all = prints_all or summary or hist or target or sort_field
    items = inspect(
        checkpoint.tensors,
        only=only or (),
        skip=skip or (),
        with_statistics=not no_stats,
        with_histograms=hist,
        fits=target,
        only_if_nonfinite=not (measures_all or output.expects(MEASURED_FIELDS)),
    )
    rows = [
        row_fields(item, measured=not no_stats, values=values, hist=hist, fits=bool(target))
        for item in items
    ]
    wanted = (at for at, row in enumerate(rows) if not problems or is_problem(row))
    shown = order.sorted(wanted, rows, ROW_TYPES)[: None if summary else order.top]
    listed = Listed(checkpoint, items, rows, shown, target, sort_field and sort_field.path)
    fields = {"tensors": [rows[at] for at in shown], **_whole_fields(checkpoint, items)}

    def require_answer(path: str) -> None:
        checkpoint.require_all_read(skip or ())
        for item in items:
            item.saved.verify_header()
            if path.startswith("totals") and path != "totals.tensors":
                _ = item.saved.tensor  # raises for one that could not be counted

    return Report(
        fields,
        REPORT_TYPES,
        lambda: (
            summary_sections(listed, order.top) if summary else listing_sections(listed, values)
        ),
        "tensors",
        {"fits": all(row["fits"] for row in rows)} if target else {},
        all_rows=rows,
        row_name=lambda row: row["name"] or row["file"],
        before_expecting=require_answer,
        csv_rows=lambda: csv_rows(fields),
        width=SCREEN_COLUMNS if summary else None,
    )


def _of_metadata_alone(checkpoint: Checkpoint, *, asks_of_tensors: bool) -> Report:
    """Such as a GGUF that holds only a vocabulary."""
    if asks_of_tensors:
        raise UsageError("there are no tensors, only metadata")

    def require_answer(path: str) -> None:
        checkpoint.require_all_read()

    def sections() -> Iterator[Section]:
        yield from metadata_lines(checkpoint.metadata, in_full=True)
        yield from caveat_lines(checkpoint.notes, checkpoint.unread)
        yield Line("no tensors", "warn")

    fields = {"tensors": [], **_whole_fields(checkpoint, [])}
    return Report(fields, REPORT_TYPES, sections, "tensors", before_expecting=require_answer)


def _whole_fields(checkpoint: Checkpoint, items: Sequence[Inspected]) -> Fields:
    return {
        "totals": totals_fields(items),
        "metadata": {name: metadata_field(value) for name, value in checkpoint.metadata.items()},
        **caveat_fields(checkpoint.notes, checkpoint.unread),
    }


def _joined(references: Sequence[str], options: ReadOptions) -> Checkpoint:
    """Where there are several, each name in the metadata starts with its file's."""
    parts = {reference: open_checkpoint(reference, options) for reference in references}
    # A glob names each part of a split file, though the first part or an index reads them all.
    for whole in [part for part in parts.values() if part.companions]:
        held = {saved.reference for saved in whole.tensors}
        for path in set(whole.companions) & set(parts):
            if {saved.reference for saved in parts[path].tensors} < held:
                del parts[path]
    return Checkpoint(
        [saved for part in parts.values() for saved in part.tensors],
        {
            f"{without_secrets(reference)}::{name}" if len(parts) > 1 else name: value
            for reference, part in parts.items()
            for name, value in part.metadata.items()
        },
        list(dict.fromkeys(note for part in parts.values() for note in part.notes)),
        list(dict.fromkeys(each for part in parts.values() for each in part.unread)),
    )
