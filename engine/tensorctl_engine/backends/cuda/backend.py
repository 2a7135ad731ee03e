"""The `gpu:N` and `gpu_pinned` places, through CuPy. Transfers are planned in `card.py`."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import numpy as np

from tensorctl_engine.backends.base import Description, Fold, PlacedArray
from tensorctl_engine.backends.card import STAGING_BYTES, CardBackend, CardStorage
from tensorctl_engine.backends.cuda import kernels
from tensorctl_engine.backends.cuda import source as cuda_source
from tensorctl_engine.backends.cuda.driver import (
    clear_errors,
    first_line,
    load_cupy,
    on_card,
    require_kernels,
)
from tensorctl_engine.backends.host.backend import HostBackend, check_free_memory
from tensorctl_engine.backends.summary import Summary
from tensorctl_engine.core.dtypes import FLOAT64, DType
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.layout import Layout, checked_shape
from tensorctl_engine.core.place import Place
from tensorctl_engine.core.storage import HostStorage, Storage
from tensorctl_engine.core.tensor import Tensor, elementwise
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.runtime.machine import host_memory

# What an operation may hold on a card, beside its inputs and results.
SCRATCH_BYTES = 64 << 20


def _locking(cupy: Any, place: Place, nbytes: int) -> AbstractContextManager[None]:
    fix = "free some host memory, or raise the limit on locked memory (ulimit -l)"
    return clear_errors(cupy, place, lambda: f"cannot page-lock {nbytes:,} host bytes; {fix}")


class PinnedBackend(HostBackend):
    """Page-locked host memory, on which the CPU computes. Only allocating it needs CuPy."""

    def describe(self) -> Description:
        return Description("page-locked host memory", *host_memory())

    def allocate(self, nbytes: int) -> Storage:
        """Not from CuPy's pool, which rounds up to a power of two and never gives back."""
        cupy = load_cupy(self.place)
        check_free_memory(nbytes, self.place)
        with _locking(cupy, self.place, nbytes):
            memory = cupy.cuda.PinnedMemory(max(nbytes, 1), cupy.cuda.runtime.hostAllocPortable)
        buffer = np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, nbytes)
        return HostStorage(buffer, self.place)


class CudaStorage(CardStorage):
    backend: CudaBackend

    def array(self, layout: Layout, dtype: DType) -> PlacedArray:
        if dtype.inexact and dtype.itemsize == 1:
            raise BufferError(
                f"CuPy cannot pass {dtype} through DLPack; "
                "share new_tensor(this, dtype='bfloat16', place=this.place), which is exact"
            )
        # CuPy would export a negative stride as one near 2^62.
        forwards = layout._replace(strides=tuple(map(abs, layout.strides)))
        if forwards.span != layout.span:
            raise BufferError(
                f"a negative stride cannot leave a GPU through DLPack, and this tensor's are "
                f"{list(layout.strides)}; share contiguous(this)"
            )
        with self.backend.step():
            return _view(self.backend.xp, self.memory, forwards, dtype)


def _view(cupy: Any, memory: PlacedArray, layout: Layout, dtype: DType) -> PlacedArray:
    size = dtype.itemsize
    start = memory.data + (layout.offset * size if layout.size else 0)
    strides = tuple(stride * size for stride in layout.strides)
    return cupy.ndarray(layout.shape, dtype.numpy, start, strides)


@cache
def _kernel(build: Any, source: Any) -> Any:
    return build(**source._asdict())


