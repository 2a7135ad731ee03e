"""How far apart the elements of two flat blocks are, with no wrap-around and no lost digits.

Call everything here under `np.errstate(all="ignore")`.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tensorctl_engine.backends.host.numerics import in_float64
from tensorctl_engine.core.tolerance import EXACT, Tolerance
from tensorctl_engine.core.workspace import FRESH, Array

# Large blocks of narrow floats are measured in float32. Whatever lies within this share of its
# bound is measured again in float64, so that no verdict depends on float32's rounding.
_FLOAT32_DOUBT = 1e-6
_FLOAT32_FROM = 1 << 12


class Gaps(NamedTuple):
    """Where either side is NaN or infinite, that part of both sides is 0 here."""

    actual: Array
    expected: Array
    gap: Array  # |actual - expected|
    largest: float  # of `gap`
    size: Array  # |expected|, as floats
    nonfinite: Array | None  # where either side was not finite
    clashes: Array | None  # where, among those, the sides differ


def measure(actual: Array, expected: Array, tolerance: Tolerance, *, wide: bool = False) -> Gaps:
    """For widened blocks. The arrays of the result are scratch."""
    common = np.promote_types(actual.dtype, expected.dtype)
    narrow = not wide and actual.size >= _FLOAT32_FROM and _suits_float32(tolerance)
    if common.kind in "iu":
        return _of_integers(actual, expected, common, narrow and common.itemsize <= 2)
    work = common if narrow else np.promote_types(common, np.float64)
    gap = _float_gaps(actual, expected, work)
    nonfinite = clashes = None
    if not math.isfinite(largest := float(gap.max())):
        actual, expected, nonfinite, clashes = _without_nonfinite(actual, expected)
        gap = _float_gaps(actual, expected, work)
        largest = float(gap.max())
    size = _absolute(expected, work, "size")
    overflowed = largest == math.inf or (work.kind == "c" and size.max() == math.inf)
    if overflowed and gap.dtype == np.float32:
        again = measure(actual, expected, tolerance, wide=True)
        return again._replace(nonfinite=nonfinite, clashes=clashes)
    return Gaps(actual, expected, gap, largest, size, nonfinite, clashes)


def _suits_float32(tolerance: Tolerance) -> bool:
    rtol, atol = tolerance
    return tolerance == EXACT or (1e-30 < atol < 1e30 and (not rtol or 1e-30 < rtol < 1e30))


def _absolute(values: Array, work: np.dtype[Any], slot: str) -> Array:
    result = FRESH.take(values.shape, np.finfo(work).dtype)
    if values.dtype.kind == "c":
        np.abs(values.astype(work, copy=False), out=result)
    else:
        np.abs(values, out=result, dtype=result.dtype)
    return result


def _of_integers(actual: Array, expected: Array, common: np.dtype[Any], narrow: bool) -> Gaps:
    gap = np.maximum(actual, expected, out=FRESH.take(actual.shape, common))
    gap -= np.minimum(actual, expected, out=FRESH.take(actual.shape, common))
    gap = gap.view(f"u{common.itemsize}")
    size = _absolute(expected, np.dtype(np.float32 if narrow else np.float64), "size")
    return Gaps(actual, expected, gap, gap.max().item(), size, None, None)


def _float_gaps(actual: Array, expected: Array, work: np.dtype[Any]) -> Array:
    difference = np.subtract(actual, expected, out=FRESH.take(actual.shape, work), dtype=work)
    remainders = _beyond_float64(actual) - _beyond_float64(expected)
    if not isinstance(remainders, int):
        difference += remainders
    return _absolute(difference, work, "gap")


def _beyond_float64(values: Array) -> Any:
    """What converting 64-bit integers to float64 drops."""
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return 0
    high, low = (values >> 32).astype(np.float64) * 2.0**32, values & 0xFFFFFFFF
    return high - values.astype(np.float64) + low


def _without_nonfinite(actual: Array, expected: Array) -> tuple[Array, Array, Array, Array]:
    """NaN matches only NaN, and an infinity only itself, part by part."""
    is_complex = "c" in (actual.dtype.kind, expected.dtype.kind)
    if is_complex:
        actual, expected = (
            side.astype(np.complex128).view(np.float64) for side in (actual, expected)
        )
    finite = np.isfinite(actual) & np.isfinite(expected)
    nonfinite = ~finite
    clashes = nonfinite & (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
    actual, expected = (
        _kept(actual, finite, "finite actual"),
        _kept(expected, finite, "finite expected"),
    )
    if is_complex:
        actual, expected = actual.view(np.complex128), expected.view(np.complex128)
        nonfinite, clashes = (flags.view(np.uint16) != 0 for flags in (nonfinite, clashes))
    return actual, expected, nonfinite, clashes


def _kept(values: Array, keep: Array, slot: str) -> Array:
    """Zero elsewhere. Multiplying the bits is several times faster than `np.where`."""
    bits = values.view(f"u{values.itemsize}")
    kept: Array = np.multiply(bits, keep, out=FRESH.take(bits.shape, bits.dtype))
    return kept.view(values.dtype)


def beyond(gaps: Gaps, tolerance: Tolerance) -> Array | None:
    """Which elements are not close, or None where that is plainly none."""
    (rtol, atol), gap = tolerance, gaps.gap
    in_float32 = gaps.size.dtype == np.float32
    margin = 1 - _FLOAT32_DOUBT * in_float32
    if gaps.largest <= atol * margin:
        return gaps.clashes
    flags = FRESH.take(gap.shape, np.bool_)
    if tolerance == EXACT:
        np.not_equal(gap, 0, out=flags)
    elif gap.dtype.kind == "u" and not rtol:
        np.greater(gap, int(atol), out=flags)
    else:
        bound = np.multiply(gaps.size, rtol * margin, out=FRESH.take(gap.shape, gaps.size.dtype))
        bound += atol * margin
        np.greater(gap, bound, out=flags)
        if in_float32:
            _settle_near_bound(flags, bound, gaps, tolerance)
        elif gap.dtype == np.uint64 and gaps.largest > 2**53:
            _settle_large_integers(flags, bound, gaps, tolerance)
        elif gaps.largest == math.inf or gaps.size.max() == math.inf:
            _settle_overflows(flags, gaps, tolerance)
    if gaps.clashes is not None:
        flags |= gaps.clashes
    return flags


def _settle_near_bound(flags: Array, bound: Array, gaps: Gaps, tolerance: Tolerance) -> None:
    if not (count := np.count_nonzero(flags)):
        return
    bound *= 1 + 2 * _FLOAT32_DOUBT
    certain = np.greater(gaps.gap, bound, out=FRESH.take(flags.shape, np.bool_))
    if np.count_nonzero(certain) < count:
        _settle(flags, np.flatnonzero(flags ^ certain), gaps, tolerance, 1.0)


def _settle_large_integers(flags: Array, bound: Array, gaps: Gaps, tolerance: Tolerance) -> None:
    from fractions import Fraction

    rtol, atol = map(Fraction, tolerance)
    for at in np.flatnonzero((gaps.gap > 2**53) & np.isclose(gaps.gap, bound, 1e-15, 0)):
        flags[at] = int(gaps.gap[at]) > atol + rtol * abs(int(gaps.expected[at]))


def _settle_overflows(flags: Array, gaps: Gaps, tolerance: Tolerance) -> None:
    _settle(flags, np.flatnonzero(np.isinf(gaps.gap) | np.isinf(gaps.size)), gaps, tolerance, 0.25)


def _settle(flags: Array, where: Array, gaps: Gaps, tolerance: Tolerance, scale: float) -> None:
    actual, expected = (in_float64(side[where]) * scale for side in (gaps.actual, gaps.expected))
    bound = tolerance.atol * scale + tolerance.rtol * np.abs(expected)
    flags[where] = np.abs(actual - expected) > bound


def largest_ulps(actual: Array, expected: Array, ignored: Array | None) -> int:
    """The most representable values between two blocks of one float or complex dtype."""
    first, second = (block.view(f"i{block.real.itemsize}") for block in (actual, expected))
    steps = np.bitwise_xor(first, second, out=FRESH.take(first.shape, first.dtype))
    if ignored is None and steps.min() >= 0:
        np.subtract(first, second, out=steps)
        return max(int(steps.max()), -int(steps.min()))
    steps = steps_between(actual, expected)
    if ignored is not None:
        steps *= ~ignored if ignored.size == steps.size else np.repeat(~ignored, 2)
    return int(steps.max())


def steps_between(actual: Array, expected: Array) -> Array:
    """For each part of each pair: the magnitudes' difference or, across zero, their sum."""
    width = actual.real.itemsize
    first, second = actual.view(f"i{width}"), expected.view(f"i{width}")
    steps, other, signs = (
        FRESH.take(first.shape, first.dtype) for slot in ("work", "other", "signs")
    )
    magnitude = (1 << (8 * width - 1)) - 1
    np.bitwise_and(first, magnitude, out=signs)
    np.bitwise_and(second, magnitude, out=other)
    np.maximum(signs, other, out=steps)
    np.minimum(signs, other, out=other)
    np.bitwise_xor(first, second, out=signs)
    signs >>= 8 * width - 1
    other ^= signs
    other -= signs
    steps -= other
    return steps.view(f"u{width}")
