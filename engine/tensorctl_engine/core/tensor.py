"""A tensor: a storage, a layout within it, and a dtype."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorctl_engine.core.blocks import memory_boxes, simplified
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.errors import LimitError, UsageError
from tensorctl_engine.core.layout import Box, Layout, Shape, checked_shape
from tensorctl_engine.core.place import CPU, Place
from tensorctl_engine.core.storage import HostStorage, Storage
from tensorctl_engine.core.workspace import FRESH, Array, Workspace, borrowed_workspace

# A view that repeats its storage costs time without costing memory or file size.
MAX_REPEATED_ELEMENTS = 1 << 32


class Tensor:
    __slots__ = ("dtype", "layout", "storage")

    def __init__(self, storage: Storage, layout: Layout, dtype: DType) -> None:
        # CuPy checks no bounds, so every view is checked here.
        span, cells = layout.span, storage.nbytes // dtype.itemsize
        if span.start < 0 or span.stop > cells:
            raise UsageError(
                f"a view of cells {span.start} to {span.stop - 1} lies outside "
                f"its storage of {cells} {dtype} elements"
            )
        if layout.size > max(cells, MAX_REPEATED_ELEMENTS):
            raise LimitError(
                f"a view that repeats {cells} stored elements to make {layout.size} "
                "is past the limit of 2^32"
            )
        self.storage = storage
        self.layout = layout
        self.dtype = dtype

    @property
    def place(self) -> Place:
        return self.storage.place

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return self.layout.strides

    @property
    def offset(self) -> int:
        """In elements."""
        return self.layout.offset

    @property
    def contiguous(self) -> bool:
        return self.layout.contiguous

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def view(self, layout: Layout, dtype: DType | None = None) -> Tensor:
        """Other cells of the same storage, or the same cells as another dtype."""
        return Tensor(self.storage, layout, dtype or self.dtype)

    def window(self, box: Box) -> Tensor:
        return self.view(self.layout.window(box))

    def flat_span(self) -> Tensor:
        """Every cell from the lowest element to the highest, gaps included, as one axis."""
        span = self.layout.span
        return self.view(Layout((len(span),), (1,), span.start))

    def permuted(self, order: Sequence[int]) -> Tensor:
        return self.view(self.layout.permuted(order))

    def split_into(self, part: DType) -> Tensor:
        """Each element as several of a narrower dtype, along a new last axis."""
        count = self.dtype.itemsize // part.itemsize
        strides = (*(stride * count for stride in self.strides), 1)
        layout = Layout((*self.shape, count), strides, self.offset * count)
        return Tensor(self.storage.in_pieces(self.dtype), layout, part)

    def __getitem__(self, key: Any) -> Tensor:
        return self.view(self.layout.sliced(key))

    # Without this, Python would iterate by indexing until an error.
    __iter__ = None

    def read(self, box: Box | None = None, workspace: Workspace = FRESH) -> Array:
        """A block, or all, of the values on the host, on the terms of `Storage.read`."""
        layout = self.layout if box is None else self.layout.window(box)
        return self.storage.read(layout, self.dtype, workspace)

    def numpy(self) -> Array:
        """A fresh C-ordered NumPy array of the values."""
        values = np.empty(self.shape, self.dtype.numpy)
        for box in memory_boxes(self.layout, 1 << 22):
            with borrowed_workspace() as workspace:
                values[box] = self.read(box, workspace)
        return values

    def tolist(self) -> Any:
        values = self.numpy()
        return (values.astype(np.float64) if self.dtype.from_ml_dtypes else values).tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.storage.array(self.layout, self.dtype).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.storage.array(self.layout, self.dtype).__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.place != CPU:
            raise TypeError(
                f"only cpu tensors can be pickled, and this one is on {self.place}; "
                "pickle new_tensor(this, place='cpu')"
            )
        cells = self.flat_span().numpy().view(np.uint8)
        return Tensor, (HostStorage(cells), self.layout.rebased(), self.dtype)

    def __repr__(self) -> str:
        return (
            f"Tensor({self.dtype}, shape={self.shape}, strides={self.strides}, "
            f"offset={self.offset}, place={self.place})"
        )


def elementwise(*tensors: Tensor) -> list[Tensor]:
    """Views that pair the same elements over as few axes as can be, in the first one's order."""
    layouts = simplified(*(tensor.layout for tensor in tensors))
    return [tensor.view(layout) for tensor, layout in zip(tensors, layouts, strict=True)]


_dtype_of = cache(DType.parse)  # NumPy takes microseconds to name a dtype


def can_share(array: Array) -> bool:
    """Whether a layout can describe the array's own memory."""
    return array.dtype.isnative and not any(stride % array.itemsize for stride in array.strides)


def share_array(array: Array, place: Place = CPU) -> Tensor:
    """A tensor over a NumPy array's own memory, or over a copy where no layout can describe it."""
    dtype = _dtype_of(array.dtype)
    if not can_share(array):
        array = array.astype(dtype.numpy, order="C")
    shape = checked_shape(array.shape)
    if array.flags.c_contiguous:
        return Tensor(
            HostStorage(array.reshape(-1).view(np.uint8), place), Layout.dense(shape), dtype
        )
    layout = Layout(shape, tuple(stride // dtype.itemsize for stride in array.strides)).rebased()
    ascending = array[tuple(slice(None, None, -1 if step < 0 else 1) for step in array.strides)]
    first_byte = ascending[..., np.newaxis].view(np.uint8)
    cells = as_strided(first_byte, (len(layout.span) * dtype.itemsize,), (1,))
    return Tensor(HostStorage(cells, place), layout, dtype)
