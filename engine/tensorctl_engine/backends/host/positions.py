"""Where in a row of a tally the mismatches and the largest distances lie."""

from __future__ import annotations

import math

import numpy as np

from tensorctl_engine.backends.host.distances import FLOAT32_DOUBT, Distances, kept
from tensorctl_engine.backends.host.judge import Measured
from tensorctl_engine.backends.host.rows import Region
from tensorctl_engine.backends.tally import WORST_KEPT, Mismatch, Tally
from tensorctl_engine.core.dtypes import BOOL, DType
from tensorctl_engine.core.layout import Index, corner, in_tensor, unravel
from tensorctl_engine.core.side import ACTUAL, EXPECTED
from tensorctl_engine.core.workspace import Array, Workspace


def farthest(
    found: Distances, row: int, region: Region, so_far: Tally
) -> tuple[float, Index | None]:
    """The largest distance in `row` and its index, or (0, None) if `so_far` has a larger one."""
    position = int(found.peaks[row])
    largest = found.distance[row, position].item()
    # Of equal distances the first counts, and float32 may have rounded this one down.
    comes_later = so_far.max_abs_at is not None and corner(region.box) > so_far.max_abs_at
    to_beat = so_far.max_abs if comes_later else so_far.max_abs * (1 - FLOAT32_DOUBT)
    if not largest or largest <= to_beat:
        return 0, None
    if list(region.order) != sorted(region.order):
        at_peak = region.shaped(found.distance[row] == largest)
        index = unravel(int(at_peak.argmax()), at_peak.shape)
        position = int(np.ravel_multi_index([index[at] for at in region.order], region.lengths))
    actual, expected = found.actual[row, position].item(), found.expected[row, position].item()
    return _exact_distance(actual, expected), region.index_of(position)


def _exact_distance(actual: complex, expected: complex) -> float:
    difference = actual - expected
    if isinstance(actual, complex) or isinstance(expected, complex):
        return math.hypot(difference.real, difference.imag)
    # Python would round a large integer to a float before subtracting.
    if type(actual) is not type(expected) and actual % 1 == expected % 1 == 0:
        return float(abs(int(actual) - int(expected)))
    return abs(difference)


def with_first_mismatch(found: Tally, flags: Array, region: Region, so_far: Tally) -> Tally:
    """`found` with `first_at` and `confined_to`, from a row's `flags`, if they can matter."""
    comes_later = so_far.first_at is not None and corner(region.box) > so_far.first_at
    if comes_later and all(index is None for index in so_far.confined_to):
        return found
    shaped = region.shaped(flags)
    first = unravel(int(shaped.argmax()), shaped.shape)
    index = in_tensor(first, region.box)
    confined_to = []
    for axis, at in enumerate(first):
        holds_all = np.count_nonzero(shaped.swapaxes(0, axis)[at]) == found.mismatches
        confined_to.append(index[axis] if holds_all else None)
    return found._replace(first_at=index, confined_to=tuple(confined_to))


def worst_mismatches(
    measured: Measured,
    dtypes: tuple[DType, DType],
    row: int,
    flags: Array,
    clashes: Array | None,
    region: Region,
    so_far: Tally,
    workspace: Workspace,
) -> tuple[Mismatch, ...]:
    """Of `row`, whose mismatches `flags` marks; `clashes` marks those with NaN or infinity.

    Empty where none could displace the worst of `so_far`.
    """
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
            actual = _as_python(measured.values[ACTUAL][row, position], dtypes[ACTUAL])
            expected = _as_python(measured.values[EXPECTED][row, position], dtypes[EXPECTED])
            distance = 0 if ranking.dtype == np.bool_ else ranking[position].item()
            worst.append(Mismatch(region.index_of(position), actual, expected, distance))
            ranking[position] = 0
    return tuple(worst)


def _as_python(widened: np.generic, dtype: DType) -> object:
    return bool(widened) if dtype == BOOL else widened.item()
