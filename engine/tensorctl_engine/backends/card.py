"""What real and simulated cards share: staged transfers, and reductions in two passes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from math import prod

import numpy as np

from tensorctl_engine.backends.base import Backend, Fold, PlacedArray
from tensorctl_engine.backends.host.rearrange import copy_block
from tensorctl_engine.core.blocks import memory_boxes
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.layout import Box, Layout
from tensorctl_engine.core.place import PINNED, Place
from tensorctl_engine.core.storage import HostStorage, Storage
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.runtime import trace
from tensorctl_engine.runtime.sweep import for_each_box

# A transfer holds one chunk for each thread: on the host, and on the card if it rearranges.
STAGING_BYTES = 4 << 20
# A card is kept busy only by many outputs, so a reduction with fewer gets partial ones first.
ENOUGH_OUTPUTS = 1 << 15


class CardStorage(Storage):
    """Memory that the host reaches only through its backend's dense transfers."""

    run_weight = 256

    def __init__(self, backend: CardBackend, memory: PlacedArray, address: int) -> None:
        self.backend = backend
        self.memory = memory  # flat bytes; only the backend touches them
        self.place = backend.place
        self.nbytes = memory.size
        self.address = address

    def read(self, layout: Layout, dtype: DType, workspace: Workspace) -> Array:
        buffer = HostStorage(workspace.take((layout.size * dtype.itemsize,), np.uint8))
        on_host = Tensor(buffer, Layout.dense(layout.shape, layout.memory_order), dtype)
        self.backend.receive(on_host, Tensor(self, layout, dtype))
        return on_host.read()


