"""The storage under every quantised tensor: float32 cells, decoded as they are read."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorctl_engine.core.blocks import BLOCK_ELEMENTS, memory_boxes
from tensorctl_engine.core.dtypes import FLOAT32, DType
from tensorctl_engine.core.layout import Box, Layout, Shape
from tensorctl_engine.core.place import CPU
from tensorctl_engine.core.storage import Storage, view_of
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.formats.encodings.encoding import Encoding, Patch
from tensorctl_engine.io.file_storage import FileStorage, Pieces
from tensorctl_engine.io.tiles import enclosing_box

_LARGEST_PATCH = 2 * BLOCK_ELEMENTS


def decoded_tensor(encoding: Encoding, shape: Shape | None = None) -> Tensor:
    """`shape` is the weight's, where the encoding groups its elements in another of that size."""
    layout = Layout.dense(encoding.shape if shape is None else shape)
    return Tensor(DecodingStorage(encoding), layout, FLOAT32)


class DecodingStorage(Storage):
    """Its cells are the encoding's matrix in C order."""

    encoding: Encoding
    place = CPU
    run_weight = FileStorage.run_weight

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self.nbytes = encoding.rows * encoding.columns * FLOAT32.itemsize
        self.sequential = any(part.sequential for part in encoding.parts)

    def read(self, layout: Layout, dtype: DType, workspace: Workspace) -> Array:
        if not layout.size:
            return np.empty(layout.shape, dtype.numpy)
        if _fits_a_patch(self.encoding, layout):
            patch, inside = patch_around(self.encoding, layout, workspace)
            return view_of(patch.values, inside, dtype.numpy)
        values = workspace.take(layout.shape, dtype.numpy)
        whole = tuple([slice(0, length) for length in layout.shape])
        for box in patch_boxes(self.encoding, layout, whole):
            with workspace:
                values[box] = self.read(layout.window(box), dtype, workspace)
        return values

    def in_pieces(self, whole: DType) -> Storage:
        return Pieces(self, whole)

    def prefetch(self, start: int, stop: int) -> None:
        """That share of each part, which is the right one unless it is stored transposed."""
        for part in self.encoding.parts:
            part.prefetch(start * part.nbytes // self.nbytes, stop * part.nbytes // self.nbytes)

    def release(self) -> None:
        for part in self.encoding.parts:
            part.release()


def patch_boxes(encoding: Encoding, layout: Layout, box: Box) -> Iterator[Box]:
    """Cut a box of a view of the encoding's cells, so that each part lies in a bounded patch."""
    if _fits_a_patch(encoding, window := layout.window(box)):
        yield box
        return
    for inner in memory_boxes(window, min(BLOCK_ELEMENTS, window.size // 2)):
        cuts = zip(box, inner, strict=True)
        part = tuple([slice(a.start + b.start, a.start + b.stop) for a, b in cuts])
        yield from patch_boxes(encoding, layout, part)


def patch_around(encoding: Encoding, layout: Layout, workspace: Workspace) -> tuple[Patch, Layout]:
    """The decoded patch around a view of the encoding's cells, and the view's layout in it."""
    (rows, columns), inside = _rectangle(encoding, layout)
    with np.errstate(all="ignore"):  # a damaged scale gives NaN, which is a finding
        return encoding.decode(rows, columns, workspace), inside


def _fits_a_patch(encoding: Encoding, layout: Layout) -> bool:
    if len(layout.span) + 2 * encoding.columns <= _LARGEST_PATCH:  # so do its whole rows
        return True
    (rows, columns), _ = _rectangle(encoding, layout)
    return bool((rows.stop - rows.start) * (columns.stop - columns.start) <= _LARGEST_PATCH)


def _rectangle(encoding: Encoding, layout: Layout) -> tuple[Box, Layout]:
    return enclosing_box(layout, (encoding.rows, encoding.columns), encoding.alignment)
