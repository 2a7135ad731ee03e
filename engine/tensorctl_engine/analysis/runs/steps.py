"""Pairing the steps of two runs. A step is one call of the model, and what follows it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorctl_engine.analysis.runs.inputs import (
    Overlap,
    assumed_overlap,
    first_difference,
    given,
    overlap_of,
)
from tensorctl_engine.analysis.runs.sides import Run, RunTensor
from tensorctl_engine.analysis.selection import matches
from tensorctl_engine.core.errors import TensorctlError, option
from tensorctl_engine.core.side import Side

Step = Sequence[RunTensor]


class IncomparableRunsError(TensorctlError):
    """Two runs of which it cannot be said whether they part."""

    kind = "runs"


class StepPair(NamedTuple):
    tensors: tuple[Step, Step]  # ACTUAL's and EXPECTED's
    overlap: Overlap
    # Whether one of the steps was paired before: a whole sequence, against a later token of it.
    repeats: bool = False


def paired_steps(runs: tuple[Run, Run], skip: Sequence[str]) -> list[StepPair]:
    """From the first saved steps on. Inputs that a glob in `skip` names are not looked at."""
    steps = [run.steps() for run in runs]
    if not all(run.knows_steps for run in runs):
        steps = [[[tensor for step in side for tensor in step]] for side in steps]
    pairs: list[StepPair] = []
    for at in range(max(map(len, steps))):
        ours, theirs = (side[min(at, len(side) - 1)] for side in steps)
        actual, expected = _inputs(ours, theirs, skip)
        before = pairs[-1].overlap if pairs else None
        overlap = overlap_of(actual, expected, before) if actual and expected else Overlap()
        repeats = at >= min(map(len, steps))
        if before is None:
            _require_same(actual, expected, overlap)
        elif repeats and not _continues(overlap, before, Side(len(steps[1]) <= at)):
            break
        elif overlap is None:
            overlap = assumed_overlap(actual, expected, before)
        pairs.append(StepPair((ours, theirs), overlap or Overlap(), repeats))
    return pairs


def _inputs(ours: Step, theirs: Step, skip: Sequence[str]) -> tuple[Step, Step]:
    """A model that runs before the main one, on both sides, is what was given the data."""
    firsts = [given(step, main_model=False) for step in (ours, theirs)]
    if any(not inputs or inputs[0].facts.of_main_model for inputs in firsts):
        firsts = [given(step, main_model=True) for step in (ours, theirs)]
    actual, expected = (
        [each for each in inputs if not any(matches(each.name, glob) for glob in skip)]
        for inputs in firsts
    )
    return actual, expected


def _require_same(actual: Step, expected: Step, overlap: Overlap | None) -> None:
    if not (actual and expected and (found := first_difference(actual, expected, overlap))):
        return
    ours, theirs = (f"{each.name} {list(each.values.shape)}" for each in found)
    raise IncomparableRunsError(
        f"the runs were given different inputs: ACTUAL's {ours} is not EXPECTED's {theirs}, nor a "
        f"cast, another order of the axes or a slice of it; record both on the same data (set the "
        f"seed), or go on regardless with {option('skip')} '{found.actual.name}'"
    )


def _continues(overlap: Overlap | None, before: Overlap, repeated: Side) -> bool:
    now = overlap and overlap.windows[repeated].positions
    earlier = before.windows[repeated].positions
    return bool(now and earlier and now.start == earlier.stop)
