"""Holding a decoded patch to what its encoder promises, given the originals of its values.

Call everything here with NumPy's warnings off. Each test is written so that NaN fails it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorctl_engine.core.dtypes import BFLOAT16, DType
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.formats.encodings.encoding import (
    Encoding,
    FloatLevels,
    Grid,
    Noise,
    Patch,
    Rounding,
)

# The encoder may have seen the original as bfloat16, or what the original is a bfloat16 of.
BFLOAT16_ROUNDING = 2.0**-BFLOAT16.precision
# Encoders keep scales above about this, whatever the values.
_SMALLEST_SCALE = 2.0**-23
# No encoder leaves a block with less than this much of its original's direction.
_LEAST_BLOCK_SLOPE = 0.1
# In a wrong tensor every value is in doubt, and the whole test makes many temporary arrays.
_TESTED_AT_ONCE = 1 << 15


class _Compared(NamedTuple):
    patch: Patch
    original: Array  # float32, in the shape of the patch's values
    error: Array  # the values less the originals


def breaches(
    encoding: Encoding, patch: Patch, original: Array, dtype: DType | None, workspace: Workspace
) -> tuple[Array | None, Array | None]:
    """Flags for the values that the encoding does not explain, or None if it explains them all.

    `original` is float32, widened from `dtype`; None says that it is no original, and must be
    equal. Wide groups cannot be judged by one patch, so their `_peaks` are returned too.
    """
    shape = patch.values.shape
    error = np.subtract(patch.values, original, out=workspace.take(shape, np.float32))
    flags, nonfinite, peaks = np.zeros(shape, np.bool_), None, None
    if not math.isfinite(np.vdot(error, error)):
        nonfinite = ~np.isfinite(error)
        both_nan = np.isnan(patch.values) & np.isnan(original)
        flags = nonfinite & (patch.values != original) & ~both_nan
        original, error = (np.where(nonfinite, 0, side) for side in (original, error))
    pair = _Compared(patch, original, error)
    if dtype is None:
        flags |= error != 0
    elif encoding.calibrated:  # only its own decoding passes, rounded to bfloat16 or float16
        flags |= np.abs(error) > BFLOAT16_ROUNDING * 1.01 * np.abs(original) + 2.0**-24
    elif (rounding := encoding.rounding) and patch.grid:
        # A bfloat16 original was not rounded again on its way to an encoder that works in bfloat16.
        slack = max if dtype == BFLOAT16 else operator.add
        rounding = rounding._replace(slack=slack(rounding.slack, BFLOAT16_ROUNDING))
        for wrong in _misrounded(encoding, rounding, patch.grid, pair, workspace):
            flags.put(wrong if nonfinite is None else wrong[~nonfinite.take(wrong)], True)
        if rounding.least_peak:
            peaks = _peaks(encoding, patch.grid, pair, workspace)
        if peaks is not None and not encoding.has_wide_groups:
            _flag_blocks(flags, (peaks > 0) & (peaks < rounding.least_peak), encoding, error)
            peaks = None
    if dtype and encoding.noise:
        _flag_blocks(flags, _too_noisy(encoding, encoding.noise, pair), encoding, error)
    return flags if flags.any() else None, peaks


def _flag_blocks(flags: Array, blocks: Array, encoding: Encoding, error: Array) -> None:
    if blocks.any():
        flags |= blocks.repeat(encoding.alignment, axis=1)[:, : flags.shape[1]] & (error != 0)


def _misrounded(
    encoding: Encoding, rounding: Rounding, grid: Grid, pair: _Compared, workspace: Workspace
) -> Iterator[Array]:
    """The flat positions of the values that are not the level nearest to their original."""
    levels = rounding.levels
    original, error = pair.original.reshape(grid.shape), pair.error.reshape(grid.shape)
    with workspace:
        scale = np.abs(grid.scale, out=workspace.take(grid.scale.shape, np.float32))
        # Most values plainly are, and only the others get the whole test.
        if isinstance(levels, FloatLevels):
            at = np.divide(original, scale, out=workspace.take(grid.shape, np.float32))
            allowed = levels.half_gap(np.clip(at, levels.low, levels.high, out=at), workspace)
            allowed *= scale
        else:
            allowed = levels.least_half_gap * scale
        distance = np.abs(error, out=workspace.take(grid.shape, np.float32))
        plain = np.less_equal(distance, allowed, out=workspace.take(grid.shape, np.bool_))
        for some in flagged(np.logical_not(plain, out=plain)):
            yield some[~_are_nearest(encoding, rounding, grid, pair, some)]


def flagged(flags: Array) -> Iterator[Array]:
    """The flat positions of the flags that are set, a bounded number at a time."""
    flat, count = flags.reshape(-1), np.count_nonzero(flags)
    step = flat.size if count <= _TESTED_AT_ONCE else _TESTED_AT_ONCE
    for start in range(0, flat.size if count else 0, step):
        if (some := np.flatnonzero(flat[start : start + step])).size:
            yield some + start


def _are_nearest(
    encoding: Encoding, rounding: Rounding, grid: Grid, pair: _Compared, where: Array
) -> Array:
    levels = rounding.levels
    scale, offset = (_picked(each, grid, where) for each in (grid.scale, grid.offset))
    original, error = pair.original.take(where), pair.error.take(where)
    spare = rounding.slack * (np.abs(original) + np.abs(offset))
    if not isinstance(levels, FloatLevels):  # floats are rounded under the scale as it is stored
        spare += encoding.floor
    level = np.fmin(np.fmax((original - offset) / scale, levels.low), levels.high)
    clipped = level * scale + offset - original
    size = np.abs(scale)
    if rounding.scale_error:
        steps = np.fmin(np.abs(original) / (size - rounding.scale_error).clip(0), levels.span)
        # Under a zero point, the whole span's error may gather at one end.
        spare += rounding.scale_error * (steps + 1 if grid.offset is None else levels.span)
    fine: Array = np.abs(error - clipped) <= levels.half_gap(level) * size + spare
    if rounding.overshoot is not None:
        fine &= np.abs(clipped) <= rounding.overshoot * size + spare + encoding.floor
    elif not size.all():
        # A sub-block's scale rounds to zero only where it is small beside the rest of its block.
        blocks = where // encoding.alignment
        values = pair.patch.values.reshape(-1, encoding.alignment)[blocks[0] : blocks[-1] + 1]
        peaks = np.abs(values).max(axis=1).take(blocks - blocks[0])
        fine &= (size > 0) | (np.abs(error) <= peaks / 4 + spare)
    return fine


def _picked(numbers: Array | None, grid: Grid, where: Array) -> Array:
    if numbers is None:
        return np.zeros(1, np.float32)
    if numbers.shape[1] == 1:
        return numbers.take(where // grid.shape[1], mode="clip")
    if len(numbers) > 1:
        return numbers.take(where, mode="wrap")
    return numbers.take(where % grid.shape[1])


def _peaks(encoding: Encoding, grid: Grid, pair: _Compared, workspace: Workspace) -> Array:
    """The largest original of each group that the patch touches, in units of the group's scale."""
    sizes = np.abs(pair.original, out=workspace.take(grid.shape, np.float32))
    scales = np.broadcast_to(grid.scale, grid.shape)
    cuts = pair.patch.rows, pair.patch.columns
    for axis in (0, 1):
        if (length := encoding.group[axis]) > 1:
            starts = np.arange(-(cuts[axis].start % length), sizes.shape[axis], length).clip(0)
            sizes, scales = np.maximum.reduceat(sizes, starts, axis), scales.take(starts, axis)
    return np.where(np.abs(scales) > _SMALLEST_SCALE, sizes / np.abs(scales), math.inf)


