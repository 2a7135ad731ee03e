"""Tallying host memory: a pair of blocks, stacks of small tensors, or two whole tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorctl_engine.backends.host.distances import (
    Distances,
    kept,
    largest_ratios,
    magnitudes_of,
    same_bits,
    unequal_bits,
)
from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.host.norms import Scaled, norms_between, norms_of_equal, row_sums
from tensorctl_engine.backends.host.numerics import widen
from tensorctl_engine.backends.host.positions import farthest, with_first_mismatch, worst_mismatches
from tensorctl_engine.backends.host.rows import Region, Rows, sweep_rows
from tensorctl_engine.backends.host.ulps import largest_ulps
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.side import ACTUAL, EXPECTED
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace

# Changes a pair of rows before they are judged. None stands for a mismatch.
Rewrite = Callable[[Array, Array, Workspace], tuple[Array, Array] | None]

_NOTHING = Tally()


def tally(
    actual: Tensor,
    expected: Tensor,
    judge: Judge,
    rewrite: Rewrite | None = None,
    *,
    until_mismatch: bool = False,
) -> Tally:
    """Of two tensors of one shape, whose dtypes are the judge's once `rewrite` has been applied.

    With `until_mismatch`, a tally that has a mismatch says no more than that.
    """

    def tally_run(blocks: Rows, workspace: Workspace) -> Tally:
        total = _NOTHING
        for region, (first, second) in blocks:
            rows = rewrite(first, second, workspace) if rewrite else (first, second)
            if rows is None:
                return Tally(identical=False, mismatches=1)
            (found,) = tally_rows(*rows, judge, region, workspace, total, until_mismatch)
            total = found if total is _NOTHING else total.merged(found)
            if until_mismatch and total.mismatches:
                break
        return total

    total = Tally(identical=judge.dtypes[ACTUAL] == judge.dtypes[EXPECTED])
    for part in sweep_rows([actual, expected], tally_run, "comparing", halved=not until_mismatch):
        if until_mismatch and part.mismatches:
            return part
        total = total.merged(part)
    return total


def mean_magnitude(tensor: Tensor) -> float:
    """The mean absolute value of the finite elements, or 0."""

    def add_up(blocks: Rows, workspace: Workspace) -> list[Any]:
        return [mean_magnitudes(row, tensor.dtype, workspace)[0] for _, (row,) in blocks]

    parts = [part for run in sweep_rows([tensor], add_up, "measuring") for part in run]
    finite = sum(count for _, count in parts)
    return float(sum(mean * (count / finite) for mean, count in parts if count))


def mean_magnitudes(rows: Array, dtype: DType, workspace: Workspace) -> list[tuple[float, int]]:
    """Of the finite elements of each row, with their number. `rows` are as `dtype` is stored."""
    values = widen(rows, dtype, workspace)
    magnitudes = magnitudes_of(values, workspace)
    means = (row_sums(magnitudes) / rows.shape[1]).tolist()
    if all(map(math.isfinite, means)):
        return [(mean, rows.shape[1]) for mean in means]
    finite = np.isfinite(values)
    counts = np.count_nonzero(finite, axis=1).tolist()
    magnitudes = np.minimum(kept(magnitudes, finite, workspace), np.finfo(magnitudes.dtype).max)
    scaled = Scaled.of(magnitudes, magnitudes.dtype, workspace)
    return list(zip(scaled.means_of(magnitudes, counts), counts, strict=True))


def tally_rows(
    actual: Array,
    expected: Array,
    judge: Judge,
    region: Region,
    workspace: Workspace,
    so_far: Tally = _NOTHING,
    until_mismatch: bool = False,
    flags: Array | None = None,
) -> list[Tally]:
    """A tally of each row. Call it with NumPy's warnings off.

    actual, expected: rows of one shape, as they are stored
    region: the part of its tensor that each row holds
    so_far: whatever could not change this tally, when merged into it, may be left out
    until_mismatch: a row that has a mismatch need say no more than that
    flags: marks the mismatches, for a caller who does not leave that to the judge
    """
    rows, length = actual.shape
    one_dtype = judge.dtypes[ACTUAL] == judge.dtypes[EXPECTED]
    identical = [one_dtype and same_bits(actual, expected, workspace)] * rows
    if identical[0] and flags is None:
        if tallies := _of_identical(expected, judge.dtypes[EXPECTED], workspace):
            return tallies
    elif one_dtype and rows > 1:
        identical = [not row.any() for row in unequal_bits(actual, expected, workspace)]

    measured = judge.measure(actual, expected, workspace)
    found = measured.distances
    ratios = [math.inf]
    if so_far.max_rel < math.inf:
        ratios = largest_ratios(found, so_far.max_rel, workspace)
    max_rel = max(ratios)
    if flags is None:
        flags = judge.mismatches(measured, workspace, max_rel)
    mismatches = _counts(flags, rows)
    if until_mismatch and all(mismatches):
        return [Tally(identical=False, mismatches=count) for count in mismatches]

    clashing = found.clashes
    if judge.bitwise and flags is not None and found.nonfinite is not None:
        clashing = found.nonfinite & flags
    nonfinite, clashes = _counts(found.nonfinite, rows), _counts(clashing, rows)
    pairs = [length - count for count in nonfinite]
    for row in range(rows):
        # Complex pairs that are not finite may still differ in their finite parts.
        if not pairs[row] and found.distance[row].any():
            pairs[row] = 1
    norms = norms_between(found, pairs, workspace)
    ulps = largest_ulps(measured, judge, max_rel, so_far.max_ulp, workspace)
    flushed = [0] * rows
    # A value that underflowed is off by at least a quarter of its size.
    if judge.by_rounding and max_rel >= 0.25:
        flushed, lost = _underflow(found, judge, pairs, workspace)
        norms = [each._replace(flushed=rms) for each, rms in zip(norms, lost, strict=True)]

    tallies = []
    for row in range(rows):
        max_abs, max_abs_at = farthest(found, row, region, so_far)
        finite = not nonfinite[row] or bool(np.isfinite(measured.values[ACTUAL][row]).all())
        each = Tally(
            identical=identical[row],
            actual_finite=finite,
            mismatches=mismatches[row],
            clashes=clashes[row],
            matched_nonfinite=nonfinite[row] - clashes[row],
            rounded_to_zero=flushed[row],
            max_abs=max_abs,
            max_abs_at=max_abs_at,
            max_rel=ratios[row],
            max_ulp=ulps[row],
            norms=norms[row],
        )
        if flags is not None and mismatches[row] and not until_mismatch:
            row_clashes = clashing[row] if clashing is not None and clashes[row] else None
            worst = worst_mismatches(
                measured, judge.dtypes, row, flags[row], row_clashes, region, so_far, workspace
            )
            each = with_first_mismatch(each, flags[row], region, so_far)._replace(worst=worst)
        tallies.append(each)
    return tallies


def _of_identical(rows: Array, dtype: DType, workspace: Workspace) -> list[Tally] | None:
    """None unless all are finite."""
    with workspace:
        values = widen(rows, dtype, workspace)
        equal = norms_of_equal(values, magnitudes_of(values, workspace), workspace)
    finite = all(math.isfinite(norms.mean_magnitude) for norms in equal)
    return [Tally(norms=norms) for norms in equal] if finite else None


def _underflow(
    found: Distances, judge: Judge, pairs: list[int], workspace: Workspace
) -> tuple[list[int], list[float]]:
    """For each row, how many values became zero, and the root mean square of what underflowed."""
    assert judge.coarser is not None
    sides = found.actual, found.expected
    coarse, fine = sides[judge.coarser], sides[judge.coarser.other]
    underflows = judge.underflows(coarse, fine)
    lost = Scaled.of(kept(found.distance, underflows, workspace), found.distance.dtype, workspace)
    return _counts(underflows & (coarse == 0), len(pairs)), lost.root_mean_squares(pairs)


def _counts(flags: Array | None, rows: int) -> list[int]:
    return [0] * rows if flags is None else [int(np.count_nonzero(row)) for row in flags]
