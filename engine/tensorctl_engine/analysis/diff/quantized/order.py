"""Exact tests for encoders that do not round to nearest: they keep the order, or the signs."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorctl_engine.analysis.diff.quantized.compared import Compared, flagged
from tensorctl_engine.analysis.diff.quantized.limits import FLOAT16_UNDERFLOW
from tensorctl_engine.core.workspace import Array, Workspace

# Enough for 32 levels on either side of 0, as a scale may be negative.
_RANK_BITS = 6
_BLOCKS_AT_ONCE = 1 << 10
# Rounding keeps order and signs. But a sum, as of a merged LoRA, may have had a term rounded
# first, which moves it by up to this share of its neighbours' size.
_SUM_ERROR = 2.0**-11


def out_of_order(pair: Compared, workspace: Workspace) -> Iterator[Array]:
    """The flat positions of values that are above another of their block, whose original is the
    larger, or below one whose original is the smaller.
    """
    grid = pair.patch.grid
    assert grid is not None
    values, original = pair.patch.values.reshape(grid.shape), pair.original.reshape(grid.shape)
    with workspace:
        # With each value's rank in the lowest bits of its original, one sort orders both.
        steps = workspace.take(grid.shape, np.float32)
        np.subtract(values, 0 if grid.offset is None else grid.offset, out=steps)
        steps /= np.abs(grid.scale)
        steps += 2 ** (_RANK_BITS - 1) + 0.5
        keys = workspace.take(grid.shape, np.int32)
        np.copyto(keys, steps, "unsafe")
        keys &= 2**_RANK_BITS - 1
        keys |= np.bitwise_and(original.view(np.int32), -(2**_RANK_BITS), out=steps.view(np.int32))
        keys.view(np.float32).sort(axis=1)
        keys &= 2**_RANK_BITS - 1
        ranks, falls = keys.reshape(-1), workspace.take(grid.shape, np.bool_)
        np.less(ranks[1:], ranks[:-1], out=falls.reshape(-1)[:-1])
        falls[:, -1] = False
        in_doubt = np.zeros(len(falls), np.bool_)
        in_doubt[np.flatnonzero(falls) // grid.shape[1]] = True
    if pair.known is not None:
        original = np.where(pair.known.reshape(grid.shape), original, np.nan)
    for blocks in flagged(in_doubt, _BLOCKS_AT_ONCE):
        block, column = np.nonzero(_inversions(values[blocks], original[blocks]))
        yield blocks[block] * grid.shape[1] + column


def _inversions(values: Array, original: Array) -> Array:
    """Originals that are all but equal are in no order, and neither is NaN."""
    spare = _SUM_ERROR * np.abs(values).max(axis=1, keepdims=True) + FLOAT16_UNDERFLOW
    order = np.argsort(values, axis=1)
    values, lowest, highest = (
        np.take_along_axis(each, order, 1) for each in (values, original - spare, original + spare)
    )
    wrong = np.empty(values.shape, np.bool_)
    above = _exceeded_by_an_earlier_level(values, lowest, highest)
    below = _exceeded_by_an_earlier_level(-values[:, ::-1], -highest[:, ::-1], -lowest[:, ::-1])
    np.put_along_axis(wrong, order, above | below[:, ::-1], 1)
    return wrong


def _exceeded_by_an_earlier_level(values: Array, lowest: Array, highest: Array) -> Array:
    """For rows in the order of `values`, with the range that each one's original lies in."""
    starts_a_level = np.diff(values, axis=1, prepend=np.nan) != 0
    start = np.maximum.accumulate(starts_a_level * np.arange(values.shape[1]), axis=1)
    before = np.take_along_axis(np.fmax.accumulate(lowest, axis=1), start - 1, 1)
    flags: Array = (start > 0) & (before > highest)
    return flags


def wrong_signs(pair: Compared, most: int, workspace: Workspace) -> Array:
    """The flat positions of the changed signs, wherever eight values have more than `most`."""
    values = pair.patch.values
    with workspace:
        product = np.multiply(values, pair.original, out=workspace.take(values.shape, np.float32))
        changed = np.flatnonzero(product < 0)
    spare = _SUM_ERROR * np.abs(values.take(changed)) + FLOAT16_UNDERFLOW
    changed = changed[np.abs(pair.original.take(changed)) > spare]
    eights = changed // 8
    changed = changed[np.bincount(eights)[eights] > most]
    if most and changed.size:
        eights, of_each = np.unique(changed // 8, return_inverse=True)
        given_up = _are_given_up(
            values.reshape(-1, 8)[eights], pair.original.reshape(-1, 8)[eights]
        )
        return changed[~given_up[of_each]]
    return changed


def _are_given_up(values: Array, original: Array) -> Array:
    """Where the one sign that was changed is that of a tiny value which outweighs all the others
    in importance, the fitted scale is tiny and negative, and so all the other signs change.
    """
    is_faint = np.abs(values).sum(axis=1) < np.abs(original).sum(axis=1) / 2
    flags: Array = is_faint & (np.count_nonzero(values * original > 0, axis=1) <= 1)
    return flags
