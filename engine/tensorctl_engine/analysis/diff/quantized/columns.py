"""The test of each column's magnitudes, for codebooks, whose other tests see only signs and rows.

An importance matrix may have the encoder change every sign of a column, so signs are left out.
"""

from __future__ import annotations

import numpy as np

from tensorctl_engine.analysis.diff.quantized.compared import Compared
from tensorctl_engine.core.workspace import Array

# So many values share a scale, or twice as many do.
_SUB_BLOCK = 16
# How far chance may move a column's gain, times the root of the number of rows.
_CHANCE = 2.0
# The largest ratio of a value to its original that is counted, so that no one row decides.
_MOST_GAIN = 3.0


def column_sums(pair: Compared, floor: float) -> Array:
    """Three rows, which add up from patch to patch: each column's weighted gains, their weights
    and the squares of these. `floor` is the error that any value may have.
    """
    shape = pair.original.shape
    values = np.abs(pair.patch.values).reshape(-1, _SUB_BLOCK)
    wanted = np.abs(pair.original).reshape(values.shape)
    # No level is 0, and none is larger than the largest, so neither is any right value.
    least, most = _folded(values, np.minimum), _folded(values, np.maximum)
    wanted.clip(least, most, out=wanted)
    weights = (wanted / most) ** 2
    usable = np.broadcast_to(least > floor, values.shape)
    if pair.known is not None:
        usable = usable & pair.known.reshape(values.shape)
    gains = np.where(usable, np.minimum(values / wanted, _MOST_GAIN) * weights, 0).reshape(shape)
    weights = np.where(usable, weights, 0).reshape(shape)
    return np.array([gains.sum(0), weights.sum(0), np.vecdot(weights, weights, axis=0)])


def _folded(rows: Array, pick: np.ufunc) -> Array:
    """The least or the most of each row. NumPy's own reduction is slow along short rows."""
    flat = rows.reshape(-1)
    while flat.size > len(rows):
        flat = pick(flat[::2], flat[1::2])
    return flat[:, np.newaxis]


def gains_of(sums: Array) -> tuple[Array, Array]:
    """Each column's gain, and how far chance may have moved it. NaN where it has no value."""
    gains, weights, squares = sums
    with np.errstate(all="ignore"):
        return gains / weights, _CHANCE * np.sqrt(squares) / weights


def stray_column(sums: Array, allowed: tuple[float, float]) -> tuple[int, float] | None:
    """The first column whose gain is out of that range, with its gain."""
    (low, high), (gains, chance) = allowed, gains_of(sums)
    stray = np.flatnonzero((gains + chance < low) | (gains - chance > high))
    return (int(stray[0]), float(gains[stray[0]])) if stray.size else None
