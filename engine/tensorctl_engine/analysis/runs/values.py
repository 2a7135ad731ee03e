"""Reading a run's tensors in bounded memory, and lazy views that change their values."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorctl_engine.analysis.rules.views import ReshapedStorage
from tensorctl_engine.core.blocks import BLOCK_ELEMENTS, block_shape, boxes
from tensorctl_engine.core.dtypes import BOOL, FLOAT32, DType
from tensorctl_engine.core.layout import Layout
from tensorctl_engine.core.storage import Storage
from tensorctl_engine.core.tensor import Tensor, share_array
from tensorctl_engine.core.tolerance import MASKED_BELOW
from tensorctl_engine.core.workspace import Array, Workspace, borrowed_workspace
from tensorctl_engine.formats.run_facts import Quantizer


def flat_blocks(tensor: Tensor) -> Iterator[Array]:
    """The elements in C order, in pieces. Each piece is valid until the next is asked for."""
    for box in boxes(tensor.shape, block_shape([Layout.dense(tensor.shape)], BLOCK_ELEMENTS)):
        with borrowed_workspace() as workspace:
            yield tensor.read(box, workspace).reshape(-1)


def gathered(tensor: Tensor, positions: Array) -> Array:
    """The elements at these positions in C order, as `plain` gives them."""
    found, start = np.empty(positions.shape, tensor.dtype.numpy), 0
    for block in flat_blocks(tensor):
        if block.size == tensor.size:
            found = block[positions]
        else:
            inside = (start <= positions) & (positions < start + block.size)
            found[inside] = block[positions[inside] - start]
        start += block.size
    return plain(found)


def plain(values: Array) -> Array:
    """As float64, with 0 for NaN, infinity and a mask's fill, which would drown the rest."""
    with np.errstate(invalid="ignore"):
        wide = values.real.astype(np.float64)
    return np.where((wide > MASKED_BELOW) & (wide < 1e100), wide, 0.0)


def dequantized(codes: Tensor, quantizer: Quantizer) -> Tensor:
    return Tensor(_Dequantized(codes, quantizer), Layout.dense(codes.shape), FLOAT32)


def zeroed_outside(tensor: Tensor, visible: Array) -> Tensor:
    """`tensor` with 0 wherever `visible`, which broadcasts to it, is false."""
    return Tensor(_Zeroed(tensor, visible), Layout.dense(tensor.shape), tensor.dtype)


class _Dequantized(Storage):
    def __init__(self, codes: Tensor, quantizer: Quantizer) -> None:
        self._codes, self._dtype, self._quantizer = ReshapedStorage(codes), codes.dtype, quantizer
        self.place, self.nbytes = codes.place, codes.size * FLOAT32.itemsize

    def read(self, layout: Layout, dtype: DType, workspace: Workspace) -> Array:
        values = self._codes.read(layout, self._dtype, workspace).astype(np.float32)
        values -= self._quantizer.zero_point
        values *= self._quantizer.scale
        return values


class _Zeroed(Storage):
    def __init__(self, tensor: Tensor, visible: Array) -> None:
        self._values = ReshapedStorage(tensor)
        self._visible = ReshapedStorage(share_array(np.broadcast_to(visible, tensor.shape)))
        self.place, self.nbytes = tensor.place, tensor.nbytes

    def read(self, layout: Layout, dtype: DType, workspace: Workspace) -> Array:
        values = self._values.read(layout, dtype, workspace)
        visible = self._visible.read(layout, BOOL, workspace)
        return np.where(visible, values, np.zeros((), values.dtype))
