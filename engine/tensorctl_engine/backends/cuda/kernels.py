"""Launching the two kernels that take whole layouts: the tiled transpose and the summary."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from tensorctl_engine.backends.card import CardBackend
from tensorctl_engine.backends.cuda import source as cuda_source
from tensorctl_engine.backends.summary import Summary
from tensorctl_engine.core.blocks import simplified
from tensorctl_engine.core.layout import MAX_RANK, Layout, unravel
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array

# Along a shorter axis most of a tile would be empty, and the cache already keeps its neighbours.
_SHORTEST_TILED_AXIS = 16
_THREADS, _MOST_BLOCKS = 256, 1056
_LOAD_BYTES = 16
_RECORDS_PER_MERGE = 32


@cache
def _compiled(cupy: Any, program: str) -> Any:
    return cupy.RawModule(code=program)


def _struct(*fields: int) -> Array:
    """A struct of `long long`. CuPy passes an array of one element by value."""
    return np.array(fields, np.int64).view(f"V{8 * len(fields)}")


def _axes(layout: Layout) -> Array:
    unused = [0] * (MAX_RANK - len(layout.shape))
    return _struct(
        len(layout.shape), layout.offset, *layout.shape, *unused, *layout.strides, *unused
    )


def suits_tiles(target: Layout, source: Layout) -> bool:
    """Whether two simplified layouts have different innermost axes, both of them long."""
    read = source.memory_order[-1]
    shorter = min(target.shape[read], target.shape[-1])
    return read != len(target.shape) - 1 and shorter >= _SHORTEST_TILED_AXIS


def transpose(card: CardBackend, target: Tensor, source: Tensor) -> None:
    """A copy between layouts that suit tiles."""
    itemsize, rank = source.dtype.itemsize, len(source.shape)
    side = cuda_source.tile_side(itemsize)
    read, written = source.layout.memory_order[-1], rank - 1
    order = [*(axis for axis in range(written) if axis != read), read, written]
    every_tile = (..., slice(None, None, side), slice(None, None, side))
    corners = [each.layout.permuted(order).sliced(every_tile) for each in (target, source)]
    sides = (_struct(source.shape[a], source.strides[a], target.strides[a]) for a in order[-2:])
    kernel = _compiled(card.xp, cuda_source.transposing(itemsize)).get_function("transpose")
    arguments = (card.memory_of(target), card.memory_of(source), *map(_axes, corners), *sides)
    kernel((corners[0].size,), (32, 8), arguments)


def summarise(card: CardBackend, tensor: Tensor, center: float, scale: float) -> Summary:
    """Of a tensor that has elements."""
    cupy, memory = card.xp, card.memory_of(tensor)
    forwards = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in tensor.strides)
    layout, in_c_order = tensor.layout.sliced(forwards), Layout.dense(tensor.shape).sliced(forwards)
    (cells,), positions = simplified(layout), simplified(layout, in_c_order)[1]
    itemsize, head, loads = tensor.dtype.itemsize, 0, 0
    if cells.contiguous:
        start = memory.data.ptr + cells.offset * itemsize
        head = min(tensor.size, -start % _LOAD_BYTES // itemsize)
        loads = (tensor.size - head) * itemsize // _LOAD_BYTES

    wide = np.dtype(cuda_source.wide_type(tensor.dtype)[0])
    record = np.dtype([("", "i8")] * 4 + [("", wide)] * 2 + [("", "f8")] * 2 + [("", "i8")])
    blocks = min(_MOST_BLOCKS, math.ceil(tensor.nbytes / _LOAD_BYTES / _THREADS))
    count = blocks * _THREADS
    records = cupy.empty(count * record.itemsize, np.uint8)
    module = _compiled(cupy, cuda_source.summarising(tensor.dtype))
    where = (memory, _axes(cells), _axes(positions), tensor.size, head, loads)
    arguments = (records, *where, wide.type(center), np.float64(scale))
    module.get_function("summarise")((blocks,), (_THREADS,), arguments)
    while count > 1:
        kept = math.ceil(count / _RECORDS_PER_MERGE)
        grid = (math.ceil(kept / _THREADS),)
        module.get_function("merge")(grid, (_THREADS,), (records, count, kept))
        count = kept
    *fields, position = records[: record.itemsize].get().view(record).item()
    first = unravel(position, tensor.shape) if position < tensor.size else None
    return Summary._make([*fields, first])
