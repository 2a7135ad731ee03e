"""Reshapes and einops rearrangements of a tensor, as views that copy only what is read."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from einops import EinopsError, array_api

from tensorctl_engine.core.blocks import simplified
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.layout import Box, Layout, Shape, checked_shape
from tensorctl_engine.core.storage import Storage, view_of
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.io.file_storage import Pieces, read_in_parts
from tensorctl_engine.io.tiles import enclosing_box

Run = tuple[int, int]  # the length and the stride of an axis, or of a piece of one

# A read may take this many elements more than twice what it needs, to be one box.
_SPARE_ELEMENTS = 1 << 16


def rearranged(tensor: Tensor, pattern: str, sizes: Sequence[tuple[str, int]] = ()) -> Tensor:
    """`pattern` is in einops' notation, and `sizes` gives the lengths of axes that it names."""
    try:
        return array_api.rearrange(_Viewed(tensor), pattern, **dict(sizes)).tensor
    except (EinopsError, TypeError, ZeroDivisionError) as error:
        cause = str(error).splitlines()[-1].strip()
        raise UsageError(
            f"'{pattern}' does not fit the shape {list(tensor.shape)}: {cause}"
        ) from None


class _Viewed:
    """As much of the array API as einops needs to rearrange. It is its own namespace."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.ndim = tensor, tensor.shape, len(tensor.shape)

    def __array_namespace__(self) -> Any:
        return _Viewed

    def reshape(self, shape: Sequence[int]) -> _Viewed:
        return _Viewed(reshaped(self.tensor, checked_shape(shape)))

    def permute_dims(self, order: Sequence[int]) -> _Viewed:
        return _Viewed(self.tensor.permuted(order))


def reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    """The same elements in C order, in another shape of the same size."""
    if not tensor.size:
        return tensor.view(Layout.dense(shape))
    _, runs = simplified(Layout.dense(tensor.shape), tensor.layout)
    groups = grouped(list(zip(runs.shape, runs.strides, strict=True)), shape)
    if groups is None:
        return Tensor(ReshapedStorage(tensor), Layout.dense(shape), tensor.dtype)
    groups = [group or [(1, 0)] for group in groups]
    if all(len(group) == 1 for group in groups):
        return tensor.view(Layout(shape, tuple([group[0][1] for group in groups]), runs.offset))
    # The cells lie in the order of the storage beneath, so that a sweep still reads long runs.
    order = sorted(range(len(shape)), key=lambda axis: -min(abs(s) for _, s in groups[axis]))
    pieces = [piece for axis in order for piece in groups[axis]]
    lengths, strides = zip(*pieces, strict=True)
    inner = tensor.view(Layout(lengths, strides, runs.offset))
    return Tensor(ReshapedStorage(inner), Layout.dense(shape, order), tensor.dtype)


def grouped(runs: Sequence[Run], shape: Sequence[int]) -> list[list[Run]] | None:
    """For each axis of `shape`, the pieces of `runs` that make it up, if they can be cut so."""
    left = list(reversed(runs))
    groups = []
    for length in shape:
        group = []
        while length > 1:
            run, stride = left.pop()
            taken = min(run, length)
            if max(run, length) % taken:
                return None
            if taken < run:
                left.append((run // taken, stride))
            group.append((taken, stride * (run // taken)))
            length //= taken
        groups.append(group)
    return groups


def prefetch_share(tensor: Tensor, start: int, stop: int, total: int) -> None:
    """Fetch the part of `tensor`'s bytes that `start` to `stop` is of `total`."""
    span, itemsize = tensor.layout.span, tensor.dtype.itemsize
    first, last = (span.start + at * len(span) // max(total, 1) for at in (start, stop))
    tensor.storage.prefetch(first * itemsize, last * itemsize)


class BoxStorage(Storage):
    """Its cells, of `dtype`, come from the elements of `inner` in C order, a box at a time."""

    def __init__(self, inner: Tensor, dtype: DType) -> None:
        self.inner, self.dtype = inner, dtype
        self.place = inner.place
        self.nbytes = inner.size * dtype.itemsize
        self.run_weight = inner.storage.run_weight
        self.sequential = inner.storage.sequential

    @abstractmethod
    def read_box(self, box: Box, dtype: DType, workspace: Workspace) -> Array:
        """The cells for a box of `inner`, in C order. `dtype` is what the reader asked for."""

    def in_pieces(self, whole: DType) -> Storage:
        return Pieces(self, whole)

    def prefetch(self, start: int, stop: int) -> None:
        prefetch_share(self.inner, start, stop, self.nbytes)

    def read(self, layout: Layout, dtype: DType, workspace: Workspace) -> Array:
        if not layout.size:
            return workspace.take(layout.shape, dtype.numpy)
        box, within = enclosing_box(layout, self.inner.shape)
        if self.inner.layout.window(box).size > 2 * layout.size + _SPARE_ELEMENTS:
            return read_in_parts(self, layout, dtype, workspace, 2)
        cells = self.read_box(box, dtype, workspace)
        return view_of(cells.reshape(-1).view("uint8"), within, dtype.numpy)


class ReshapedStorage(BoxStorage):
    """Its cells are the elements of `inner` in C order, for a reshape that strides cannot give."""

    def __init__(self, inner: Tensor) -> None:
        super().__init__(inner, inner.dtype)
        self.reshape_of = inner

    @property
    def decodes(self) -> bool:
        return self.inner.storage.decodes

    def in_pieces(self, whole: DType) -> Storage:
        return self

    def release(self) -> None:
        self.inner.storage.release()

    def read(self, layout: Layout, dtype: DType, workspace: Workspace) -> Array:
        if dtype.itemsize < self.dtype.itemsize:
            return ReshapedStorage(self.inner.split_into(dtype)).read(layout, dtype, workspace)
        return super().read(layout, dtype, workspace)

    def read_box(self, box: Box, dtype: DType, workspace: Workspace) -> Array:
        inner = self.inner if self.decodes else self.inner.view(self.inner.layout, dtype)
        cells = workspace.take(inner.layout.window(box).shape, inner.dtype.numpy)
        with workspace:
            cells[...] = inner.read(box, workspace)
        return cells
