"""tensorctl diff."""

from typing import Annotated

from tensorctl.commands.diff.fields import ROW_TYPES
from tensorctl.commands.diff.options import Comparing
from tensorctl.commands.diff.view import Listing, diff_report
from tensorctl.options.declare import Option
from tensorctl.output.report import Report
from tensorctl_engine.analysis.diff.checkpoints import diff
from tensorctl_engine.analysis.rules.file import load_rules


def run(
    *,
    comparing: Comparing,
    rules: Annotated[
        str | None,
        Option("--rules", metavar="FILE", help="Pair and rearrange by the rules in a TOML file."),
    ] = None,
    first: Annotated[
        bool, Option("--first", help="Name the layer at which two recorded runs part.")
    ] = False,
    listing: Listing,
) -> Report:
    """Say whether tensors differ, where, and why. Any two formats can be compared.

    \b
    Example:
      tensorctl diff export.safetensors model.safetensors --cast
    """
    listing.field(ROW_TYPES)
    options = comparing.parsed()._replace(
        rules=None if rules is None else load_rules(rules), first=first
    )
    return diff_report(diff(*comparing.open(), options), options, listing)
