"""The tests of columns, for codebooks, whose other tests see only signs and rows.

An importance matrix may have the encoder give up on some columns, and change all their signs.
So each column is tested by its magnitudes alone, and the tensor's factor by the median column.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.diff.quantized.compared import Compared
from tensorctl_engine.core.workspace import Array

# So many values share a scale, or twice as many do.
_SUB_BLOCK = 16
# With fewer values of full weight in a column, or fewer such columns, chance would decide.
_FEWEST_VALUES, _FEWEST_COLUMNS = 12, 64
# A right column's gain, and five standard deviations of the gain of one value.
_USUAL_GAIN, _CHANCE = 0.9, 1.6
# A column stands out where its gain is under this share of its neighbours'.
_LEAST_SHARE = 0.66
# The largest ratio of a value to its original that is counted, so that no one row decides.
_MOST_GAIN = 3.0


def column_sums(pair: Compared, floor: float) -> Array:
    """What `Columns.of` takes, and adds up from patch to patch. Any value may be `floor` off."""
    values, original = pair.patch.values, pair.original
    sizes = np.abs(values).reshape(-1, _SUB_BLOCK)
    # No level is 0, and none is beyond the last, so neither is any right value.
    least, most = _of_each_row(sizes, np.minimum), _of_each_row(sizes, np.maximum)
    wanted = np.abs(original).reshape(sizes.shape).clip(least, most)
    usable = np.broadcast_to(least > floor, sizes.shape).reshape(values.shape)
    if pair.known is not None:
        usable = usable & pair.known
    gains = np.minimum(sizes / wanted, _MOST_GAIN).reshape(values.shape)
    weights = np.square(wanted / most).reshape(values.shape)
    if not usable.all():
        gains, weights, values, original = (
            np.where(usable, each, 0) for each in (gains, weights, values, original)
        )
    factors = (gains, weights), (weights, weights), (values, original), (original, original)
    return np.array([weights.sum(0), *(np.einsum("ij,ij->j", *two) for two in factors)])


def _of_each_row(rows: Array, pick: np.ufunc) -> Array:
    """The least or the most. NumPy's own reduction is slow along short rows."""
    flat = rows.reshape(-1)
    while flat.size > len(rows):
        flat = pick(flat[::2], flat[1::2])
    return flat[:, np.newaxis]


class Columns(NamedTuple):
    gains: Array  # from each one's original magnitudes to its values'; NaN where it has too few
    median_slope: float | None
    # The gain that a right column may have: by chance, or as its whole sub-block was given up.
    least_excused: Array

    @classmethod
    def of(cls, sums: Array) -> Columns:
        weights, gains, squared_weights, products, squares = sums
        with np.errstate(all="ignore"):
            counts = weights * weights / squared_weights
            counted = counts >= _FEWEST_VALUES
            slopes = (products / squares)[counted & (squares > 0)]
            median = float(np.median(slopes)) if slopes.size >= _FEWEST_COLUMNS else None
            least_by_chance = _USUAL_GAIN - _CHANCE / np.sqrt(counts)
            gains = np.where(counted, gains / weights, np.nan)
            neighbours = np.median(gains.reshape(-1, _SUB_BLOCK), axis=1).repeat(_SUB_BLOCK)
            return cls(gains, median, np.fmin(least_by_chance, _LEAST_SHARE * neighbours))
