"""The verdict alone, for a pair that its bits prove to pass."""

from __future__ import annotations

from tensorctl_engine.analysis.diff.judges import MAX_FLUSHED_SHARE, judges_for, passed
from tensorctl_engine.analysis.diff.verdict import Comparison, Criteria
from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.host.proofs import (
    has_bounded_bits,
    nearness,
    steps_within,
    zeros_made_by_rounding,
)
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.tensor import Tensor


def proved(actual: Tensor, expected: Tensor, criteria: Criteria) -> Comparison | None:
    """What comparing would say of two tensors of one shape, but with no distances; or None."""
    dtypes = actual.dtype, expected.dtype
    for judge in judges_for(dtypes, criteria, mean_magnitude=1.0):
        if judge.by_rounding:
            found = _as_a_rounding((actual, expected), judge)
        elif actual.dtype == expected.dtype:
            found = _as_near(actual, expected, criteria, judge)
        else:
            found = None
        if found:
            return passed(found, judge, criteria)._replace(measured=False)
    return None


def _as_a_rounding(tensors: tuple[Tensor, Tensor], judge: Judge) -> Tally | None:
    assert judge.coarser is not None
    coarse, fine = tensors[judge.coarser], tensors[judge.coarser.other]
    if coarse.dtype.kind != "float" or fine.dtype.kind != "float":
        return None
    flushed = zeros_made_by_rounding(coarse, fine, MAX_FLUSHED_SHARE)
    return None if flushed is None else Tally(identical=False, rounded_to_zero=flushed)


def _as_near(actual: Tensor, expected: Tensor, criteria: Criteria, laxest: Judge) -> Tally | None:
    dtype = expected.dtype
    if dtype.inexact and not has_bounded_bits(dtype):
        return None
    most_steps = steps_within(laxest.tolerance, dtype) if dtype.inexact else 0
    if (found := nearness(actual, expected, most_steps)) is None:
        return None
    if found.steps:
        # The default atol follows the mean magnitude, which is at least this.
        (strictest,) = judges_for(laxest.dtypes, criteria, found.largest / expected.size)
        if found.steps > steps_within(strictest.tolerance, dtype):
            return None
    return Tally(identical=not found.steps)
