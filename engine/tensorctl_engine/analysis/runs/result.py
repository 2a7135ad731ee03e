"""What the comparison of two runs finds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorctl_engine.analysis.diff.checkpoints import DiffRow
from tensorctl_engine.analysis.runs.inputs import Overlap
from tensorctl_engine.analysis.runs.kinds import DivergenceKind
from tensorctl_engine.analysis.runs.links import Link
from tensorctl_engine.analysis.runs.quantizers import QuantizerError
from tensorctl_engine.analysis.runs.sides import Run, RunTensor
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.checkpoint import Unread


class Divergence(NamedTuple):
    kind: DivergenceKind
    at: int  # how many of the followed links come before it
    # ACTUAL's and EXPECTED's. One is None where only the other run has it.
    tensors: tuple[RunTensor | None, RunTensor | None]
    link: Link | None = None
    side: Side | None = None  # the run that ended, or that has the NaN or the quantiser
    input_agrees: bool | None = None
    nodes: Sequence[RunTensor] = ()  # of a graph, among which the fault lies
    quantizer: QuantizerError | None = None


class SetupDifference(NamedTuple):
    name: str
    actual: str
    expected: str


class RunsDiff(NamedTuple):
    runs: tuple[Run, Run]
    followed: list[Link]  # in order of execution
    divergence: Divergence | None
    unfollowed: list[DiffRow]
    overlaps: list[Overlap]  # of each pair of steps
    outputs_not_compared: list[RunTensor]
    coarsest_quantizer: QuantizerError | None
    setup: list[SetupDifference]
    notes: list[str]
    unread: list[Unread]

    @property
    def passed(self) -> bool:
        return self.divergence is None

    @property
    def before(self) -> Link | None:
        """The last float pair that agreed."""
        return next((k for k in self._back() if k.inexact and k.rel_l2 is not None), None)

    @property
    def tipped(self) -> Link | None:
        """The last integer pair before the divergence in which noise changed some choices."""
        integers = (link for link in self._back() if not link.inexact)
        return next((link for link in integers if link.tally and link.tally.mismatches), None)

    def _back(self) -> list[Link]:
        return self.followed[: self.divergence.at][::-1] if self.divergence else []