class CudaBackend(CardBackend):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.xp = load_cupy(place)
        require_kernels(self.xp, place)
        self._computing = threading.RLock()

    def chunk_elements(self, arrays: int) -> int:
        return SCRATCH_BYTES // 8 // arrays

    @contextmanager
    def _current(self, wanted: str = "scratch memory") -> Iterator[None]:
        def out_of_memory() -> str:
            free = self.describe().free_bytes
            return f"cannot allocate {wanted}: {free:,} bytes are free; use a smaller tensor"

        with clear_errors(self.xp, self.place, out_of_memory), on_card(self.xp, self.place):
            yield

    @contextmanager
    def active(self) -> Iterator[None]:
        """One thread at a time, so that scratch memory does not grow with the number of cores.

        It is a step, since the pool hands out memory that another stream may have yet to write.
        """
        with self._computing, self.step():
            yield

    @contextmanager
    def step(self) -> Iterator[None]:
        """Work that starts after all that was queued on the card, and is done at the end.

        Waiting for the current stream would not do: the caller's is not current in our threads,
        and CuPy does not know another framework's.
        """
        with self._current():
            self.xp.cuda.runtime.deviceSynchronize()
            yield
            self.xp.cuda.get_current_stream().synchronize()

    def describe(self) -> Description:
        runtime = self.xp.cuda.runtime
        with self._current():
            name = runtime.getDeviceProperties(self.place.number)["name"].decode()
            return Description(name, *runtime.memGetInfo())

    def allocate(self, nbytes: int) -> Storage:
        with self._current(f"{nbytes:,} bytes"):
            memory = self.xp.empty((nbytes,), np.uint8)
        return CudaStorage(self, memory, memory.data.ptr)

    def share(self, producer: Any) -> Tensor:
        """A tensor over the memory of a DLPack producer on this card."""
        with self.step():
            try:
                array = self.xp.from_dlpack(producer)
            except (BufferError, TypeError) as error:
                if isinstance(error, BufferError) and "dtype" not in str(error):
                    raise
                raise UsageError(
                    f"this dtype cannot reach CuPy through DLPack ({first_line(error)}); "
                    "convert it to bfloat16, or view it as uint8"
                ) from error
            dtype = DType.parse(array.dtype)
            # CuPy's strides count bytes, and its export rounds them down to whole elements.
            own = producer if isinstance(producer, self.xp.ndarray) else array
            steps = [step for n, step in zip(own.shape, own.strides, strict=True) if n > 1]
            if math.gcd(array.data.ptr, *steps) % dtype.itemsize:
                raise UsageError(
                    f"not every element of this {dtype} tensor starts at a multiple of "
                    f"{dtype.itemsize} bytes, so the GPU cannot load them; share a copy"
                )
            strides = tuple(stride // dtype.itemsize for stride in array.strides)
            layout = Layout(checked_shape(array.shape), strides).rebased()
            start = array.data + -layout.offset * dtype.itemsize
            memory = self.xp.ndarray((len(layout.span) * dtype.itemsize,), np.uint8, start)
        return Tensor(CudaStorage(self, memory, start.ptr), layout, dtype)

    def staging_buffer(self, nbytes: int) -> Array:
        """All of one size, so that CuPy's pool keeps no more than one for each thread."""
        with self._current(), _locking(self.xp, self.place, STAGING_BYTES):
            return np.frombuffer(self.xp.cuda.alloc_pinned_memory(STAGING_BYTES), np.uint8, nbytes)

    def upload(self, target: Tensor, source: Array) -> None:
        with self.step():
            self.dense_bytes_of(target).set(source)

    def download(self, target: Array, source: Tensor) -> None:
        with self.step():
            self.dense_bytes_of(source).get(out=target)

    def fill(self, target: Tensor, value: Array) -> None:
        (target,) = elementwise(target)
        with self.step():
            for words, bits in zip(self._words(target), self._words(value), strict=True):
                words.fill(bits)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target, source = elementwise(target, source)
        with self.step():
            if kernels.suits_tiles(target.layout, source.layout):
                kernels.transpose(self, target, source)
            else:
                for into, words in zip(self._words(target), self._words(source), strict=True):
                    self.xp.copyto(into, words)

    def count_unequal(self, tensor: Tensor, other: Tensor | Array) -> int:
        """This is what verifies copies, so it leaves the pairing of elements to CuPy."""
        kernel = _kernel(self.xp.ElementwiseKernel, cuda_source.counting_unequal(tensor.dtype.bits))
        if isinstance(other, Tensor):
            tensor, other = elementwise(tensor, other)
        else:
            (tensor,) = elementwise(tensor)
        first, second = self._words(tensor), self._words(other)
        with self.step():
            counts = self.xp.zeros(cuda_source.COUNTERS, np.uint64)
            kernel(first[0], first[-1], second[0], second[-1], counts)
            return int(counts.get().sum())

    def fold_once(self, tensor: Tensor, axes: tuple[int, ...], fold: Fold) -> PlacedArray:
        return self._fold_parts(self._parts(tensor), tensor.dtype.real, axes, fold)

    def merge(self, partials: PlacedArray, axes: tuple[int, ...], fold: Fold) -> PlacedArray:
        """CuPy's own min of infinities has been known to give the largest finite number."""
        dtype = DType.parse(partials.dtype)
        adding = Fold("sum" if dtype.inexact else "wrapping_sum")
        again = adding if fold.combiner == "sum" else Fold(fold.kind)
        return self._fold_parts([partials], dtype, axes, again)

    def _fold_parts(
        self, parts: list[PlacedArray], dtype: DType, axes: tuple[int, ...], fold: Fold
    ) -> PlacedArray:
        imag = parts[-1] if fold.kind in ("nonfinite", "nan") else None
        optional = (array for array in (imag, fold.center, fold.origin) if array is not None)
        centered, shifted = fold.center is not None, fold.origin is not None
        source = cuda_source.folding(dtype, fold.kind, centered=centered, shifted=shifted)
        kernel = _kernel(self.xp.ReductionKernel, source)
        with self.step():
            return kernel(parts[0], np.float64(fold.scale), *optional, axis=axes, keepdims=True)

    def summarise(self, tensor: Tensor, center: float = 0, scale: float = 1.0) -> Summary:
        with self.active():
            return kernels.summarise(self, tensor, center, scale) if tensor.size else Summary()

    def store(self, target: Tensor, values: PlacedArray) -> None:
        (into,) = self._parts(target)
        with self.step():
            if target.dtype.inexact and target.dtype != FLOAT64:
                narrow = _kernel(self.xp.ElementwiseKernel, cuda_source.narrowing(target.dtype))
                narrow(values.astype(np.float64, copy=False), into)
            else:
                self.xp.copyto(into, values, casting="unsafe")

    def _lanes(self, tensor: Tensor, lane: DType) -> list[PlacedArray]:
        """One CuPy view for each `lane`-sized piece of an element."""
        memory, pieces = self.memory_of(tensor), tensor.split_into(lane).layout
        layouts = [pieces.sliced((..., at)) for at in range(pieces.shape[-1])]
        return [_view(self.xp, memory, layout, lane) for layout in layouts]

    def _words(self, operand: Tensor | Array) -> list[Any]:
        if isinstance(operand, Tensor):
            return self._lanes(operand, operand.dtype.bits)
        return list(operand.reshape(1).view(f"u{min(operand.itemsize, 8)}"))

    def _parts(self, tensor: Tensor) -> list[PlacedArray]:
        return self._lanes(tensor, cuda_source.carrier(tensor.dtype.real))
