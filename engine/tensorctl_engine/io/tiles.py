"""One tensor that was saved as several, each of which is a box of it."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import numpy as np

from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.layout import Box, Index, Layout, Shape, ravel, unravel
from tensorctl_engine.core.place import CPU
from tensorctl_engine.core.storage import Storage, view_of
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.io.file_storage import FileStorage, read_in_parts
from tensorctl_engine.io.sources import ByteSource

# A read may take this much more than it was asked for; past that, it is made in parts.
_SPARE_BYTES = 1 << 21


def cover_exactly(boxes: Sequence[Box], shape: Shape) -> bool:
    """Whether each element of `shape` lies in just one box, and no box reaches outside it.

    If so, the volumes add up wherever the boxes' edges are moved to. If not, they do so for
    random places once in 2^59 times. Comparing the boxes in pairs would be quadratic.
    """
    place: dict[tuple[int, int], int] = defaultdict(partial(random.Random(0).getrandbits, 64))

    def volume(box: Box) -> int:
        return prod(place[axis, cut.stop] - place[axis, cut.start] for axis, cut in enumerate(box))

    return sum(map(volume, boxes)) == volume(tuple(slice(0, length) for length in shape))


class TiledStorage(Storage):
    """The cells of a C-ordered tensor that `boxes` cover exactly.

    `open_tile` gives a box's tensor by its number, when it is needed. `tile_bytes` has, if they
    are known before that, the bytes that hold each.
    """

    place = CPU
    decodes = False
    run_weight = FileStorage.run_weight

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        boxes: Sequence[Box],
        open_tile: Callable[[int], Tensor],
        tile_bytes: Sequence[ByteSource] = (),
    ) -> None:
        self.nbytes = prod(shape) * dtype.itemsize
        self._shape = shape
        self._dtype = dtype
        self._starts = np.array([[cut.start for cut in box] for box in boxes], np.int64)
        self._stops = np.array([[cut.stop for cut in box] for box in boxes], np.int64)
        self._open_tile = open_tile
        self._opened: dict[int, Tensor] = {}
        self._tile_bytes = tile_bytes
        for source in tile_bytes:
            source.mark_tensor(0, source.size)

    def read(self, layout: Layout, dtype: DType, workspace: Workspace) -> Array:
        if not layout.size:
            return np.empty(layout.shape, dtype.numpy)
        # A narrower dtype takes each element apart, along one more axis.
        pieces = self._dtype.itemsize // dtype.itemsize
        (*box, taken), inside = enclosing_box(layout, (*self._shape, pieces))
        cells = prod(cut.stop - cut.start for cut in (*box, taken))
        if (cells - layout.size) * dtype.itemsize > _SPARE_BYTES:
            return read_in_parts(self, layout, dtype, workspace, 2)
        low, high = tuple(cut.start for cut in box), tuple(cut.stop for cut in box)
        block = np.ascontiguousarray(self._read_box(low, high, workspace)).reshape(-1)
        wanted = block.view(np.uint8).reshape(-1, pieces, dtype.itemsize)[:, taken]
        return view_of(np.ascontiguousarray(wanted).reshape(-1), inside, dtype.numpy)

    def prefetch(self, start: int, stop: int) -> None:
        """Of each tile, the share of its bytes that these rows are of its own."""
        if not self._tile_bytes or not self._shape or not self.nbytes:
            return
        row_bytes = self.nbytes // self._shape[0]
        firsts, stops = self._starts[:, 0], self._stops[:, 0]
        low = np.maximum(firsts, start / row_bytes) - firsts
        high = np.minimum(stops, stop / row_bytes) - firsts
        for tile in np.flatnonzero(low < high).tolist():
            source, rows = self._tile_bytes[tile], stops[tile] - firsts[tile]
            source.prefetch(
                int(low[tile] / rows * source.size), int(high[tile] / rows * source.size)
            )

    def release(self) -> None:
        opened, self._opened = self._opened, {}
        for tile in list(opened.values()):
            tile.storage.release()

    def _read_box(self, low: Index, high: Index, workspace: Workspace) -> Array:
        first, stop = np.maximum(self._starts, low), np.minimum(self._stops, high)

        def part(tile: int, origin: Array | Index) -> Box:
            starts, stops = first[tile] - origin, stop[tile] - origin
            return tuple(map(slice, starts.tolist(), stops.tolist()))

        # Values are only moved, so they go as integers, for which ml_dtypes need not be imported.
        carrier = self._dtype.bits if self._dtype.from_ml_dtypes else self._dtype

        def read_part(tile: int) -> Array:
            opened = self._opened
            tensor = opened.get(tile) or opened.setdefault(tile, self._open_tile(tile))
            if not tensor.storage.decodes:
                tensor = tensor.view(tensor.layout, carrier)
            return tensor.read(part(tile, self._starts[tile]), workspace).view(carrier.numpy)

        touched = np.flatnonzero((first < stop).all(axis=1)).tolist()
        if len(touched) == 1:
            return read_part(touched[0])
        block = workspace.take(np.subtract(high, low).tolist(), carrier.numpy)
        for tile in touched:
            with workspace:
                block[part(tile, low)] = read_part(tile)
        return block


def enclosing_box(layout: Layout, shape: Shape, alignment: int = 1) -> tuple[Box, Layout]:
    """A box that holds these cells of a C-ordered tensor, and their layout in a copy of it.

    Along the last axis, it takes whole runs of `alignment` cells.
    """
    moving = [abs(s) if n > 1 else 0 for n, s in zip(layout.shape, layout.strides, strict=True)]
    steps = [unravel(stride, shape) for stride in moving]
    first = unravel(layout.span.start, shape)
    box, carry = [], 0
    for axis in reversed(range(len(shape))):
        reach = sum((n - 1) * step[axis] for n, step in zip(layout.shape, steps, strict=True))
        last = first[axis] + reach + carry
        carry = last // shape[axis]
        # An axis that the indices run over the end of is taken whole, which keeps them linear.
        start, stop = (0, shape[axis]) if carry else (first[axis], last + 1)
        box.append(slice(start - start % alignment, min(shape[axis], stop + -stop % alignment)))
        alignment = 1
    box.reverse()
    lengths = [cut.stop - cut.start for cut in box]
    strides = [
        ravel(step, lengths) * (-1 if stride < 0 else 1)
        for step, stride in zip(steps, layout.strides, strict=True)
    ]
    start = ravel([at - cut.start for at, cut in zip(first, box, strict=True)], lengths)
    within = Layout(layout.shape, tuple(strides)).rebased()
    return tuple(box), within._replace(offset=within.offset + start)
