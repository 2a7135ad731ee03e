"""The test for encoders that round: each value is the level nearest to its original."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorctl_engine.analysis.diff.quantized.compared import Compared, flagged
from tensorctl_engine.analysis.diff.quantized.limits import Rounding
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.formats.encodings.encoding import Grid
from tensorctl_engine.formats.encodings.levels import FloatLevels


def misrounded(
    pair: Compared, rounding: Rounding, floor: float, block_size: int, workspace: Workspace
) -> Iterator[Array]:
    """The flat positions of the values that fail. `floor` is the error that any may have."""
    grid, levels = pair.patch.grid, rounding.levels
    assert grid is not None
    with workspace:
        # Most values plainly pass, and only the others get the whole test.
        size = np.abs(grid.scale, out=workspace.take(grid.scale.shape, np.float32))
        allowed: Array | float
        if levels.evenly_spaced:
            allowed = levels.least_half_gap * size
            if grid.offset is not None:
                allowed = allowed + rounding.slack * np.abs(grid.offset)
        else:
            at = workspace.take(grid.shape, np.float32)
            np.divide(pair.original.reshape(grid.shape), grid.scale, out=at)
            allowed = levels.half_gap(at.clip(levels.low, levels.high, out=at), workspace)
            allowed *= size
        distance = workspace.take(grid.shape, np.float32)
        np.abs(pair.error.reshape(grid.shape), out=distance)
        plain = np.less_equal(distance, allowed, out=workspace.take(grid.shape, np.bool_))
        for some in flagged(np.logical_not(plain, out=plain)):
            if pair.known is not None:
                some = some[pair.known.take(some)]
            if some.size:
                yield some[~_are_nearest(pair, grid, rounding, floor, block_size, some)]


def _are_nearest(
    pair: Compared, grid: Grid, rounding: Rounding, floor: float, block_size: int, where: Array
) -> Array:
    levels = rounding.levels
    scale, offset = _picked(grid.scale, grid, where), _picked(grid.offset, grid, where)
    original, error = pair.original.take(where), pair.error.take(where)
    size = np.abs(scale)
    level = np.fmin(np.fmax((original - offset) / scale, levels.low), levels.high)
    half_gap = levels.half_gap(level)
    clipped = level * scale + offset - original
    spare = rounding.slack * (np.abs(original) + np.abs(offset))
    if not isinstance(levels, FloatLevels):  # floats are rounded under the scale as it is stored
        spare += floor
    if rounding.scale_error or grid.scale_error is not None:
        scale_error = rounding.scale_error + _picked(grid.scale_error, grid, where)
        steps = np.fmin(np.abs(original) / (size - scale_error).clip(0), levels.span)
        # Under a zero point, the whole span's error may gather at one end.
        reach = steps + 2 * levels.most_half_gap if grid.offset is None else levels.span
        spare += scale_error * reach
    fine: Array = np.abs(error - clipped) <= half_gap * size + spare
    if rounding.overshoot is not None:
        fine &= np.abs(clipped) <= rounding.overshoot * size + spare + floor
    elif not size.all():
        # A sub-block's scale rounds to zero only where it is small beside the rest of its block.
        blocks = where // block_size
        values = pair.patch.values.reshape(-1, block_size)[blocks[0] : blocks[-1] + 1]
        peaks = np.abs(values).max(axis=1).take(blocks - blocks[0])
        fine &= (size > 0) | (np.abs(error) <= peaks / 4 + spare)
    return fine


def _picked(numbers: Array | None, grid: Grid, where: Array) -> Array:
    """What broadcasting `numbers` to the grid would put at those flat positions."""
    if numbers is None:
        return np.zeros(1, np.float32)
    if numbers.shape[1] == 1:
        return numbers.take(where // grid.shape[1], mode="clip")
    if len(numbers) > 1:
        return numbers.take(where, mode="wrap")
    return numbers.take(where % grid.shape[1])
