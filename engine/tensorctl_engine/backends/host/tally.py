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
from tensorctl_engine.backends.host.judge import ACTUAL, EXPECTED, Judge, Measured
from tensorctl_engine.backends.host.norms import Scaled, norms_between, norms_of_equal, row_sums
from tensorctl_engine.backends.host.numerics import widen
from tensorctl_engine.backends.host.rows import Region, Rows, sweep_rows
from tensorctl_engine.backends.host.ulps import largest_ulps
from tensorctl_engine.backends.tally import WORST_KEPT, Mismatch, Tally
from tensorctl_engine.core.dtypes import BOOL, DType
from tensorctl_engine.core.layout import Index, corner, in_tensor, unravel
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
    """With `until_mismatch`, a tally that has a mismatch says no more than that."""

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
    """Of the finite elements of each row, with their number."""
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

    Whatever could not change `so_far`, when merged into it, may be left out. `flags` marks the
    mismatches, for a caller who does not leave that to the judge.
    """
    one_dtype = judge.dtypes[ACTUAL] == judge.dtypes[EXPECTED]
    identical = [one_dtype and same_bits(actual, expected, workspace)] * len(actual)
    if identical[0] and flags is None:
        with workspace:
            values = widen(expected, judge.dtypes[EXPECTED], workspace)
            equal = norms_of_equal(values, magnitudes_of(values, workspace), workspace)
        if all(math.isfinite(norms.mean_magnitude) for norms in equal):
            return [Tally(norms=norms) for norms in equal]
    elif one_dtype and len(actual) > 1:
        identical = [not row.any() for row in unequal_bits(actual, expected, workspace)]

    measured = judge.measure(actual, expected, workspace)
    found = measured.distances
    known = so_far.max_rel
    ratios = [known] if known == math.inf else largest_ratios(found, known, workspace)
    if flags is None:
        flags = judge.mismatches(measured, workspace, max(ratios))
    mismatches = _counts(flags, len(actual))
    if until_mismatch and all(mismatches):
        return [Tally(identical=False, mismatches=count) for count in mismatches]

    clashing = found.clashes
    if judge.bitwise and flags is not None and found.nonfinite is not None:
        clashing = found.nonfinite & flags
    nonfinite, clashes = _counts(found.nonfinite, len(actual)), _counts(clashing, len(actual))
    # Complex pairs that are not finite may still differ in their finite parts, and norms that
    # count no pair are dropped.
    pairs = [
        actual.shape[1] - count or int(found.distance[row].any())
        for row, count in enumerate(nonfinite)
    ]
    norms = norms_between(*found[:3], found.magnitude, pairs, workspace)
    ulps = largest_ulps(measured, judge, max(ratios), so_far.max_ulp, workspace)
    flushed = [0] * len(actual)
    coarse = found.expected if judge.coarser == EXPECTED else found.actual
    # A value that was rounded to zero is off by all of its size.
    if judge.by_rounding and max(ratios) >= 1 and (zeros := coarse == 0).any():
        lost = kept(found.distance, zeros, workspace)
        flushed = _counts(lost != 0, len(actual))
        lengths = Scaled.of(lost, lost.dtype, workspace).root_mean_squares(pairs)
        norms = [each._replace(flushed=rms) for each, rms in zip(norms, lengths, strict=True)]

    tallies = []
    for row, count in enumerate(mismatches):
        each = Tally(
            identical[row],
            not nonfinite[row] or bool(np.isfinite(measured.values[ACTUAL][row]).all()),
            count,
            clashes[row],
            nonfinite[row] - clashes[row],
            flushed[row],
            *_farthest(found, row, region, so_far),
            ratios[row],
            ulps[row],
            norms[row],
        )
        if flags is not None and count and not until_mismatch:
            marks = flags[row], clashing[row] if clashing is not None and clashes[row] else None
            each = _with_positions(each, marks[0], region, so_far)
            each = each._replace(
                worst=_worst(measured, judge.dtypes, row, *marks, region, so_far, workspace)
            )
        tallies.append(each)
    return tallies


def _counts(flags: Array | None, rows: int) -> list[int]:
    return [0] * rows if flags is None else [int(np.count_nonzero(row)) for row in flags]


def _farthest(
    found: Distances, row: int, region: Region, so_far: Tally
) -> tuple[float, Index | None]:
    position = int(found.peaks[row])
    largest = found.distance[row, position].item()
    later = so_far.max_abs_at is not None and corner(region.box) > so_far.max_abs_at
    if not largest or largest <= so_far.max_abs * (1 if later else 1 - 1e-6):
        return 0, None
    if list(region.order) != sorted(region.order):
        at_peak = region.shaped(found.distance[row] == largest)
        index = unravel(int(at_peak.argmax()), at_peak.shape)
        position = int(np.ravel_multi_index([index[at] for at in region.order], region.lengths))
    actual, expected = found.actual[row, position].item(), found.expected[row, position].item()
    difference = actual - expected
    if isinstance(difference, complex):
        difference = math.hypot(difference.real, difference.imag)
    elif type(actual) is not type(expected) and actual % 1 == expected % 1 == 0:
        difference = float(int(actual) - int(expected))
    return abs(difference), region.index_of(position)


def _with_positions(found: Tally, flags: Array, region: Region, so_far: Tally) -> Tally:
    later = so_far.first_at is not None and corner(region.box) > so_far.first_at
    if later and all(index is None for index in so_far.confined_to):
        return found
    shaped = region.shaped(flags)
    first = unravel(int(shaped.argmax()), shaped.shape)
    index = in_tensor(first, region.box)
    confined_to = [
        index[axis] if np.count_nonzero(shaped.swapaxes(0, axis)[at]) == found.mismatches else None
        for axis, at in enumerate(first)
    ]
    return found._replace(first_at=index, confined_to=tuple(confined_to))


def _worst(
    measured: Measured,
    dtypes: tuple[DType, DType],
    row: int,
    flags: Array,
    clashes: Array | None,
    region: Region,
    so_far: Tally,
    workspace: Workspace,
) -> tuple[Mismatch, ...]:
    found = measured.distances
    best_possible = found.largest if clashes is None else math.inf
    if len(so_far.worst) == WORST_KEPT and best_possible <= so_far.worst[-1].distance:
        return ()
    worst: list[Mismatch] = []
    with workspace:
        ranking = kept(found.distance[row], flags, workspace)
        if clashes is not None:
            ranking[clashes] = math.inf
        if not ranking.any():
            ranking = flags.copy()  # only the sign of a zero or the payload of a NaN differs
        while len(worst) < WORST_KEPT and ranking[position := int(ranking.argmax())]:
            actual, expected = (
                (bool if dtype == BOOL else np.generic.item)(values[row, position])
                for values, dtype in zip(measured.values, dtypes, strict=True)
            )
            distance = 0 if ranking.dtype == np.bool_ else ranking[position].item()
            worst.append(Mismatch(region.index_of(position), actual, expected, distance))
            ranking[position] = 0
    return tuple(worst)
