"""How far apart the elements of two blocks are, with no wrap-around and no lost digits.

A block is one or more rows, with no gaps. Call everything here with NumPy's warnings off.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tensorctl_engine.backends.host.numerics import in_float64
from tensorctl_engine.core.dtypes import FLOAT32
from tensorctl_engine.core.tolerance import EXACT, Tolerance
from tensorctl_engine.core.workspace import Array, Workspace

# Long rows of narrow floats are measured in float32. Whatever lies within this share of its
# bound is measured again in float64, so that no verdict depends on float32's rounding.
FLOAT32_DOUBT = 1e-6
_FLOAT32_FROM = 1 << 12


class Distances(NamedTuple):
    """Where either side is NaN or infinite, that part of both sides is 0 here."""

    actual: Array
    expected: Array
    distance: Array  # |actual - expected|
    peaks: Array  # the position of each row's largest distance
    largest: float  # of all the distances
    magnitude: Array  # |expected|, as floats
    nonfinite: Array | None = None  # where either side was not finite
    clashes: Array | None = None  # where, among those, the sides differ

    @property
    def overflowed(self) -> bool:
        is_complex = self.expected.dtype.kind == "c"
        return self.largest == math.inf or bool(is_complex and self.magnitude.max() == math.inf)


def measure(actual: Array, expected: Array, workspace: Workspace, *, wide: bool) -> Distances:
    """For widened blocks. With `wide`, nothing is measured in float32."""
    common = np.promote_types(actual.dtype, expected.dtype)
    if common.kind in "iu":
        distance = np.maximum(actual, expected, out=workspace.take(actual.shape, common))
        with workspace:
            distance -= np.minimum(actual, expected, out=workspace.take(actual.shape, common))
        distance = distance.view(f"u{common.itemsize}")
        magnitude = magnitudes_of(expected, workspace, wide=wide or common.itemsize > 2)
        return Distances(actual, expected, distance, *_peaks(distance), magnitude)
    work = _working_dtype(common, actual, wide)
    start = workspace.position
    nonfinite = clashes = None
    distance = _float_distances(actual, expected, work, workspace)
    peaks, largest = _peaks(distance)
    if not math.isfinite(largest):
        workspace.position = start
        actual, expected, nonfinite, clashes = _without_nonfinite(actual, expected, workspace)
        distance = _float_distances(actual, expected, work, workspace)
        peaks, largest = _peaks(distance)
    magnitude = _absolute(expected, work, workspace)
    found = Distances(actual, expected, distance, peaks, largest, magnitude, nonfinite, clashes)
    if distance.dtype == np.float32 and found.overflowed:
        again = measure(actual, expected, workspace, wide=True)
        return again._replace(nonfinite=found.nonfinite, clashes=found.clashes)
    return found


def magnitudes_of(values: Array, workspace: Workspace, *, wide: bool = False) -> Array:
    """The absolute values of a widened block, as floats."""
    return _absolute(values, _working_dtype(values.dtype, values, wide), workspace)


def suits_float32(tolerance: Tolerance) -> bool:
    return all(not bound or 1e-30 < bound < 1e30 for bound in tolerance)


def _working_dtype(common: np.dtype[Any], block: Array, wide: bool) -> np.dtype[Any]:
    narrow = not wide and block.shape[1] >= _FLOAT32_FROM
    return np.promote_types(common, np.float32 if narrow else np.float64)


def _peaks(distance: Array) -> tuple[Array, float]:
    """A NaN counts as the largest."""
    peaks = distance.argmax(axis=1)
    return peaks, distance[0, peaks[0]].item() if len(peaks) == 1 else distance.max().item()


def _absolute(values: Array, work: np.dtype[Any], workspace: Workspace) -> Array:
    result = workspace.take(values.shape, np.finfo(work).dtype)
    if values.dtype.kind == "c":
        np.abs(values.astype(work, copy=False), out=result)
    else:
        np.abs(values, out=result, dtype=result.dtype)
    return result


def _float_distances(
    actual: Array, expected: Array, work: np.dtype[Any], workspace: Workspace
) -> Array:
    difference: Array = workspace.take(actual.shape, work)
    np.subtract(actual, expected, out=difference, dtype=work)
    remainders = _beyond_float64(actual) - _beyond_float64(expected)
    if not isinstance(remainders, int):
        difference += remainders
    if work.kind == "c":
        return _absolute(difference, work, workspace)
    np.abs(difference, out=difference)
    return difference


def _beyond_float64(values: Array) -> Any:
    """What converting 64-bit integers to float64 drops."""
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return 0
    high, low = (values >> 32).astype(np.float64) * 2.0**32, values & 0xFFFFFFFF
    return high - values.astype(np.float64) + low


def _without_nonfinite(actual: Array, expected: Array, workspace: Workspace) -> list[Array]:
    """NaN matches only NaN, and an infinity only itself, part by part."""
    is_complex = "c" in (actual.dtype.kind, expected.dtype.kind)
    if is_complex:
        actual, expected = (
            side.astype(np.complex128).view(np.float64) for side in (actual, expected)
        )
    finite = np.isfinite(actual) & np.isfinite(expected)
    nonfinite = ~finite
    clashes = nonfinite & (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
    actual, expected = kept(actual, finite, workspace), kept(expected, finite, workspace)
    if is_complex:
        actual, expected = actual.view(np.complex128), expected.view(np.complex128)
        nonfinite, clashes = (flags.view(np.uint16) != 0 for flags in (nonfinite, clashes))
    return [actual, expected, nonfinite, clashes]


def kept(values: Array, keep: Array, workspace: Workspace) -> Array:
    """Zero elsewhere. Multiplying the bits is several times faster than `np.where`."""
    bits = values.view(f"u{values.itemsize}")
    result: Array = np.multiply(bits, keep, out=workspace.take(bits.shape, bits.dtype))
    return result.view(values.dtype)


def largest_ratios(found: Distances, known: float, workspace: Workspace) -> list[float]:
    """Of each row's distances to its magnitudes; a rough one where that is `known` or less."""
    with workspace:
        ratios = workspace.take(found.magnitude.shape, found.magnitude.dtype)
        np.divide(found.distance, found.magnitude, out=ratios)
        if found.overflowed:
            where = np.isinf(found.distance) | np.isinf(found.magnitude)
            ratios[where] = np.divide(*_again(found, where, 0.25))
        largest: list[float] = np.fmax.reduce(ratios, axis=1, initial=0).tolist()
        for row, ratio in enumerate(largest if ratios.dtype == np.float32 else ()):
            if ratio > known:
                at_peak = ratios[row] == ratio
                columns = np.flatnonzero(at_peak) if ratio == math.inf else at_peak.argmax()
                largest[row] = float(np.divide(*_again(found, (row, columns), 1.0)).max())
    return largest


