"""The `gpu:N` and `gpu_pinned` places, through CuPy. All planning is in `card.py`."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tensorctl_engine.backends.base import Description, Fold, PlacedArray
from tensorctl_engine.backends.card import CardBackend, CardStorage
from tensorctl_engine.backends.cuda import source as cuda_source
from tensorctl_engine.backends.cuda.driver import load_cupy
from tensorctl_engine.backends.host.backend import HostBackend, check_free_memory
from tensorctl_engine.backends.host.summarise import summarise_on_host
from tensorctl_engine.backends.summary import Summary
from tensorctl_engine.core.dtypes import FLOAT64, DType
from tensorctl_engine.core.errors import OutOfMemoryError
from tensorctl_engine.core.layout import Layout
from tensorctl_engine.core.place import Place
from tensorctl_engine.core.storage import HostStorage, Storage
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.runtime.machine import host_memory


def _pinned_bytes(nbytes: int) -> Array:
    """From CuPy's pool of pinned memory, so that asking again for a staging buffer is cheap."""
    import cupyx

    buffer: Array = cupyx.empty_pinned((nbytes,), np.uint8)
    return buffer


class PinnedBackend(HostBackend):
    """Page-locked host memory, on which the CPU computes."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        load_cupy(place)

    def describe(self) -> Description:
        return Description("page-locked host memory", *host_memory())

    def allocate(self, nbytes: int) -> Storage:
        check_free_memory(nbytes, self.place)
        return HostStorage(_pinned_bytes(nbytes), self.place)


class CudaStorage(CardStorage):
    def array(self, layout: Layout, dtype: DType) -> PlacedArray:
        size = dtype.itemsize
        start = self.memory.data + (layout.offset * size if layout.size else 0)
        strides = tuple(stride * size for stride in layout.strides)
        with self.backend.active():
            return self.backend.xp.ndarray(layout.shape, dtype.numpy, start, strides)


class CudaBackend(CardBackend):
    chunk_elements = 1 << 26

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.xp = load_cupy(place)
        self._kernels: dict[object, Any] = {}

    def active(self) -> AbstractContextManager[Any]:
        device: AbstractContextManager[Any] = self.xp.cuda.Device(self.place.number)
        return device

    def describe(self) -> Description:
        runtime = self.xp.cuda.runtime
        with self.active():
            name = runtime.getDeviceProperties(self.place.number)["name"].decode()
            return Description(name, *runtime.memGetInfo())

    def allocate(self, nbytes: int) -> Storage:
        try:
            with self.active():
                memory = self.xp.empty((nbytes,), np.uint8)
        except self.xp.cuda.memory.OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"{self.place} cannot allocate {nbytes:,} bytes: "
                f"{self.describe().free_bytes:,} are free; use a smaller tensor"
            ) from error
        return CudaStorage(self, memory, memory.data.ptr)

    def share(self, producer: Any) -> Tensor:
        """A tensor over the memory of a DLPack producer on this card."""
        with self.active():
            array = self.xp.from_dlpack(producer)
            dtype = DType.parse(array.dtype)
            strides = tuple(stride // dtype.itemsize for stride in array.strides)
            layout = Layout(array.shape, strides).rebased()
            start = array.data + -layout.offset * dtype.itemsize
            memory = self.xp.ndarray((len(layout.span) * dtype.itemsize,), np.uint8, start)
            self._wait()
        return Tensor(CudaStorage(self, memory, start.ptr), layout, dtype)

    def staging_buffer(self, nbytes: int) -> Array:
        with self.active():
            return _pinned_bytes(nbytes)

    def upload(self, target: Tensor, source: Array) -> None:
        with self.active():
            stream = self.xp.cuda.Stream.ptds
            self.dense_bytes_of(target).set(source, stream=stream)
            stream.synchronize()

    def download(self, target: Array, source: Tensor) -> None:
        with self.active():
            stream = self.xp.cuda.Stream.ptds
            self.dense_bytes_of(source).get(stream=stream, out=target)
            stream.synchronize()

    def fill(self, target: Tensor, value: Array) -> None:
        with self.active():
            for words, bits in zip(self._words(target), self._words(value), strict=True):
                words.fill(bits)
            self._wait()

    def copy(self, target: Tensor, source: Tensor) -> None:
        with self.active():
            for into, words in zip(self._words(target), self._words(source), strict=True):
                self.xp.copyto(into, words)
            self._wait()

    def count_unequal(self, tensor: Tensor, other: Tensor | Array) -> int:
        with self.active():
            flags = list(map(self.xp.not_equal, self._words(tensor), self._words(other)))
            return int((flags[0] if len(flags) == 1 else flags[0] | flags[1]).sum())

    def fold_once(self, tensor: Tensor, axes: tuple[int, ...], fold: Fold) -> PlacedArray:
        return self._fold_parts(self._parts(tensor), tensor.dtype.real, axes, fold)

    def merge(self, partials: PlacedArray, axes: tuple[int, ...], fold: Fold) -> PlacedArray:
        if fold.combiner == "sum":
            return super().merge(partials, axes, fold)
        # CuPy's own min of infinities has been known to give the largest finite number.
        return self._fold_parts([partials], DType.parse(partials.dtype), axes, Fold(fold.kind))

    def _fold_parts(
        self, parts: list[PlacedArray], dtype: DType, axes: tuple[int, ...], fold: Fold
    ) -> PlacedArray:
        imag = parts[-1] if fold.kind in ("nonfinite", "nan") else None
        optional = (array for array in (imag, fold.center, fold.origin) if array is not None)
        centered, shifted = fold.center is not None, fold.origin is not None
        source = cuda_source.folding(dtype, fold.kind, centered=centered, shifted=shifted)
        kernel = self._kernel(self.xp.ReductionKernel, source)
        with self.active():
            return kernel(parts[0], np.float64(fold.scale), *optional, axis=axes, keepdims=True)

    def summarise(self, tensor: Tensor, center: float = 0, scale: float = 1.0) -> Summary:
        return summarise_on_host(tensor, center, scale)

    def store(self, target: Tensor, values: PlacedArray) -> None:
        (into,) = self._parts(target)
        with self.active():
            if target.dtype.inexact and target.dtype != FLOAT64:
                source = cuda_source.narrowing(target.dtype)
                wide = values.astype(np.float64, copy=False)
                self._kernel(self.xp.ElementwiseKernel, source)(wide, into)
            else:
                self.xp.copyto(into, values, casting="unsafe")
            self._wait()

    def _kernel(self, build: Any, source: Any) -> Any:
        if source not in self._kernels:
            self._kernels[source] = build(**source._asdict())
        return self._kernels[source]

    def _lanes(self, tensor: Tensor, lane: DType) -> list[PlacedArray]:
        """One CuPy view for each `lane`-sized piece of an element."""
        self.memory_of(tensor)
        pieces = tensor.split_into(lane).layout
        layouts = [pieces.sliced((..., at)) for at in range(pieces.shape[-1])]
        return [tensor.storage.array(layout, lane) for layout in layouts]

    def _words(self, operand: Tensor | Array) -> list[Any]:
        if isinstance(operand, Tensor):
            return self._lanes(operand, operand.dtype.bits)
        return list(operand.reshape(1).view(f"u{min(operand.itemsize, 8)}"))

    def _parts(self, tensor: Tensor) -> list[PlacedArray]:
        return self._lanes(tensor, cuda_source.carrier(tensor.dtype.real))

    def _wait(self) -> None:
        """Other threads and streams may use the result as soon as the step returns."""
        self.xp.cuda.get_current_stream().synchronize()
