"""The statistics of one block, and how those of two blocks combine without losing accuracy."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorctl_engine.backends.base import PlacedArray
from tensorctl_engine.scratch import Array, scratch

if TYPE_CHECKING:
    from fractions import Fraction

# Squares of float64 values within these magnitudes neither overflow nor underflow.
_SAFE_LOW, _SAFE_HIGH, _RESCUE = 2.0**-400, 2.0**400, 2.0**600
# E[x²] - E[x]² is used only where it cancels no more than this share of E[x²].
_WELL_CONDITIONED = 2.0**-8
# BLAS starts threads of its own for long vectors, and NumPy keeps the lock for few of them.
_DOT_LENGTH = 256


class Summary(NamedTuple):
    """`low`, `high`, `mean` and `std` cover the finite elements, and are 0 if there are none."""

    finite: int = 0
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    low: float = 0
    high: float = 0
    mean: float | Fraction = 0
    std: float = 0

    def merged(self, other: Summary) -> Summary:
        nan, inf = self.nan + other.nan, self.inf + other.inf
        if not (self.finite and other.finite):
            return (self if self.finite else other)._replace(nan=nan, inf=inf)
        from fractions import Fraction

        finite = self.finite + other.finite
        mine, theirs = math.sqrt(self.finite / finite), math.sqrt(other.finite / finite)
        # Exact, since two means of large integers can differ only beyond float64's digits.
        start = Fraction(self.mean)
        apart = Fraction(other.mean) - start
        between = float(apart * Fraction(min(mine * theirs, 0.5)))
        std = min(math.hypot(self.std * mine, other.std * theirs, between), sys.float_info.max)
        mean = start + apart * other.finite / finite
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Summary(finite, nan, inf, self.zeros + other.zeros, low, high, mean, std)


def summarise_rows(rows: Array) -> list[Summary]:
    """A summary of each row of widened host values. Ordinary rows take one quick pass."""
    length = rows.shape[1]
    values = magnitudes(np, rows)
    lows, highs = values.min(axis=1).tolist(), values.max(axis=1).tolist()
    if len(rows) == 1 and not math.isfinite(highs[0] - lows[0]):
        return [summarise(np, rows[0])]
    is_zero = np.equal(values, 0, out=scratch("zeros", rows.shape, np.bool_))
    wide = values
    if wide.dtype != np.float64:
        np.copyto(wide := scratch("summary", rows.shape, np.float64), values)
    whole = length - length % _DOT_LENGTH
    pieces, rest = wide[:, :whole].reshape(len(rows), -1, _DOT_LENGTH), wide[:, whole:]
    totals = (np.einsum("ijk->ij", pieces).sum(axis=1) + rest.sum(axis=1)).tolist()
    squares = (np.vecdot(pieces, pieces).sum(axis=1) + np.vecdot(rest, rest)).tolist()
    summaries = []
    for at, (low, high) in enumerate(zip(lows, highs, strict=True)):
        mean, mean_square = totals[at] / length, squares[at] / length
        variance = mean_square - mean * mean
        if low == high and abs(low) < _SAFE_HIGH:
            summaries.append(Summary(length, 0, 0, 0 if low else length, low, high, low, 0.0))
        elif (
            _SAFE_LOW < max(-low, high) < _SAFE_HIGH and variance > mean_square * _WELL_CONDITIONED
        ):
            zeros = int(np.count_nonzero(is_zero[at]))
            summaries.append(Summary(length, 0, 0, zeros, low, high, mean, math.sqrt(variance)))
        else:
            summaries.append(summarise(np, rows[at]))
    return summaries


def summarise(xp: Any, values: PlacedArray) -> Summary:
    """A summary of any flat widened values, on the host or on a card."""
    from fractions import Fraction

    count, nan, inf = values.size, 0, 0
    if values.dtype.kind in "fc":
        is_finite = xp.isfinite(values)
        count = int(xp.count_nonzero(is_finite))
    if count < values.size:
        nan = int(xp.count_nonzero(xp.isnan(values)))
        inf = values.size - count - nan
        if not count:
            return Summary(0, nan, inf)
        values = values.take(xp.flatnonzero(is_finite))
    values = (
        xp.minimum(magnitudes(xp, values), sys.float_info.max)
        if values.dtype.kind == "c"
        else values
    )
    low, high = values.min().item(), values.max().item()
    # Measured from one of the values, the squares can cancel by no more than a factor of n.
    pivot = values[0].item() if values.dtype.kind == "f" else low
    terms, scale = distances(values, pivot, max(-low, high))
    offset = float(terms.sum()) / count
    terms *= terms
    std = math.sqrt(max(0.0, float(terms.sum()) / count - offset * offset)) / scale
    mean = min(max(Fraction(pivot) + Fraction(offset) / Fraction(scale), low), high)
    zeros = int(xp.count_nonzero(values == 0)) if low <= 0 <= high else 0
    return Summary(count, nan, inf, zeros, low, high, mean, min(std, sys.float_info.max))


def magnitudes(xp: Any, values: PlacedArray) -> PlacedArray:
    """The moduli of complex values, in float64. Real values are left as they are."""
    return xp.abs(values.astype(np.complex128, copy=False)) if values.dtype.kind == "c" else values


def distances(values: PlacedArray, pivot: float, largest: float) -> tuple[PlacedArray, float]:
    """`(values - pivot) * scale` in float64, and that scale. For integers, `pivot` is the least."""
    if values.dtype.kind != "f":
        unsigned = (values - values.dtype.type(pivot)).view(f"u{values.itemsize}")
        return unsigned.astype(np.float64), 1.0
    scale = 1 / _RESCUE if largest >= _SAFE_HIGH else _RESCUE if largest <= _SAFE_LOW else 1.0
    terms = values.astype(np.float64)
    if scale != 1:
        terms *= scale
    terms -= pivot * scale
    return terms, scale
