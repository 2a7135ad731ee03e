"""A tensor of one run, its counterpart in the other, and how far apart they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorctl_engine.analysis.diff.compare import compare_pairs
from tensorctl_engine.analysis.diff.masks import unmasked
from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.diff.pairing import Pair
from tensorctl_engine.analysis.diff.verdict import Comparison, Criteria
from tensorctl_engine.analysis.runs.axes import AxisOrder
from tensorctl_engine.analysis.runs.kinds import DivergenceKind
from tensorctl_engine.analysis.runs.sides import RunTensor
from tensorctl_engine.analysis.runs.slices import Part, visible_in
from tensorctl_engine.analysis.runs.values import zeroed_outside
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.workspace import Array


@dataclass(eq=False)
class Link:
    """One run is the guide: its tensors are followed in order, and each is given a partner."""

    guide: Part
    partner: Part
    guide_side: Side
    # Whether the two are meant to be the same, so that the runs part if they are not. A partner
    # that was only the nearest in value may be no counterpart at all.
    certain: bool
    way: AxisOrder | None = None  # from the guide's axes to the partner's; None if there is none
    visible: Array | None = None  # the step's attention mask
    named: Pair | None = None  # where the names or a rule made the pair
    twins: Sequence[RunTensor] = ()  # the tensors that equal the partner
    # The guide's tensor that is clearly nearer to the partner than this one is.
    outbid_by: RunTensor | None = None
    related: bool = False  # whether a search by value found the two alike at all
    pair: Pair = field(init=False)  # with the values as they are compared
    # These are set by `measure`, and the last by following the runs.
    comparison: Comparison = field(init=False)
    tally: Tally | None = None  # past any mask; None where the shapes differ
    departure: DivergenceKind | None = None
    is_all_rounding: bool = False  # and so says nothing

    def __post_init__(self) -> None:
        ours, theirs = self.guide.values, self.partner.values
        if self.way:
            theirs = self.way.undone(theirs, ours.shape)
        mask = visible_in(ours.shape, self.visible)
        real = "complex" not in (ours.dtype.kind, theirs.dtype.kind)
        if mask is not None and real and ours.shape == theirs.shape:
            ours, theirs = zeroed_outside(ours, mask), zeroed_outside(theirs, mask)
        values = {self.guide_side: ours, self.guide_side.other: theirs}
        actual, expected = (self.part(s).of.saved._replace(content=values[s]) for s in Side)
        pair = self.named or Pair(actual.name, None, None)
        self.pair = pair._replace(actual=actual, expected=expected)

    def part(self, side: Side) -> Part:
        return self.guide if side == self.guide_side else self.partner

    @property
    def tensors(self) -> tuple[RunTensor, RunTensor]:
        """ACTUAL's and EXPECTED's."""
        return self.part(Side.ACTUAL).of, self.part(Side.EXPECTED).of

    @property
    def rel_l2(self) -> float | None:
        return self.tally.rel_l2 if self.tally else None

    @property
    def inexact(self) -> bool:
        return self.guide.values.dtype.inexact or self.partner.values.dtype.inexact

    @property
    def plausible(self) -> bool:
        """Whether the two may well be counterparts, however far they have parted."""
        return not self.outbid_by and (self.certain or self.related or self.named is not None)

    @property
    def agrees(self) -> bool:
        return self.departure is None and self.outbid_by is None

    def criteria(self, options: DiffOptions) -> Criteria:
        """Two dtypes have a distance, whether or not a cast was asked for."""
        criteria = options.criteria(self.pair)
        differ = self.guide.values.dtype != self.partner.values.dtype
        return criteria._replace(cast=True) if differ else criteria

    def fails_what_was_asked(self, options: DiffOptions) -> bool:
        """Whether it fails a tolerance that the user gave. A dtype's default does not count."""
        criteria = options.criteria(self.pair)
        if criteria.exact and self.criteria(options) != criteria:  # a cast that was not allowed
            return True
        limited = criteria.max_rel_l2 is not None and self.inexact
        asked = criteria.exact or criteria.tolerance is not None or limited
        return asked and not self.comparison.passed


def measure(links: Sequence[Link], options: DiffOptions, *, explain: bool = False) -> None:
    """Compare the two sides of each link in full. With `explain`, look for a cause too."""
    jobs = []
    for link in links:
        assert link.pair.actual
        assert link.pair.expected
        jobs.append((link.pair.actual.tensor, link.pair.expected.tensor, link.criteria(options)))
    comparisons = compare_pairs(jobs, explain=explain)
    for link, (actual, expected, _), comparison in zip(links, jobs, comparisons, strict=True):
        link.comparison = comparison
        link.tally = unmasked(comparison.tally, actual, expected)
