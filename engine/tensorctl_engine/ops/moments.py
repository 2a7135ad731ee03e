"""The mean and the standard deviation from sums of powers, for `reduce` and for `statistics`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorctl_engine.backends.base import PlacedArray

# The sums of `(x - center) * scale` and of its square, for each group of elements. The last
# argument marks the groups that are wanted; the others may be anything.
PowerSums = Callable[[PlacedArray, float, PlacedArray], tuple[PlacedArray, PlacedArray]]

# E[x²] - E[x]² is used only where it leaves at least this share of E[x²].
_WELL_CONDITIONED = 2.0**-8
# Powers of two, which scale exactly. They bring any float64 sum of squares into range.
_RESCUE = 2.0**600
_UNDERFLOWING = 2.0**-900


class Moments(NamedTuple):
    mean: PlacedArray
    std: PlacedArray


def moments(
    xp: Any,
    count: PlacedArray,
    first_sums: tuple[PlacedArray, PlacedArray],
    sum_again: PowerSums,
    unknown: PlacedArray,
    *,
    to_the_last_bits: bool,
) -> Moments:
    """`first_sums` are about a center of 0. Ordinary values need no others.

    `unknown` marks the groups whose result is wanted. Without `to_the_last_bits`, a deviation may
    be off by 1e-13 of itself. Call it with NumPy's warnings off.
    """
    total, squares = first_sums
    mean = total / count
    std = xp.sqrt(squares / count - mean * mean)
    zero = xp.zeros_like(mean)
    for scale, in_this_range in (
        (1.0, (squares >= _UNDERFLOWING) & (squares < 1 / _UNDERFLOWING)),
        (1 / _RESCUE, squares >= 1 / _UNDERFLOWING),
        (_RESCUE, squares < _UNDERFLOWING),
    ):
        wanted = unknown & in_this_range
        if scale == 1:
            wanted &= ~(
                std * std > squares / count * (0.5 if to_the_last_bits else _WELL_CONDITIONED)
            )
        if not wanted.any():
            continue
        if scale < 1:
            rescued = _unscaled(xp, sum_again(zero, scale, wanted)[0] / count, scale)
            mean = xp.where(wanted & ~xp.isfinite(mean), rescued, mean)
        offset, spread = (each / count for each in sum_again(mean, scale, wanted))
        # The offset is the mean's own rounding error, which would otherwise show as a spread.
        variance = xp.maximum(spread - offset * offset, 0)
        std = xp.where(wanted, _unscaled(xp, xp.sqrt(variance), scale), std)
    return Moments(mean, std)


def _unscaled(xp: Any, values: PlacedArray, scale: float) -> PlacedArray:
    """The mean and the deviation of finite values are finite, whatever rounding says."""
    largest = sys.float_info.max
    return xp.where(xp.isfinite(values), xp.clip(values / scale, -largest, largest), values)
