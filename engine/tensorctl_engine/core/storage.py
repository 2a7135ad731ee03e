"""The bytes under a tensor, wherever they are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.layout import Layout
from tensorctl_engine.core.place import CPU, Place
from tensorctl_engine.core.workspace import Array, Workspace


class Storage(ABC):
    place: Place
    nbytes: int
    # How much longer than in memory its runs should be: a weight for `blocks.block_shape`.
    run_weight = 1
    # Whether it is a stream, such as a compressed member, that is cheapest read once from start
    # to end by one thread. Any order still gives the right values.
    sequential = False
    # The address of its first byte, on the host or on a card; None for bytes in a file.
    address: int | None = None
    # How a quantised storage's values are stored: an `Encoding` of the formats layer.
    encoding: Any = None
    # The `Tensor` whose elements, in C order, are this storage's cells, if it only reshapes one.
    reshape_of: Any = None

    @abstractmethod
    def read(self, layout: Layout, dtype: DType, workspace: Workspace) -> Array:
        """Those elements as a host array of any strides, which the caller must not write to.

        The array may be taken from `workspace`.
        """

    def array(self, layout: Layout, dtype: DType) -> Any:
        """A NumPy or CuPy array that shares this memory, for DLPack."""
        raise BufferError(
            f"this tensor is in a file or on a simulated GPU ({self.place}), where nothing else "
            "can address it; share new_tensor(this, place='cpu')"
        )

    @property
    def decodes(self) -> bool:
        """Whether reading may do more than fetch bytes, and so must be told their true dtype."""
        return True

    def in_pieces(self, whole: DType) -> Storage:
        """This storage, for a view that reads its elements of dtype `whole` as narrower ones."""
        return self

    def prefetch(self, start: int, stop: int) -> None:  # noqa: B027
        """Wait until these bytes, which are about to be read, have come from the disk."""

    def release(self) -> None:  # noqa: B027
        """Give back what reading has taken, such as a temporary file. It can be read again."""


class HostStorage(Storage):
    """Bytes that the CPU can address."""

    def __init__(self, buffer: Array, place: Place = CPU) -> None:
        self.buffer = buffer
        self.place = place
        self.nbytes = buffer.nbytes
        self.address = buffer.__array_interface__["data"][0]

    @property
    def decodes(self) -> bool:
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return HostStorage, (self.buffer, self.place)

    def read(self, layout: Layout, dtype: DType, workspace: Workspace) -> Array:
        return self.array(layout, dtype)

    def array(self, layout: Layout, dtype: DType) -> Array:
        return view_of(self.buffer, layout, dtype.numpy)


def view_of(buffer: Array, layout: Layout, dtype: np.dtype[Any]) -> Array:
    """The NumPy view of a byte buffer that `layout` describes. NumPy checks its bounds."""
    if 0 in layout.shape:
        return np.empty(layout.shape, dtype)
    size = dtype.itemsize
    strides = [stride * size for stride in layout.strides]
    return np.ndarray(layout.shape, dtype, buffer, layout.offset * size, strides)
