"""The storage under every quantised tensor: float32 cells, decoded as they are read."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorctl_engine.core.blocks import BLOCK_ELEMENTS, memory_boxes
from tensorctl_engine.core.dtypes import FLOAT32, DType
from tensorctl_engine.core.layout import Box, Layout
from tensorctl_engine.core.place import CPU
from tensorctl_engine.core.storage import Storage, view_of
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.formats.encodings.encoding import Encoding, Patch
from tensorctl_engine.io.file_storage import FileStorage, Pieces

_LARGEST_PATCH = 2 * BLOCK_ELEMENTS


def decoded_tensor(encoding: Encoding) -> Tensor:
    return Tensor(DecodingStorage(encoding), Layout.dense(encoding.shape), FLOAT32)


def encoding_of(tensor: Tensor) -> Encoding | None:
    return tensor.storage.encoding if isinstance(tensor.storage, DecodingStorage) else None


class DecodingStorage(Storage):
    """Its cells are the encoding's matrix in C order."""

    place = CPU
    run_weight = FileStorage.run_weight

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self.nbytes = encoding.rows * encoding.columns * FLOAT32.itemsize
        self.sequential = any(part.sequential for part in encoding.parts)

    def read(self, layout: Layout, dtype: DType, workspace: Workspace) -> Array:
        if not layout.size:
            return np.empty(layout.shape, dtype.numpy)
        if self._fits_a_patch(layout):
            patch, inside = self.patch(layout, workspace)
            return view_of(patch.values, inside, dtype.numpy)
        values = workspace.take(layout.shape, dtype.numpy)
        for box in self.patch_boxes(layout, tuple([slice(0, length) for length in layout.shape])):
            with workspace:
                values[box] = self.read(layout.window(box), dtype, workspace)
        return values

    def patch_boxes(self, layout: Layout, box: Box) -> Iterator[Box]:
        """Cut a box of a view into boxes of which each lies in one patch of a bounded size."""
        if self._fits_a_patch(window := layout.window(box)):
            yield box
            return
        for inner in memory_boxes(window, min(BLOCK_ELEMENTS, window.size // 2)):
            cuts = zip(box, inner, strict=True)
            part = tuple([slice(a.start + b.start, a.start + b.stop) for a, b in cuts])
            yield from self.patch_boxes(layout, part)

    def patch(self, layout: Layout, workspace: Workspace) -> tuple[Patch, Layout]:
        """The patch around a view, and the view's layout in the patch's values."""
        rows, columns, inside = self._rectangle(layout)
        with np.errstate(all="ignore"):  # a damaged scale gives NaN, which is a finding
            return self.encoding.decode(rows, columns, workspace), inside

    def _fits_a_patch(self, layout: Layout) -> bool:
        rows, columns, _ = self._rectangle(layout)
        return bool((rows.stop - rows.start) * (columns.stop - columns.start) <= _LARGEST_PATCH)

    def _rectangle(self, layout: Layout) -> tuple[slice, slice, Layout]:
        width, alignment = self.encoding.columns, self.encoding.alignment
        span = layout.span
        rows = slice(span.start // width, (span.stop - 1) // width + 1)
        # Each stride is some whole rows and some columns, both of the stride's own sign.
        across = [abs(step) % width * (1 if step > 0 else -1) for step in layout.strides]
        in_row = Layout(layout.shape, tuple(across), layout.offset % width).span
        if in_row.start < 0 or in_row.stop > width:  # it runs on from one row into the next
            return rows, slice(0, width), layout._replace(offset=layout.offset - rows.start * width)
        left = in_row.start - in_row.start % alignment
        right = min(width, in_row.stop + -in_row.stop % alignment)
        pairs = zip(layout.strides, across, strict=True)
        strides = tuple([(step - part) // width * (right - left) + part for step, part in pairs])
        row, column = divmod(layout.offset, width)
        offset = (row - rows.start) * (right - left) + column - left
        return rows, slice(left, right), Layout(layout.shape, strides, offset)

    def in_pieces(self, whole: DType) -> Storage:
        return Pieces(self, whole)

    def prefetch(self, start: int, stop: int) -> None:
        """That share of each part, which is the right one unless it is stored transposed."""
        for part in self.encoding.parts:
            part.prefetch(start * part.nbytes // self.nbytes, stop * part.nbytes // self.nbytes)

    def release(self) -> None:
        for part in self.encoding.parts:
            part.release()
