"""The verdict on one pair of tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.diff.verdict import Comparison as Comparison
from tensorctl_engine.analysis.diff.verdict import Criteria, Verdict, Why
from tensorctl_engine.analysis.judge import ACTUAL, EXPECTED, Judge, Pairs, same_bits, sweep_pairs
from tensorctl_engine.analysis.schedule import sweep_one
from tensorctl_engine.analysis.statistics import statistics
from tensorctl_engine.analysis.tally import Tally, tally
from tensorctl_engine.backends.host.numerics import in_float64, widen
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.tolerance import (
    EXACT,
    Tolerance,
    default_tolerance,
    has_default,
)
from tensorctl_engine.core.workspace import FRESH, Array, Workspace
from tensorctl_engine.runtime.sweep import Blocks


class _Magnitude(NamedTuple):
    """Of the finite elements. The sum is divided by the tensor's size, so it stays finite."""

    scaled_sum: float = 0.0
    finite: int = 0

    def plus(self, other: _Magnitude) -> _Magnitude:
        return _Magnitude(self.scaled_sum + other.scaled_sum, self.finite + other.finite)

    def mean(self, size: int) -> float:
        return self.scaled_sum * (size / self.finite) if self.finite else 0.0


def compare(
    actual: Tensor,
    expected: Tensor,
    tolerance: Tolerance | None = None,
    *,
    exact: bool = False,
    cast: bool = False,
) -> Comparison:
    """Compare logical values. Without a tolerance, the dtype's default applies."""
    dtypes, magnitude = (actual.dtype, expected.dtype), partial(mean_magnitude, expected)
    if actual.shape != expected.shape:
        why = None
        if actual.size == expected.size > 0:
            judge = judges_for(dtypes, tolerance, magnitude, exact=exact, cast=True)[0]
            why = _explain(actual, expected, judge, None)
        return Comparison(Verdict("shape"), is_finite(actual), why=why)
    if dtypes[0] != dtypes[1] and not cast:
        return Comparison(Verdict("dtype"), is_finite(actual))
    uses_default = dtypes[0] == dtypes[1] and tolerance is None and not exact
    if uses_default and has_default(dtypes[0]) and (same := _if_identical(actual, expected)):
        return same
    judges = judges_for(dtypes, tolerance, magnitude, exact=exact, cast=cast)
    return compare_under(actual, expected, judges, tolerance)


def compare_under(
    actual: Tensor, expected: Tensor, judges: Sequence[Judge], tolerance: Tolerance | None
) -> Comparison:
    """For tensors of one shape, by whichever judge finds the fewest mismatches."""
    found = min((tally(actual, expected, judge) for judge in judges), key=lambda t: t.mismatches)
    if found.mismatches:
        why = _explain(actual, expected, found.judge, found)
        return Comparison(Verdict("different"), found.actual_finite, found.judge, found, why)
    return Comparison(
        Verdict(passing_verdict(found, tolerance)), found.actual_finite, found.judge, found
    )


def passing_verdict(found: Tally, tolerance: Tolerance | None) -> str:
    if found.identical:
        return "identical"
    first, second = found.judge.dtypes
    return "rounded" if first != second and tolerance is None else "close"


def _explain(actual: Tensor, expected: Tensor, judge: Judge, found: Tally | None) -> Why | None:
    from tensorctl_engine.analysis.diff.explain.causes import explain

    return explain(actual, expected, judge, found)


def is_finite(tensor: Tensor) -> bool:
    return not tensor.dtype.inexact or statistics(tensor).finite


def judges_for(
    dtypes: tuple[DType, DType],
    tolerance: Tolerance | None,
    expected_magnitude: Callable[[], float],
    *,
    exact: bool,
    cast: bool,
) -> list[Judge]:
    """The ways in which the pair may pass: two where either dtype could be the rounded one."""
    if dtypes[0] == dtypes[1]:
        if exact:
            return [Judge(dtypes, bitwise=not cast)]
        if tolerance is None and has_default(dtypes[0]):
            tolerance = default_tolerance(dtypes[0], min(1.0, expected_magnitude()))
        return [Judge(dtypes, tolerance or EXACT)]
    sides = [side for side in (ACTUAL, EXPECTED) if dtypes[side].inexact]
    sides.sort(key=lambda side: dtypes[side].precision)
    if not sides:
        return [Judge(dtypes, tolerance or EXACT)]
    if exact or tolerance is not None:
        return [Judge(dtypes, tolerance or EXACT, coarser=sides[0])]
    # Floats of one width trade precision for range, so neither holds all of the other's values.
    either = dtypes[0].real.itemsize == dtypes[1].real.itemsize < 4
    return [Judge(dtypes, coarser=side, by_rounding=True) for side in sides[: 1 + either]]


def _if_identical(actual: Tensor, expected: Tensor) -> Comparison | None:
    """Identical tensors are read once: the same pass finds what the default atol would be."""

    def survey(pairs: Pairs) -> _Magnitude | None:
        total = _Magnitude()
        for _, block, other in pairs:
            if not same_bits(block, other):
                return None
            total = total.plus(_magnitude_of(other, expected))
        return total

    total = _Magnitude()
    for part in sweep_pairs(actual, expected, survey, "comparing"):
        if part is None:
            return None
        total = total.plus(part)
    dtypes, magnitude = (actual.dtype, expected.dtype), partial(total.mean, expected.size)
    (judge,) = judges_for(dtypes, None, magnitude, exact=False, cast=False)
    found = Tally(judge, ())
    found.matched_nonfinite = expected.size - total.finite
    return Comparison(Verdict("identical"), not found.matched_nonfinite, judge, found)


def mean_magnitude(tensor: Tensor) -> float:
    """The mean absolute value of the finite elements, or 0."""

    def add_up(blocks: Blocks, workspace: Workspace) -> _Magnitude:
        with np.errstate(all="ignore"):
            parts = (_magnitude_of(block, tensor) for _, (block,) in blocks)
            return reduce(_Magnitude.plus, parts)

    parts = sweep_one(tensor, add_up, "measuring")
    return reduce(_Magnitude.plus, parts, _Magnitude()).mean(tensor.size)


def _magnitude_of(block: Array, tensor: Tensor) -> _Magnitude:
    values = widen(block, tensor.dtype, FRESH)
    if not tensor.dtype.inexact:
        values = values.astype(np.float64)
    sizes = np.abs(values, out=FRESH.take_like(values, values.real.dtype))
    # Small blocks are summed in float64, so that the atol in their reports has no stray digits.
    total = float(np.add.reduce(sizes, None, np.float64 if sizes.size <= 1 << 14 else None))
    if math.isfinite(total):
        return _Magnitude(total / tensor.size, sizes.size)
    finite = np.flatnonzero(np.isfinite(values.reshape(-1)))
    shares = np.abs(in_float64(values.reshape(-1).take(finite)) / tensor.size)
    return _Magnitude(float(shares.sum()), finite.size)


def compare_pairs(pairs: Sequence[tuple[Tensor, Tensor, Criteria]]) -> list[Comparison]:
    return [compare(a, e, c.tolerance, exact=c.exact, cast=c.cast) for a, e, c in pairs]
