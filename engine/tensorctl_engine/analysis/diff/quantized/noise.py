"""The test of how much each block and each row has lost."""

from __future__ import annotations

import math

import numpy as np

from tensorctl_engine.analysis.diff.quantized.compared import Compared
from tensorctl_engine.analysis.diff.quantized.limits import Noise
from tensorctl_engine.core.workspace import Array

# No encoder leaves a block with less than this much of its original's direction.
_LEAST_BLOCK_SLOPE = 0.1
# How much further than the whole tensor's a row's slope may stray, at most.
_MOST_ROW_SLOPE_SPARE = 0.45


def too_noisy(pair: Compared, noise: Noise, floor: float, block_size: int) -> Array:
    """Flags for the blocks of each row. `floor` is the error that any value may have."""
    rows, columns = pair.error.shape
    error = pair.error.reshape(rows, -1, block_size)
    original = pair.original.reshape(error.shape)
    lost, held = np.vecdot(error, error), np.vecdot(original, original)
    spare = floor * block_size**0.5
    fine = (np.sqrt(lost) <= noise.block * np.sqrt(held) + spare) & (held < math.inf)
    row_held = held.sum(axis=1)
    row_spare = floor * columns**0.5
    limit = noise_limit(noise.row, noise, block_size / columns)
    fine_rows = np.sqrt(lost.sum(axis=1)) <= limit * np.sqrt(row_held) + row_spare
    if noise.slope:
        gained = np.vecdot(error, original)
        fine &= held + gained >= _LEAST_BLOCK_SLOPE * held - spare * np.sqrt(held)
        low, high = noise.slope
        half_range = (high - low) / 2 + min(limit / 2, _MOST_ROW_SLOPE_SPARE)
        off_middle = np.abs(gained.sum(axis=1) - ((low + high) / 2 - 1) * row_held)
        fine_rows &= off_middle <= half_range * row_held + row_spare * np.sqrt(row_held)
    # A row whose fault shows in some of its blocks is not blamed as a whole.
    flags: Array = ~fine | (~fine_rows & fine.all(axis=1))[:, np.newaxis]
    return flags


def too_faint(pair: Compared, least_gain: float, floor: float) -> Array:
    """Flags for rows. An encoder that gives up on a row's signs still keeps its magnitudes."""
    kept, wanted = (np.abs(each).sum(axis=1) for each in (pair.patch.values, pair.original))
    flags: Array = ~(kept + floor * pair.original.shape[1] >= least_gain * wanted)
    return flags


def noise_limit(limit: float, noise: Noise, block_share: float) -> float:
    """A limit for many blocks, with room for one of them, of that share, to be at its worst."""
    return math.hypot(limit, noise.block * block_share**0.5)