class CardBackend(Backend):
    @abstractmethod
    def staging_buffer(self, nbytes: int) -> Array:
        """Flat host bytes that the card reaches at full speed, for this thread's use."""

    @abstractmethod
    def upload(self, target: Tensor, source: Array) -> None:
        """Copy flat host bytes into a contiguous tensor, and wait until they are there."""

    @abstractmethod
    def download(self, target: Array, source: Tensor) -> None:
        """Copy a contiguous tensor into flat host bytes, and wait until they are there."""

    @abstractmethod
    def fold_once(self, tensor: Tensor, axes: tuple[int, ...], fold: Fold) -> PlacedArray:
        """`fold`, as a single kernel."""

    def memory_of(self, tensor: Tensor) -> PlacedArray:
        storage = tensor.storage
        if not isinstance(storage, CardStorage) or storage.place != self.place:
            raise RuntimeError(f"{self.place} was handed memory that is on {storage.place}")
        return storage.memory

    def dense_bytes_of(self, tensor: Tensor) -> PlacedArray:
        if not tensor.contiguous:
            raise RuntimeError(f"only dense bytes enter or leave {self.place}, not {tensor}")
        start = tensor.offset * tensor.dtype.itemsize
        return self.memory_of(tensor)[start : start + tensor.nbytes]

    def send(self, target: Tensor, source: Tensor) -> list[str]:
        """From the host to this card: in the source's memory order, then rearranged here."""
        target, source = _in_memory_order_of(source, target)

        def send_chunk(box: Box, workspace: Workspace) -> None:
            block, window = source.read(box, workspace), target.window(box)
            staged = self._itself_or_staging(block, source.place)
            if staged is not block:
                copy_block(staged, block, workspace)
            landing = self._itself_or_scratch(window)
            self.upload(landing, staged.reshape(-1).view(np.uint8))
            if landing is not window:
                self.copy(window, landing)
            trace.transferred(source.place, self.place, block.nbytes)

        _in_chunks(source, send_chunk)
        return [
            *[f"gather on {source.place}"] * (not source.contiguous),
            f"upload {source.place} to {self.place}",
            *[f"rearrange on {self.place}"] * (not target.contiguous),
        ]

    def receive(self, target: Tensor, source: Tensor) -> list[str]:
        """From this card to the host: rearranged here into the target's memory order, then sent."""
        source, target = _in_memory_order_of(target, source)

        def receive_chunk(box: Box, workspace: Workspace) -> None:
            block = target.storage.array(target.layout.window(box), target.dtype)
            staged = self._itself_or_staging(block, target.place)
            window = source.window(box)
            dense = self._itself_or_scratch(window)
            if dense is not window:
                self.copy(dense, window)
            self.download(staged.reshape(-1).view(np.uint8), dense)
            if staged is not block:
                copy_block(block, staged, workspace)
            trace.transferred(self.place, target.place, block.nbytes)

        _in_chunks(source, receive_chunk)
        return [
            *[f"rearrange on {self.place}"] * (not source.contiguous),
            f"download {self.place} to {target.place}",
            *[f"scatter on {target.place}"] * (not target.contiguous),
        ]

    def _itself_or_scratch(self, chunk: Tensor) -> Tensor:
        """A contiguous tensor of the chunk's shape. Scratch memory is left out of the trace."""
        if chunk.contiguous:
            return chunk
        return Tensor(self.allocate(chunk.nbytes), Layout.dense(chunk.shape), chunk.dtype)

    def _itself_or_staging(self, block: Array, place: Place) -> Array:
        """A dense host array of the block's shape, which the card reaches at full speed."""
        if place == PINNED and block.flags.c_contiguous:
            return block
        return self.staging_buffer(block.nbytes).view(block.dtype).reshape(block.shape)

    def fold(self, tensor: Tensor, axes: tuple[int, ...], fold: Fold) -> PlacedArray:
        """The innermost reduced axes are kept for a second pass, so that reads stay coalesced."""
        shape = tensor.shape
        outputs = prod(length for axis, length in enumerate(shape) if axis not in axes)
        if outputs >= ENOUGH_OUTPUTS or tensor.size <= 2 * ENOUGH_OUTPUTS:
            return self.fold_once(tensor, axes, fold)
        first_pass = list(axes)
        while outputs * shape[first_pass[-1]] <= ENOUGH_OUTPUTS:
            outputs *= shape[first_pass.pop()]
        axis, lanes = first_pass[-1], ENOUGH_OUTPUTS // outputs
        center, origin = (
            None if array is None else self.xp.expand_dims(array, axis)
            for array in (fold.center, fold.origin)
        )
        lane_fold = fold._replace(center=center, origin=origin)
        second_pass = (*(a for a in axes if a <= axis), *(a + 1 for a in axes if a >= axis))
        totals = []
        for part in _split_axis(tensor.layout, axis, lanes):
            partial = self.fold_once(tensor.view(part), tuple(first_pass), lane_fold)
            totals.append(self.merge(partial, second_pass, fold))
        return self.merge(self.xp.concatenate(totals, axis=axis), (axis,), fold).squeeze(axis)

    def merge(self, partials: PlacedArray, axes: tuple[int, ...], fold: Fold) -> PlacedArray:
        return getattr(partials, fold.combiner)(axis=axes, keepdims=True)


def _split_axis(layout: Layout, axis: int, lanes: int) -> list[Layout]:
    """`axis` as (rows, lanes), and what is left over as one shorter row."""
    shape, strides, offset = layout
    rows, left = divmod(shape[axis], lanes)
    strides = (*strides[:axis], strides[axis] * lanes, *strides[axis:])
    parts = [((rows, lanes), offset), ((1, left), offset + rows * strides[axis])]
    return [
        Layout((*shape[:axis], *split, *shape[axis + 1 :]), strides, start)
        for split, start in parts
        if 0 not in split
    ]


def _in_memory_order_of(on_host: Tensor, on_card: Tensor) -> tuple[Tensor, Tensor]:
    order = on_host.layout.memory_order
    return on_card.permuted(order), on_host.permuted(order)


def _in_chunks(tensor: Tensor, move: Callable[[Box, Workspace], None]) -> None:
    """In C order. Each thread moves one chunk at a time, through buffers of its own."""
    chunks = memory_boxes(Layout.dense(tensor.shape), STAGING_BYTES // tensor.dtype.itemsize)
    for_each_box(tensor, chunks, move, "transferring")
