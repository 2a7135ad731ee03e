"""One pass of a reduction on the host, a cache-sized block at a time."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from tensorctl_engine.backends.base import Fold
from tensorctl_engine.backends.host.numerics import for_widening, widen
from tensorctl_engine.backends.host.rearrange import copy_block, packed
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.layout import Box, inverse
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.runtime.sweep import Blocks, sweep

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
# Below this length, NumPy's cost for each inner loop is more than that of transposing the block.
_SHORT_RUN = 64
_SHORT_RUN_FOR_EINSUM = 16
# At this length that cost no longer shows.
_LONG_RUN = 1024


def fold_on_host(tensor: Tensor, axes: tuple[int, ...], fold: Fold) -> Array:
    ufunc = _UFUNCS[fold.combiner]
    shape = [1 if axis in axes else length for axis, length in enumerate(tensor.shape)]

    def fold_blocks(blocks: Blocks, workspace: Workspace) -> Array:
        total = None
        with np.errstate(all="ignore"):
            for box, (block,) in blocks:
                outputs = tuple([slice(None) if at in axes else cut for at, cut in enumerate(box)])
                partial = _fold_block(workspace, block, tensor.dtype, axes, fold, outputs)
                if total is None and list(partial.shape) == shape:
                    total = partial
                    continue
                if total is None:
                    total = np.full(shape, _identity(ufunc, partial.dtype), partial.dtype)
                ufunc(total[outputs], partial, out=total[outputs])
        assert total is not None
        return total

    totals = sweep([for_widening(tensor)], fold_blocks, label="reducing")
    result = next(totals)
    with np.errstate(all="ignore"):
        for total in totals:
            ufunc(result, total, out=result)
    return result


def _identity(ufunc: np.ufunc, dtype: np.dtype[Any]) -> float:
    if ufunc is np.add:
        return 0
    if dtype.kind == "f":
        return np.inf if ufunc is np.minimum else -np.inf
    return np.iinfo(dtype).max if ufunc is np.minimum else np.iinfo(dtype).min


def _fold_block(
    workspace: Workspace, block: Array, dtype: DType, axes: Sequence[int], fold: Fold, outputs: Box
) -> Array:
    """A fresh array of this block's part of the result."""
    values = widen(packed(block, workspace), dtype, workspace)
    if fold.kind in ("min", "max"):
        return _collapse(workspace, _UFUNCS[fold.kind], values, axes, values.dtype)
    if fold.kind in ("nonfinite", "nan"):
        flags = workspace.take(values.shape, np.bool_)
        if fold.kind == "nan":
            np.isnan(values, out=flags)
        else:
            np.logical_not(np.isfinite(values, out=flags), out=flags)
        if not flags.any():
            return np.zeros([1 if at in axes else n for at, n in enumerate(flags.shape)], np.int64)
        values = flags.view(np.uint8)
    if fold.kind not in ("sum", "squares"):
        # A block of bytes cannot overflow 32 bits, in which NumPy adds twice as fast.
        accumulator = np.int32 if values.itemsize == 1 else np.int64
        return _collapse(workspace, np.add, values, axes, accumulator).astype(np.int64, copy=False)
    if fold.kind == "sum" and fold.scale == 1 and fold.center is None and fold.origin is None:
        return _collapse(workspace, np.add, values, axes, np.float64)
    return _sum_terms(workspace, values, axes, fold, outputs)


def _sum_terms(
    workspace: Workspace, values: Array, axes: Sequence[int], fold: Fold, outputs: Box
) -> Array:
    order = list(range(values.ndim))
    if values.shape[-1] < _SHORT_RUN:
        order.append(order.pop(int(np.argmax(values.shape))))
    values = values.transpose(order)
    if fold.origin is not None:
        origin = fold.origin[outputs].transpose(order)
        shifted = workspace.take(values.shape, values.dtype)
        values = np.subtract(values, origin, out=shifted, order="C").view(np.uint64)
    terms = workspace.take(values.shape, np.float64)
    copy_block(terms, values, workspace)
    if fold.scale != 1:
        terms *= fold.scale
    if fold.center is not None:
        terms -= fold.center[outputs].transpose(order) * fold.scale
    if fold.kind == "squares":
        np.square(terms, out=terms)
    moved = sorted(order.index(axis) for axis in axes)
    return _collapse(workspace, np.add, terms, moved, np.float64).transpose(inverse(order))


def _collapse(
    workspace: Workspace, ufunc: np.ufunc, values: Array, axes: Sequence[int], dtype: Any
) -> Array:
    """Reduce a C-ordered block, outermost axis first, so that the long loops come first."""
    shape = list(values.shape)
    long_axes = [axis for axis in axes if shape[axis] > 1]
    if not long_axes:
        return values.astype(dtype)
    for axis in long_axes:
        values = values.reshape(prod(shape[:axis]), shape[axis], -1)
        values = _reduce_middle(workspace, ufunc, values, dtype)
        shape[axis] = 1
    return values.reshape(shape)


def _reduce_middle(workspace: Workspace, ufunc: np.ufunc, values: Array, dtype: Any) -> Array:
    """From (outer, length, inner) to (outer, inner)."""
    if 1 < values.shape[2] <= _LONG_RUN // 4 and values[0].size >= 8 * _LONG_RUN:
        values = _fewer_rows(ufunc, values, dtype)
    outer, length, inner = values.shape
    run = inner if inner > 1 else length
    result: Array
    if run >= _SHORT_RUN_FOR_EINSUM and ufunc is np.add and values.itemsize < 8:
        # Faster than `add.reduce`, whose pairwise order only float64 values need.
        result = np.einsum("ijk->ik", values, dtype=dtype)
    elif run >= _SHORT_RUN or max(outer, length) < _SHORT_RUN:
        result = ufunc.reduce(values, axis=1, dtype=dtype)
    elif length >= _SHORT_RUN:
        result = ufunc.reduce(_turned(workspace, values, (0, 2, 1), dtype), axis=2, dtype=dtype)
    else:
        result = ufunc.reduce(_turned(workspace, values, (1, 2, 0), dtype), axis=0, dtype=dtype).T
        if inner > 1:
            copy_block(dense := np.empty((outer, inner), dtype), result, workspace)
            result = dense
    return result


def _fewer_rows(ufunc: np.ufunc, values: Array, dtype: Any) -> Array:
    """Reduce the middle axis part of the way, with many of its short rows taken as one."""
    outer, length, inner = values.shape
    joined = _LONG_RUN // inner
    whole = length - length % joined
    folded = ufunc.reduce(values[:, :whole].reshape(outer, -1, joined * inner), axis=1, dtype=dtype)
    parts = folded.reshape(outer, joined, inner), values[:, whole:]
    return np.concatenate(parts, axis=1, dtype=dtype, casting="unsafe")


def _turned(workspace: Workspace, values: Array, order: Sequence[int], dtype: Any) -> Array:
    arranged = values.transpose(order)
    turned = workspace.take(arranged.shape, dtype)
    np.copyto(turned, arranged, casting="unsafe")
    return turned