def _too_noisy(encoding: Encoding, noise: Noise, pair: _Compared) -> Array:
    """Where a block or a row has lost more than its encoder ever does, as flags for the blocks."""
    rows, columns = pair.error.shape
    size = encoding.alignment
    error, original = (side.reshape(rows, -1, size) for side in (pair.error, pair.original))
    lost, held = np.vecdot(error, error), np.vecdot(original, original)
    spare = encoding.floor * size**0.5
    fine = (np.sqrt(lost) <= noise.block * np.sqrt(held) + spare) & (held < math.inf)
    row_held = held.sum(axis=1)
    row_spare = encoding.floor * columns**0.5
    limit = noise_limit(noise.row, noise, size / columns)
    fine_rows = np.sqrt(lost.sum(axis=1)) <= limit * np.sqrt(row_held) + row_spare
    if noise.slope:
        gained = np.vecdot(error, original)
        fine &= held + gained >= _LEAST_BLOCK_SLOPE * held - spare * np.sqrt(held)
        low, high = noise.slope
        reach = ((high - low) / 2 + min(limit / 2, 0.45)) * row_held + row_spare * np.sqrt(row_held)
        fine_rows &= np.abs(gained.sum(axis=1) - ((low + high) / 2 - 1) * row_held) <= reach
    # A row whose fault shows in some of its blocks is not blamed as a whole.
    flags: Array = ~fine | (~fine_rows & fine.all(axis=1))[:, np.newaxis]
    return flags


def noise_limit(limit: float, noise: Noise, block_share: float) -> float:
    """A limit for many blocks, with room for one of them, of that share, to be at its worst."""
    return math.hypot(limit, noise.block * block_share**0.5)
