"""A storage whose bytes stay in their file, and are read a block at a time."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from math import lcm

import numpy as np

from tensorctl_engine.core.blocks import memory_boxes
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.layout import Layout, Shape
from tensorctl_engine.core.named_layouts import cells_of
from tensorctl_engine.core.place import CPU
from tensorctl_engine.core.storage import Storage, view_of
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import FRESH, Array, Workspace
from tensorctl_engine.io.sources import ByteSource

# Reading across a gap this small is cheaper than another system call.
_CHEAP_GAP_BYTES = 4096
# Gaps may swell a read to this size; past it, the read is made in parts.
_MAX_GAPPED_BYTES = 1 << 22


class FileStorage(Storage):
    """`nbytes` of a source from byte `start` on. Reads give the values, in native byte order."""

    place = CPU
    run_weight = ByteSource.run_weight

    def __init__(
        self, source: ByteSource, start: int, nbytes: int, *, swapped: bool = False
    ) -> None:
        self.source = source
        self.start = start
        self.nbytes = nbytes
        self.swapped = swapped
        self.sequential = source.sequential
        self.run_weight = source.run_weight
        source.mark_tensor(start, start + nbytes)

    def read(self, layout: Layout, dtype: DType, workspace: Workspace) -> Array:
        if not layout.size:
            return np.empty(layout.shape, dtype.numpy)
        size = dtype.itemsize
        if layout.contiguous:
            block = workspace.take(layout.shape, dtype.numpy)
            self._fill(block.reshape(-1).view(np.uint8), [layout.offset], block.nbytes, dtype)
            return block
        runs, run_cells, gathered = _plan_runs(layout, _CHEAP_GAP_BYTES // size)
        nbytes = runs.size * run_cells * size
        if nbytes > max(_MAX_GAPPED_BYTES, layout.size * size):
            return read_in_parts(self, layout, dtype, workspace, -(-nbytes // _MAX_GAPPED_BYTES))
        buffer = workspace.take((nbytes,), np.uint8)
        self._fill(buffer, cells_of(runs), run_cells * size, dtype)
        return view_of(buffer, gathered, dtype.numpy)

    def read_cells(self, cells: list[int], dtype: DType) -> Array:
        """Single elements, with a read for each."""
        values = np.empty(len(cells), dtype.numpy)
        self._fill(values.view(np.uint8), cells, dtype.itemsize, dtype)
        return values

    def prefetch(self, start: int, stop: int) -> None:
        self.source.prefetch(self.start + start, self.start + stop)

    def release(self) -> None:
        self.source.release()

    def _fill(self, buffer: Array, first_cells: list[int], run_bytes: int, dtype: DType) -> None:
        start, size = self.start, dtype.itemsize
        self.source.read_runs([start + cell * size for cell in first_cells], run_bytes, buffer.data)
        self.decode(buffer, dtype)

    def decode(self, buffer: Array, dtype: DType) -> None:
        """Turn stored bytes into values, in place."""
        if self.swapped:
            words = buffer.view(dtype.real.bits.numpy)
            np.copyto(words, words.view(words.dtype.newbyteorder()))

    @property
    def decodes(self) -> bool:
        return self.swapped

    def in_pieces(self, whole: DType) -> Storage:
        return Pieces(self, whole) if self.decodes else self


class Pieces(Storage):
    """Only whole elements can be decoded, so these are read first and cut up afterwards."""

    place = CPU

    def __init__(self, storage: Storage, whole: DType) -> None:
        self._storage = storage
        self._whole = whole
        self.nbytes = storage.nbytes
        self.run_weight = storage.run_weight
        self.sequential = storage.sequential

    def read(self, layout: Layout, dtype: DType, workspace: Workspace) -> Array:
        span, count = layout.span, self._whole.itemsize // dtype.itemsize
        if len(span) * dtype.itemsize > max(_MAX_GAPPED_BYTES, layout.size * dtype.itemsize):
            return read_in_parts(self, layout, dtype, workspace, 2)
        first, stop = span.start // count, -(-span.stop // count)
        elements = self._storage.read(Layout((stop - first,), (1,), first), self._whole, workspace)
        moved = layout._replace(offset=layout.offset - first * count)
        return view_of(elements.view(np.uint8), moved, dtype.numpy)

    def prefetch(self, start: int, stop: int) -> None:
        self._storage.prefetch(start, stop)

    def release(self) -> None:
        self._storage.release()


def read_in_parts(
    storage: Storage, layout: Layout, dtype: DType, workspace: Workspace, parts: int
) -> Array:
    buffer = workspace.take((layout.size * dtype.itemsize,), np.uint8)
    values = view_of(buffer, Layout.dense(layout.shape, layout.memory_order), dtype.numpy)
    for box in memory_boxes(layout, max(1, layout.size // parts)):
        with workspace:
            values[box] = storage.read(layout.window(box), dtype, workspace)
    return values


def _plan_runs(layout: Layout, cheap_gap: int) -> tuple[Layout, int, Layout]:
    """Where each run starts, the cells in a run, and the layout once the runs lie end to end."""
    run_cells = 1
    outer: list[int] = []
    for axis in reversed(layout.memory_order):
        length, step = layout.shape[axis], abs(layout.strides[axis])
        if length > 1 and step:
            if outer or step - run_cells > cheap_gap:
                outer.append(axis)
            else:
                run_cells += (length - 1) * step
    strides = list(layout.strides)
    packed = run_cells
    for axis in outer:
        strides[axis] = packed if strides[axis] > 0 else -packed
        packed *= layout.shape[axis]
    runs = layout.permuted(outer[::-1])
    runs = Layout(runs.shape, tuple(map(abs, runs.strides)), layout.span.start)
    return runs, run_cells, Layout(layout.shape, tuple(strides)).rebased()


def little_endian_tensor(
    source: ByteSource, start: int, shape: Shape, dtype: DType, bits: int = 8
) -> Tensor:
    """Elements in C order from byte `start` on. With `bits` under 8, they are packed."""
    layout = Layout.dense(shape)
    if bits < 8:
        storage = packed_storage(source, start, layout.size, bits, signed=dtype.kind == "int")
    else:
        nbytes = layout.size * dtype.itemsize
        storage = FileStorage(source, start, nbytes, swapped=sys.byteorder == "big")
    return Tensor(storage, layout, dtype)


def packed_storage(
    source: ByteSource, start: int, count: int, bits: int, *, signed: bool = False
) -> FileStorage:
    """`count` elements of under 8 bits, stored from the lowest bit up, and read as a byte each."""
    return FileStorage(_Unpacked(source, start, count, bits, signed), 0, count)


def unpacked(packed: Array, bits: int, workspace: Workspace) -> Array:
    """Each row of bytes as the numbers in it, from the lowest bit up. It must end with a number."""
    groups = packed.reshape(-1, lcm(bits, 8) // 8)
    numbers = workspace.take((len(groups), lcm(bits, 8) // bits), np.uint8)
    number = workspace.take((len(groups),), np.uint8)
    for place in range(numbers.shape[1]):
        byte, shift = divmod(place * bits, 8)
        np.right_shift(groups[:, byte], shift, out=number)
        if shift + bits > 8:
            number |= groups[:, byte + 1] << (8 - shift)
        np.bitwise_and(number, 2**bits - 1, out=numbers[:, place])
    return numbers.reshape(len(packed), -1)


class _Unpacked(ByteSource):
    def __init__(self, source: ByteSource, start: int, count: int, bits: int, signed: bool) -> None:
        self.name = source.name
        self.size = count
        self.sequential = source.sequential
        self.source = source
        self._start = start
        self._bits = bits
        self._signed = signed
        source.mark_tensor(start, start + -(-count * bits // 8))

    def read_runs(self, offsets: Sequence[int], length: int, target: memoryview) -> None:
        bits = self._bits
        # A group is the fewest whole bytes that hold whole elements.
        width = lcm(bits, 8) // 8
        group = 8 * width // bits
        first, skipped = np.divmod(np.array(offsets), group)
        packed = np.zeros((len(offsets), (length // group + 2) * width), np.uint8)
        for run, at, skip in zip(packed, first.tolist(), skipped.tolist(), strict=True):
            count = -(-(skip + length) * bits // 8)
            self.source.read_runs([self._start + at * width], count, run[:count].data)
        elements = unpacked(packed, bits, FRESH)
        if self._signed:
            elements ^= 1 << (bits - 1)
            elements -= 1 << (bits - 1)
        runs = np.frombuffer(target, np.uint8).reshape(len(offsets), length)
        for skip in set(skipped.tolist()):
            rows = slice(None) if len(offsets) == 1 else skipped == skip
            runs[rows] = elements[rows, skip : skip + length]

    def release(self) -> None:
        self.source.release()
