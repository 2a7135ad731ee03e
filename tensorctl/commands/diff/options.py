"""The options with which `diff` and `match` open two sides, choose pairs and judge them."""

from dataclasses import dataclass
from typing import Annotated

from tensorctl.options.common import Atol, Only, Reading, Rtol, Skip
from tensorctl.options.declare import JUDGING, PAIRING, Argument, Option
from tensorctl.options.parsing import parse_named_tolerance, parse_rename, parse_tolerance
from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.diff.pairing import Rename
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.tolerance import Tolerance, given_tolerance
from tensorctl_engine.formats import Checkpoint, open_checkpoint


@dataclass(kw_only=True)
class Comparing:
    actual: Annotated[str, Argument(metavar="ACTUAL", help="A file, folder, URL, FILE::NAME or -.")]
    expected: Annotated[str, Argument(metavar="EXPECTED", help="What it should hold.")]
    cast: Annotated[
        bool,
        Option("--cast", section=JUDGING, help="Compare across dtypes: pass a correct rounding."),
    ] = False
    exact: Annotated[bool, Option("--exact", section=JUDGING, help="Pass only identical bits.")] = (
        False
    )
    rtol: Rtol = None
    atol: Atol = None
    tol: Annotated[
        list[str] | None,
        Option(
            "--tol",
            metavar="GLOB=RTOL,ATOL",
            section=JUDGING,
            help="The tolerance for matching names, integers too. The last match wins.",
        ),
    ] = None
    max_rel_l2: Annotated[
        str | None,
        Option(
            "--max-rel-l2",
            metavar="NUMBER",
            section=JUDGING,
            help="Pass a float tensor whose error, as a whole, is at most this share of its norm.",
        ),
    ] = None
    only: Only = None
    skip: Skip = None
    rename: Annotated[
        list[str] | None,
        Option(
            "--rename",
            metavar="OLD=NEW",
            section=PAIRING,
            help="Rewrite ACTUAL's names. Repeatable.",
        ),
    ] = None
    allow_missing: Annotated[
        bool,
        Option("--allow-missing", section=PAIRING, help="Excuse tensors that only EXPECTED has."),
    ] = False
    allow_extra: Annotated[
        bool, Option("--allow-extra", section=PAIRING, help="Excuse tensors that only ACTUAL has.")
    ] = False
    metadata: Annotated[
        bool,
        Option(
            "--metadata", section=JUDGING, help="Fail where what lies beside the tensors differs."
        ),
    ] = False
    reading: Reading

    def parsed(self) -> DiffOptions:
        rtol, atol = parse_tolerance(self.rtol, "--rtol"), parse_tolerance(self.atol, "--atol")
        named = map(parse_named_tolerance, self.tol or ())
        return DiffOptions(
            tolerance=given_tolerance(rtol, atol),
            named_tolerances=[(glob, Tolerance(*pair)) for glob, pair in named],
            exact=self.exact,
            cast=self.cast,
            max_rel_l2=parse_tolerance(self.max_rel_l2, "--max-rel-l2"),
            renames=[Rename(*parse_rename(text)) for text in self.rename or ()],
            only=self.only or (),
            skip=self.skip or (),
            allow_missing=self.allow_missing,
            allow_extra=self.allow_extra,
            metadata=self.metadata,
            dequantize=self.reading.dequantize,
        )

    def open(self) -> tuple[Checkpoint, Checkpoint]:
        if all(side.partition("::")[0] == "-" for side in (self.actual, self.expected)):
            raise UsageError("standard input can be only one of the two sides")
        reading = self.reading.parsed(self.skip)
        return open_checkpoint(self.actual, reading), open_checkpoint(self.expected, reading)
