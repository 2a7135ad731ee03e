"""Planning a reduction: its axes, its empty cases, and the chunks of outputs that it works on."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from tensorctl_engine.backends import backend_for
from tensorctl_engine.core.blocks import block_shape, boxes, simplified
from tensorctl_engine.core.errors import UsageError, choose
from tensorctl_engine.core.layout import Box, Layout, checked_axes
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import FRESH, Workspace
from tensorctl_engine.ops.fills import fill_constant
from tensorctl_engine.ops.reductions import REDUCTIONS, Passes, Reduction
from tensorctl_engine.runtime import parallel
from tensorctl_engine.runtime.checksums import checksums_deferred
from tensorctl_engine.runtime.sweep import for_each_box


@checksums_deferred()
def reduce(
    tensor: Tensor,
    op: str = "mean",
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
) -> Tensor:
    """A dense tensor on the same place. `axis=None` reduces every axis, and `()` none."""
    name = choose(op, REDUCTIONS, "reduction")
    reduction = REDUCTIONS[name]
    rank = len(tensor.shape)
    axes = tuple(range(rank)) if axis is None else checked_axes(axis, rank)
    dtype = reduction.result_dtype(tensor.dtype)
    nothing = any(tensor.shape[axis] == 0 for axis in axes)
    if nothing and reduction.of_nothing is None:
        raise UsageError(
            f"the {name} of no elements has no value: shape {list(tensor.shape)} is empty along "
            f"the axes {sorted(axes)}; reduce over an axis that is not empty"
        )
    kept_shape = [1 if axis in axes else length for axis, length in enumerate(tensor.shape)]
    result = backend_for(tensor.place).empty(Layout.dense(kept_shape), dtype)
    if nothing or (reduction.counts_floats and not tensor.dtype.inexact):
        fill_constant(result.split_into(dtype.real), reduction.of_nothing or 0)
    elif result.size:
        _compute(result, tensor, reduction)
    if keepdims:
        return result
    return result.view(Layout.dense([n for axis, n in enumerate(kept_shape) if axis not in axes]))


def _compute(result: Tensor, tensor: Tensor, reduction: Reduction) -> None:
    backend = backend_for(tensor.place)
    # Seen with a stride of 0 along the reduced axes, the result pairs off with the input.
    steps = tuple(
        step if n > 1 else 0 for n, step in zip(result.shape, result.strides, strict=True)
    )
    source, spread = simplified(tensor.layout, Layout(tensor.shape, steps))
    axes = tuple(axis for axis, step in enumerate(spread.strides) if step == 0)
    outputs = spread._replace(
        shape=tuple(1 if a in axes else n for a, n in enumerate(spread.shape))
    )
    chunk = block_shape(
        [source._replace(shape=outputs.shape), outputs],
        backend.chunk_elements(reduction.arrays * (2 if tensor.dtype.kind == "complex" else 1)),
        [tensor.storage.run_weight, 1],
    )

    def reduce_chunk(box: Box, workspace: Workspace = FRESH) -> None:
        target = result.view(
            outputs.window(tuple([slice(0, 1) if a in axes else cut for a, cut in enumerate(box)]))
        )
        if target.dtype.kind == "complex":
            target = target.split_into(target.dtype.real)
        with backend.active(), np.errstate(all="ignore"):
            values = reduction.compute(Passes(backend, tensor.view(source.window(box)), axes))
            backend.store(target, values)

    inputs = tuple(source.shape[a] if a in axes else length for a, length in enumerate(chunk))
    cuts = boxes(source.shape, inputs)
    if result.size >= 4 * parallel.worker_count() * prod(chunk):
        for_each_box(tensor.view(source), cuts, reduce_chunk, "reducing")
    else:
        # Too few chunks to share out, so the threads work inside each one.
        for box in cuts:
            reduce_chunk(box)
