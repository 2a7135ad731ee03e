"""Copying one block between host layouts, in a way that suits NumPy's inner loop."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import numpy as np

from tensorctl_engine.core.layout import Shape, inverse
from tensorctl_engine.core.workspace import CACHE_LINE, FRESH, Array, Workspace, outer_first

# NumPy spends about 10 ns on each run of the destination's innermost axis, however short.
_SHORT_RUN = 12
_SMALL_BLOCK = 1 << 12
# Reading at a stride that is a multiple of this keeps evicting the same few cache sets.
_CONFLICTING_STRIDE = 512


def copy_block(target: Array, source: Array, workspace: Workspace = FRESH) -> None:
    """`target[...] = source`, for arrays of one shape that do not overlap."""
    if target.size < _SMALL_BLOCK or (target.flags.c_contiguous and source.flags.c_contiguous):
        np.copyto(target, source, casting="unsafe")
        return
    target, source = _merged(target, source)
    short_axes = 0
    while target.shape[-1 - short_axes] < _SHORT_RUN and short_axes + 1 < target.ndim:
        short_axes += 1
    tail = target.shape[target.ndim - short_axes :]
    if prod(tail) > 4 * _SHORT_RUN:
        _gather(target, source, workspace)
        return
    source = off_conflicting_strides(source, source.ndim - 1 - short_axes, workspace)
    for index in np.ndindex(tail) if tail else [()]:
        np.copyto(target[(..., *index)], source[(..., *index)], casting="unsafe")


def packed(block: Array, workspace: Workspace, order: Sequence[int] | None = None) -> Array:
    """The block with its axes in `order` and no gaps: itself if it is so, or else a copy."""
    arranged = block if order is None else block.transpose(order)
    if arranged.flags.c_contiguous:
        return arranged
    dense = workspace.take(arranged.shape, block.dtype)
    with workspace:
        copy_block(dense, arranged, workspace)
    return dense


def _merged(target: Array, source: Array) -> Sequence[Array]:
    """Both arrays in the target's memory order, with the axes that they agree on joined."""
    order = outer_first(target)
    pair = [target.transpose(order), source.transpose(order)]
    return np.nditer(pair, op_flags=[["readwrite"], ["readonly"]], order="C").itviews


def off_conflicting_strides(source: Array, axis: int, workspace: Workspace) -> Array:
    """The same values, in a padded copy where reading along `axis` would thrash the cache."""
    stride, width = source.strides[axis], source.size // source.shape[axis]
    if not stride or stride % _CONFLICTING_STRIDE or width * source.itemsize < CACHE_LINE:
        return source
    order = [axis, *(other for other in outer_first(source) if other != axis)]
    rows = source.transpose(order)
    padded = workspace.take((len(rows), width + CACHE_LINE // source.itemsize), source.dtype)
    staged = padded[:, :width].reshape(rows.shape)
    np.copyto(staged, rows)
    return staged.transpose(inverse(order))


def _gather(target: Array, source: Array, workspace: Workspace) -> None:
    """Where every axis is short, permute by a table of positions."""
    order = outer_first(source)
    flat = np.ascontiguousarray(source.transpose(order)).reshape(-1)
    positions = _positions(tuple(source.shape[axis] for axis in order), tuple(inverse(order)))
    gathered = flat.take(positions, out=workspace.take(flat.shape, flat.dtype), mode="wrap")
    np.copyto(target, gathered.reshape(target.shape), casting="unsafe")


@lru_cache(maxsize=2)
def _positions(shape: Shape, order: tuple[int, ...]) -> Array:
    return np.arange(prod(shape)).reshape(shape).transpose(order).reshape(-1)
