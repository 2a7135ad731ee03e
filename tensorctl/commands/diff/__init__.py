"""tensorctl diff."""

from typing import Annotated

from tensorctl.commands.diff.fields import ROW_TYPES
from tensorctl.commands.diff.options import Comparing
from tensorctl.commands.diff.view import Listing, diff_report
from tensorctl.commands.shared.comparison_view import MEASURED_FIELDS
from tensorctl.options.declare import PAIRING, Option
from tensorctl.options.output import OutputOptions
from tensorctl.output.report import Report
from tensorctl_engine.analysis.diff.checkpoints import diff
from tensorctl_engine.analysis.rules.file import load_rules
from tensorctl_engine.formats import open_checkpoint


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
        bool, Option("--first", help="Name the layer at which two recorded runs part.")
    ] = False,
    lora: Annotated[
        str | None,
        Option("--lora", metavar="PATH", help="Check that ACTUAL is EXPECTED plus this adapter."),
    ] = None,
    listing: Listing,
    output: OutputOptions,
) -> Report:
    """Say whether tensors differ, where, and why. Any two formats can be compared.

    \b
    Example:
      tensorctl diff export.safetensors model.safetensors --cast
    """
    listing.field(ROW_TYPES)
    shown = output.prints(MEASURED_FIELDS, in_the_table=listing.all)
    options = comparing.parsed()._replace(
        rules=None if rules is None else load_rules(rules),
        lora=None if lora is None else open_checkpoint(lora),
        first=first,
        distances=first or shown or output.expects(MEASURED_FIELDS) or listing.sort is not None,
    )
    return diff_report(diff(*comparing.open(), options), options, listing)
