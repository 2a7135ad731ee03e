"""Summarising host memory: a block, a stack of small tensors, or a whole tensor."""

from __future__ import annotations

import math
import sys
from functools import reduce

import numpy as np

from tensorctl_engine.backends.host.norms import row_sums
from tensorctl_engine.backends.host.numerics import widen
from tensorctl_engine.backends.host.rows import Rows, sweep_rows
from tensorctl_engine.backends.summary import Summary
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.layout import in_tensor, unravel
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace


def summarise_on_host(tensor: Tensor, center: float, scale: float) -> Summary:
    """`center` and `scale` are those of the sums: see `Summary`."""

    def summarise_blocks(blocks: Rows, workspace: Workspace) -> Summary:
        total = Summary()
        for region, (row,) in blocks:
            stack = region.shaped(row)[np.newaxis]
            (found,) = summarise_stack(stack, tensor.dtype, workspace, center, scale)
            if found.first_nonfinite is not None:
                first = in_tensor(found.first_nonfinite, region.box)
                found = found._replace(first_nonfinite=first)
            total = total.merged(found)
        return total

    return reduce(Summary.merged, sweep_rows([tensor], summarise_blocks, "reading"), Summary())


@np.errstate(all="ignore")
def summarise_stack(
    stack: Array, dtype: DType, workspace: Workspace, center: float = 0, scale: float = 1.0
) -> list[Summary]:
    """One for each index of the first axis. The stack has elements, and no gaps.

    It holds `dtype` as that is stored. `center` and `scale` are those of the sums: see `Summary`.
    """
    values = widen(stack, dtype, workspace)
    rows = magnitudes(values.ravel("K").reshape(len(stack), -1))
    lows, highs = rows.min(axis=1).tolist(), rows.max(axis=1).tolist()
    if len(stack) == 1 and not (math.isfinite(lows[0]) and math.isfinite(highs[0])):
        return [_without_nonfinite(values[0, ...], workspace, center, scale)]
    is_zero = np.equal(rows, 0, out=workspace.take(rows.shape, np.bool_))
    wide = terms(rows, center, scale, workspace)
    totals, squares = row_sums(wide).tolist(), row_sums(wide, wide).tolist()
    summaries = []
    for at, (low, high) in enumerate(zip(lows, highs, strict=True)):
        if math.isfinite(low) and math.isfinite(high):
            summary = Summary(
                finite=rows.shape[1],
                zeros=int(np.count_nonzero(is_zero[at])),
                low=low,
                high=high,
                total=totals[at],
                squares=squares[at],
            )
        else:
            summary = _without_nonfinite(values[at, ...], workspace, center, scale)
        summaries.append(summary)
    return summaries


def _without_nonfinite(values: Array, workspace: Workspace, center: float, scale: float) -> Summary:
    is_finite = np.isfinite(values)
    kept = values.ravel("K").take(np.flatnonzero(is_finite.ravel("K")))
    if kept.dtype.kind == "c":
        kept = np.minimum(magnitudes(kept), sys.float_info.max)
    found = Summary()
    if kept.size:
        with workspace:
            dtype = DType.parse(kept.dtype)
            (found,) = summarise_stack(kept[np.newaxis], dtype, workspace, center, scale)
    if kept.size == values.size:
        return found
    nan = int(np.count_nonzero(np.isnan(values)))
    first = unravel(int(is_finite.argmin()), values.shape)
    return found._replace(nan=nan, inf=values.size - kept.size - nan, first_nonfinite=first)


def magnitudes(values: Array) -> Array:
    """The moduli of complex values, in float64. Real values are left as they are."""
    return np.abs(values.astype(np.complex128, copy=False)) if values.dtype.kind == "c" else values


def terms(values: Array, center: float, scale: float, workspace: Workspace) -> Array:
    """`(values - center) * scale` in float64, which may be `values` itself."""
    if values.dtype == np.float64 and not center and scale == 1:
        return values
    result = workspace.take(values.shape, np.float64)
    if center and values.dtype.kind != "f":
        pivot = values.dtype.type(center)
        distance = np.maximum(values, pivot) - np.minimum(values, pivot)
        np.copyto(result, distance.view(f"u{values.itemsize}"))
        result *= np.where(values < pivot, -scale, scale)
        return result
    np.copyto(result, values)
    if scale != 1:
        result *= scale
    if center:
        result -= center * scale
    return result
