"""The faults that show in no row, but in all of them together."""

from __future__ import annotations

import math

import numpy as np

from tensorctl_engine.analysis.diff.quantized.causes import scaled, scaled_by
from tensorctl_engine.analysis.diff.quantized.columns import Columns
from tensorctl_engine.analysis.diff.quantized.fit import Fit
from tensorctl_engine.analysis.diff.quantized.limits import (
    BFLOAT16_ROUNDING,
    ColumnLimits,
    Limits,
    Rounding,
)
from tensorctl_engine.analysis.diff.quantized.noise import noise_limit
from tensorctl_engine.analysis.diff.verdict import Why, WhyKind
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.encodings.encoding import Encoding

# With fewer values, the errors of rounding may all lean one way by chance.
_FEWEST_FOR_A_FACTOR = 256
# An error that lies in fewer values than this is that of some outliers, each judged already.
_FEWEST_FOR_A_WHOLE = 16


def fault_of_the_whole(
    encoding: Encoding, limits: Limits, fit: Fit, side: Side, found: Tally | None
) -> Why | None:
    """`side` is the quantised one. `found` can only excuse, so a pass without it stands."""
    if limits.most_lost is not None and not fit.distance <= limits.most_lost * fit.length:
        return _lost(encoding, fit, limits.most_lost)
    if fit.distance <= BFLOAT16_ROUNDING * fit.length + limits.floor:
        return None  # the other side may be this very tensor, as its library decodes it
    if found and limits.rounding and fit.lost < _FEWEST_FOR_A_WHOLE * found.max_abs * found.max_abs:
        return None
    off_by = fit.slope - 1
    if 10 * fit.squared_sine < off_by * off_by and fit.pairs >= _FEWEST_FOR_A_FACTOR:
        if found and limits.rounding and _is_one_rounding(limits.rounding, fit, found):
            return None
        return scaled_by(encoding, limits, fit, side)
    if not (noise := limits.noise):
        return None
    if noise.slope and fit.length:
        low, high = noise.slope
        chance = 4 * math.sqrt(fit.squared_sine / fit.pairs) + (limits.floor / fit.length) ** 2
        if not low - chance <= fit.slope - noise.lean * fit.squared_sine <= high + chance:
            return scaled_by(encoding, limits, fit, side)
    limit = noise_limit(noise.tensor, noise, encoding.alignment / fit.pairs)
    return (
        None if fit.distance <= limit * fit.length + limits.floor else _lost(encoding, fit, limit)
    )


def fault_of_columns(
    encoding: Encoding, limits: ColumnLimits, columns: Columns, side: Side
) -> Why | None:
    """`side` is the quantised one."""
    low, high = limits.median_slope
    if (slope := columns.median_slope) is not None and not low <= slope <= high:
        return scaled(slope, f"where {encoding.name} gives {low} to {high}", side)
    low, high = limits.gain
    least = np.minimum(low, columns.least_excused)
    if not (stray := np.flatnonzero((columns.gains < least) | (columns.gains > high))).size:
        return None
    size = "small" if columns.gains[stray[0]] < low else "large"
    detail = f"the values in column {stray[0]} of {side.name} are too {size} for {encoding.name}"
    more = f", and {stray.size - 1:,} more columns are off" if stray.size > 1 else ""
    return Why(WhyKind.CONFINED, detail + more)


def _lost(encoding: Encoding, fit: Fit, limit: float) -> Why:
    lost = fit.distance / fit.length if fit.length else math.inf
    return Why(WhyKind.ENCODING, f"it has lost {lost:.2g}, and {encoding.name} at most {limit:.2g}")


def _is_one_rounding(rounding: Rounding, fit: Fit, found: Tally) -> bool:
    """Whether the factor is that of one magnitude, rounded under the power of two that suits it.

    The values of a constant or a ternary original all round alike.
    """
    one_size = fit.distance * fit.distance >= 0.999 * found.max_abs * found.norms.mean_distance
    if not (rounding.binary_scales and one_size):
        return False
    # A power of two must not be taken for a magnitude just under it, which would be clipped.
    magnitude, levels = 1.0001 * found.max_abs * fit.length / fit.distance, rounding.levels
    top = math.frexp(levels.high)[1]
    original = math.ldexp(math.frexp(magnitude)[0], top)  # in units of the right scale
    reach = 1.001 * levels.half_gap(np.array([original], np.float32))
    level = fit.slope * original
    nearest = abs(level - original) <= reach or math.isclose(level, levels.high, rel_tol=1e-3)
    return bool(nearest) and level >= 2 ** (top - 1)
