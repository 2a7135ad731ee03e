"""What a place must be able to do. The operations are planned on shapes, and run through this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

from tensorctl_engine.backends.summary import Summary
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.layout import Layout
from tensorctl_engine.core.place import Place
from tensorctl_engine.core.storage import Storage
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.runtime import trace

# An array of the backend's own `xp`, on its place.
PlacedArray = Any

FoldKind = Literal["sum", "squares", "wrapping_sum", "min", "max", "nonfinite", "nan"]


class Fold(NamedTuple):
    """One pass over the elements.

    `sum` and `squares` add up, in float64, `(x - origin) * scale - center * scale` or its square.
    `wrapping_sum` adds integers modulo 2^64, as int64. `nonfinite` and `nan` count, as int64, and
    alone take complex elements. `min` and `max` propagate NaN.
    """

    kind: FoldKind
    scale: float = 1.0
    # These two have the result's shape. `origin` is for 64-bit integers: it has their dtype, is
    # no larger than any of them, and is subtracted exactly.
    center: PlacedArray | None = None
    origin: PlacedArray | None = None

    @property
    def combiner(self) -> str:
        """The name of the array method that merges partial results."""
        return self.kind if self.kind in ("min", "max") else "sum"


class Description(NamedTuple):
    name: str
    free_bytes: int
    total_bytes: int


class Backend(ABC):
    xp: Any  # NumPy or CuPy

    def __init__(self, place: Place) -> None:
        self.place = place

    def empty(self, layout: Layout, dtype: DType) -> Tensor:
        """A tensor of uninitialised values, in new storage that is just large enough."""
        nbytes = layout.span.stop * dtype.itemsize
        storage = self.allocate(nbytes)
        trace.allocated(self.place, nbytes)
        return Tensor(storage, layout, dtype)

    def chunk_elements(self, arrays: int) -> int:
        """How many values to take at a time, for work that holds that many float64 arrays."""
        return 1 << 17  # a cache's worth

    def active(self) -> AbstractContextManager[Any]:
        """The context in which this thread may compute on this backend's arrays."""
        return nullcontext()

    @abstractmethod
    def describe(self) -> Description: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Storage: ...

    @abstractmethod
    def fill(self, target: Tensor, value: Array) -> None:
        """Set every element to the bits of a 0-d host array of the target's dtype."""

    @abstractmethod
    def copy(self, target: Tensor, source: Tensor) -> None:
        """Copy bits between two layouts of one shape and dtype that do not overlap."""

    @abstractmethod
    def count_unequal(self, tensor: Tensor, other: Tensor | Array) -> int:
        """How many elements differ in any bit from another tensor's, or from a 0-d host array."""

    @abstractmethod
    def fold(self, tensor: Tensor, axes: tuple[int, ...], fold: Fold) -> PlacedArray:
        """Reduce a non-empty tensor whose axes are in memory order, keeping `axes` at size 1."""

    @abstractmethod
    def summarise(self, tensor: Tensor, center: float = 0, scale: float = 1.0) -> Summary:
        """One pass over all the elements of a tensor of any layout, which may be empty."""

    @abstractmethod
    def store(self, target: Tensor, values: PlacedArray) -> None:
        """Write real values of the target's shape, rounding once where the target is a float."""