def _again(found: Distances, where: Any, scale: float) -> tuple[Array, Array]:
    """Some distances and magnitudes in float64, times `scale`."""
    actual, expected = (in_float64(side[where]) * scale for side in (found.actual, found.expected))
    return np.abs(actual - expected), np.abs(expected)


def beyond(found: Distances, tolerance: Tolerance, workspace: Workspace) -> Array | None:
    """Which elements are not close, or None where that is plainly none."""
    (rtol, atol), distance = tolerance, found.distance
    in_float32 = found.magnitude.dtype == np.float32
    margin = 1 - FLOAT32_DOUBT if in_float32 else 1
    if found.largest <= atol * margin:
        return found.clashes
    flags = workspace.take(distance.shape, np.bool_)
    if tolerance == EXACT:
        np.not_equal(distance, 0, out=flags)
    elif distance.dtype.kind == "u" and not rtol:
        np.greater(distance, int(atol), out=flags)
    else:
        with workspace:
            bound = workspace.take(distance.shape, found.magnitude.dtype)
            np.multiply(found.magnitude, rtol * margin, out=bound)
            # Among float32's subnormals, a bound may have been rounded up by a whole step.
            bound += -FLOAT32.smallest_step if in_float32 and not atol else atol * margin
            np.greater(distance, bound, out=flags)
            if in_float32:
                _settle_near_bound(flags, bound, found, tolerance)
            elif distance.dtype == np.uint64 and found.largest > 2**53:
                _settle_large_integers(flags, bound, found, tolerance)
            elif found.overflowed:
                where = np.isinf(distance) | np.isinf(found.magnitude)
                _settle(flags, where, found, tolerance, 0.25)
            if "c" in (found.actual.dtype.kind, found.expected.dtype.kind):
                _settle_subnormal_moduli(flags, found, tolerance)
    if found.clashes is not None:
        flags |= found.clashes
    return flags


def _settle_near_bound(flags: Array, bound: Array, found: Distances, tolerance: Tolerance) -> None:
    if not (count := np.count_nonzero(flags)):
        return
    bound *= 1 + 2 * FLOAT32_DOUBT
    if not tolerance.atol:
        bound += 4 * FLOAT32.smallest_step
    certain = np.greater(found.distance, bound)
    if np.count_nonzero(certain) < count:
        doubtful = np.divmod(np.flatnonzero(flags ^ certain), flags.shape[1])
        _settle(flags, doubtful, found, tolerance, 1.0)


def _settle_large_integers(
    flags: Array, bound: Array, found: Distances, tolerance: Tolerance
) -> None:
    rtol, atol = map(Fraction, tolerance)
    doubtful = (found.distance > 2**53) & np.isclose(found.distance, bound, 1e-15, 0)
    for at in zip(*np.nonzero(doubtful), strict=True):
        flags[at] = int(found.distance[at]) > atol + rtol * abs(int(found.expected[at]))


def _settle_subnormal_moduli(flags: Array, found: Distances, tolerance: Tolerance) -> None:
    """They have been rounded to a few digits, which scaling up the parts gives back."""
    if tolerance.atol < (tiny := np.finfo(found.magnitude.dtype).tiny):
        where = np.maximum(found.distance, found.magnitude) < tiny
        _settle(flags, where, found, tolerance, 2.0**600)


def _settle(flags: Array, where: Any, found: Distances, tolerance: Tolerance, scale: float) -> None:
    distance, magnitude = _again(found, where, scale)
    flags[where] = distance > tolerance.atol * scale + tolerance.rtol * magnitude


def unequal_bits(first: Array, second: Array, workspace: Workspace) -> Array:
    """For arrays of one dtype and shape, with any strides."""
    ours, theirs = (
        block[..., np.newaxis].view(f"u{min(block.itemsize, 8)}") for block in (first, second)
    )
    flags = workspace.take(first.shape, np.bool_)
    np.not_equal(ours[..., 0], theirs[..., 0], out=flags, order="C")
    if first.itemsize > 8:
        flags |= ours[..., 1] != theirs[..., 1]
    return flags


def same_bits(first: Array, second: Array, workspace: Workspace) -> bool:
    """Blocks that differ at all mostly differ at once."""
    if first[:, :64].tobytes() != second[:, :64].tobytes():
        return False
    if first.shape[1] * first.itemsize % 8 == 0:
        first, second = first.view(np.uint64), second.view(np.uint64)
    with workspace:
        return not unequal_bits(first, second, workspace).any()
