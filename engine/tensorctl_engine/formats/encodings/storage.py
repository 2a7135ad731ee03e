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
from tensorctl_engine.io.tiles import enclosing_box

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
        (rows, columns), inside = self._rectangle(layout)
        with np.errstate(all="ignore"):  # a damaged scale gives NaN, which is a finding
            return self.encoding.decode(rows, columns, workspace), inside

    def _fits_a_patch(self, layout: Layout) -> bool:
        if len(layout.span) + 2 * self.encoding.columns <= _LARGEST_PATCH:  # so do its whole rows
            return True
        (rows, columns), _ = self._rectangle(layout)
        return bool((rows.stop - rows.start) * (columns.stop - columns.start) <= _LARGEST_PATCH)

    def _rectangle(self, layout: Layout) -> tuple[Box, Layout]:
        encoding = self.encoding
        return enclosing_box(layout, (encoding.rows, encoding.columns), encoding.alignment)

    def in_pieces(self, whole: DType) -> Storage:
        return Pieces(self, whole)

    def prefetch(self, start: int, stop: int) -> None:
        """That share of each part, which is the right one unless it is stored transposed."""
        for part in self.encoding.parts:
            part.prefetch(start * part.nbytes // self.nbytes, stop * part.nbytes // self.nbytes)

    def release(self) -> None:
        for part in self.encoding.parts:
            part.release()
