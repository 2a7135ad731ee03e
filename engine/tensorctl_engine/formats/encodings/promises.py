"""Holding a decoded patch to what its encoder promises, given the originals of its values.

Call everything here with NumPy's warnings off. Each test is written so that NaN fails it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.formats.encodings.encoding import Encoding, Grid, Noise, Patch, Rounding

# Encoders keep scales above about this, whatever the values.
_SMALLEST_SCALE = 2.0**-23
# No encoder leaves a block with less than this much of its original's direction.
_LEAST_BLOCK_SLOPE = 0.1


class Compared(NamedTuple):
    patch: Patch
    original: Array  # float32, in the shape of the patch's values
    error: Array  # the values less the originals
    slack: float  # how far the originals may have been rounded before they were encoded


def misrounded(
    encoding: Encoding, rounding: Rounding, grid: Grid, pair: Compared, workspace: Workspace
) -> Array:
    """The flat positions of the values that are not the level nearest to their original."""
    levels, scale = rounding.levels, np.abs(grid.scale)
    original, error = pair.original.reshape(grid.shape), pair.error.reshape(grid.shape)
    with workspace:
        # Most values plainly are, and only the others get the whole test.
        allowed = levels.least_half_gap * scale
        if levels.floating:
            at = np.divide(original, scale, out=workspace.take(grid.shape, np.float32))
            allowed = levels.half_gap(np.clip(at, levels.low, levels.high, out=at), workspace)
            allowed *= scale
        distance = np.abs(error, out=workspace.take(grid.shape, np.float32))
        plain = np.less_equal(distance, allowed, out=workspace.take(grid.shape, np.bool_))
        where = np.flatnonzero(np.logical_not(plain, out=plain))
    scale, offset = (_picked(each, grid, where) for each in (grid.scale, grid.offset))
    original, error = pair.original.take(where), pair.error.take(where)
    spare = (rounding.slack + pair.slack) * (np.abs(original) + np.abs(offset))
    if not levels.floating:  # floats are rounded under the scale as it is stored
        spare += encoding.floor
    level = np.fmin(np.fmax((original - offset) / scale, levels.low), levels.high)
    clipped = level * scale + offset - original
    size = np.abs(scale)
    fine = np.abs(error - clipped) <= levels.half_gap(level) * size + spare
    if rounding.overshoot is not None:
        fine &= np.abs(clipped) <= rounding.overshoot * size + spare + encoding.floor
    elif not size.all():
        # A sub-block's scale rounds to zero only where it is small beside the rest of its block.
        peaks = np.abs(pair.patch.values).reshape(-1, encoding.alignment).max(axis=1)
        fine &= (size > 0) | (np.abs(error) <= peaks[where // encoding.alignment] / 4 + spare)
    wrong: Array = where[~fine]
    return wrong


def _picked(numbers: Array | None, grid: Grid, where: Array) -> Array:
    if numbers is None:
        return np.zeros(1, np.float32)
    if numbers.shape[1] == 1:
        return numbers.take(where // grid.shape[1], mode="clip")
    return (
        numbers.take(where, mode="wrap")
        if len(numbers) > 1
        else numbers.take(where % grid.shape[1])
    )


def peaks(encoding: Encoding, grid: Grid, pair: Compared, workspace: Workspace) -> Array:
    """The largest original of each group that the patch touches, in units of the group's scale."""
    sizes = np.abs(pair.original, out=workspace.take(grid.shape, np.float32))
    scales = np.broadcast_to(grid.scale, grid.shape)
    cuts = pair.patch.rows, pair.patch.columns
    for axis in (0, 1):
        if (length := encoding.group[axis]) > 1:
            starts = np.arange(-(cuts[axis].start % length), sizes.shape[axis], length).clip(0)
            sizes, scales = np.maximum.reduceat(sizes, starts, axis), scales.take(starts, axis)
    return np.where(np.abs(scales) > _SMALLEST_SCALE, sizes / np.abs(scales), math.inf)


def too_noisy(encoding: Encoding, noise: Noise, pair: Compared) -> Array | None:
    """Where a block or a row has lost more than its encoder ever does, as flags for the blocks."""
    rows, columns = pair.error.shape
    size = encoding.alignment
    error, original = (side.reshape(rows, -1, size) for side in (pair.error, pair.original))
    lost, held = _dots(error, error), _dots(original, original)
    spare = encoding.floor * size**0.5
    fine = (np.sqrt(lost) <= noise.block * np.sqrt(held) + spare) & (held < math.inf)
    row_held = held.sum(axis=1)
    row_spare = encoding.floor * columns**0.5
    limit = noise_limit(noise.row, noise, size / columns)
    fine_rows = np.sqrt(lost.sum(axis=1)) <= limit * np.sqrt(row_held) + row_spare
    if noise.slope:
        gained = _dots(error, original)
        fine &= held + gained >= _LEAST_BLOCK_SLOPE * held - spare * np.sqrt(held)
        low, high = noise.slope
        reach = ((high - low) / 2 + limit / 2) * row_held + row_spare * np.sqrt(row_held)
        fine_rows &= np.abs(gained.sum(axis=1) - ((low + high) / 2 - 1) * row_held) <= reach
    if fine.all() and fine_rows.all():
        return None
    # A row whose fault shows in some of its blocks is not blamed as a whole.
    flags: Array = ~fine | (~fine_rows & fine.all(axis=1))[:, np.newaxis]
    return flags


def _dots(first: Array, second: Array) -> Array:
    dots: Array = np.vecdot(first, second)
    return dots


def noise_limit(limit: float, noise: Noise, block_share: float) -> float:
    """A limit for many blocks, with room for one of them, of that share, to be at its worst."""
    return math.hypot(limit, noise.block * block_share**0.5)
