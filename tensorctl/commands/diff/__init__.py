"""tensorctl diff."""

from typing import Annotated

from tensorctl.commands.diff.fields import ROW_TYPES, metadata_fields
from tensorctl.commands.diff.options import Comparing
from tensorctl.commands.diff.view import Listing, diff_report
from tensorctl.commands.shared.comparison_view import MEASURED_FIELDS
from tensorctl.options.declare import PAIRING, Option
from tensorctl.options.output import OutputOptions
from tensorctl.output.report import Line, Report
from tensorctl_engine.analysis.diff.checkpoints import diff, metadata_differences
from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.rules.file import load_rules
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats import Checkpoint, open_checkpoint


def run(
    *,
    comparing: Comparing,
    rules: Annotated[
        str | None,
        Option(
            "--rules",
            metavar="FILE",
            section=PAIRING,
            help="Pair and rearrange by the rules in a TOML file.",
        ),
    ] = None,
    first: Annotated[
        bool,
        Option(
            "--first", help="Name the layer at which two runs part; exit 0 only if they do not."
        ),
    ] = False,
    lora: Annotated[
        str | None,
        Option("--lora", metavar="PATH", help="Check that ACTUAL is EXPECTED plus this adapter."),
    ] = None,
    listing: Listing,
    output: OutputOptions,
) -> Report:
    """Say whether tensors differ, where, and why. Any two formats can be compared.

    An export is checked against its original with its settings: config, tokenizer and graph.

    \b
    Example:
      tensorctl diff export.safetensors model.safetensors --cast
    """
    listing.field(ROW_TYPES)
    shown = output.prints(MEASURED_FIELDS, in_the_table=listing.all)
    options = with_files(comparing.parsed(), rules, lora)._replace(
        distances=shown or output.expects(MEASURED_FIELDS) or listing.sort is not None
    )
    return compared(*comparing.open(), options, listing, first=first)


def with_files(options: DiffOptions, rules: str | None, lora: str | None) -> DiffOptions:
    """`options` with the rules and the adapter at those paths."""
    return options._replace(
        rules=None if rules is None else load_rules(rules),
        lora=None if lora is None else open_checkpoint(lora),
    )


def compared(
    actual: Checkpoint, expected: Checkpoint, options: DiffOptions, listing: Listing, *, first: bool
) -> Report:
    """The report on two opened sides: as runs with `first`, and otherwise tensor by tensor."""
    if not first:
        return diff_report(diff(actual, expected, options), options, listing)
    if options.lora:
        raise UsageError("--lora is for weights, and --first for runs; give one of them")
    from tensorctl.commands.diff.first import first_report

    report = first_report(actual, expected, options._replace(distances=True), listing)
    differences = list(metadata_differences(actual.metadata, expected.metadata, options.skip))
    beside = {"metadata": metadata_fields(differences), "settings": []}
    runs = report._replace(fields={**report.fields, **beside})
    if not (options.metadata and differences):
        return runs
    line = Line(f"the metadata differs: {some([each.name for each in differences], 3)}", "bad")
    return runs._replace(
        verdicts={**report.verdicts, "same metadata": False},
        sections=lambda: [*report.sections(), line],
    )
