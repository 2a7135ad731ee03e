"""The `sim:N` places: host memory that is as closed to the host as a real card's."""

from __future__ import annotations

import numpy as np

from tensorctl_engine.backends.base import Description, Fold
from tensorctl_engine.backends.card import CardBackend, CardStorage
from tensorctl_engine.backends.host.backend import HostBackend, check_free_memory
from tensorctl_engine.backends.summary import Summary
from tensorctl_engine.core.place import Place
from tensorctl_engine.core.storage import HostStorage, Storage
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, aligned_bytes
from tensorctl_engine.runtime.machine import host_memory


class SimulatedBackend(CardBackend):
    xp = np

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._kernels = HostBackend(place)

    def describe(self) -> Description:
        return Description("simulated GPU", *host_memory())

    def allocate(self, nbytes: int) -> Storage:
        check_free_memory(nbytes, self.place)
        memory = aligned_bytes(nbytes)
        return CardStorage(self, memory, memory.__array_interface__["data"][0])

    def staging_buffer(self, nbytes: int) -> Array:
        return aligned_bytes(nbytes)

    def upload(self, target: Tensor, source: Array) -> None:
        _move_bytes(self.dense_bytes_of(target), source)

    def download(self, target: Array, source: Tensor) -> None:
        _move_bytes(target, self.dense_bytes_of(source))

    def _inside(self, tensor: Tensor) -> Tensor:
        """The tensor as this card's own kernels see it."""
        return Tensor(HostStorage(self.memory_of(tensor)), tensor.layout, tensor.dtype)

    def fill(self, target: Tensor, value: Array) -> None:
        self._kernels.fill(self._inside(target), value)

    def copy(self, target: Tensor, source: Tensor) -> None:
        self._kernels.copy(self._inside(target), self._inside(source))

    def count_unequal(self, tensor: Tensor, other: Tensor | Array) -> int:
        other = self._inside(other) if isinstance(other, Tensor) else other
        return self._kernels.count_unequal(self._inside(tensor), other)

    def fold_once(self, tensor: Tensor, axes: tuple[int, ...], fold: Fold) -> Array:
        return self._kernels.fold(self._inside(tensor), axes, fold)

    def summarise(self, tensor: Tensor, center: float = 0, scale: float = 1.0) -> Summary:
        return self._kernels.summarise(self._inside(tensor), center, scale)

    def store(self, target: Tensor, values: Array) -> None:
        self._kernels.store(self._inside(target), values)


def _move_bytes(target: Array, source: Array) -> None:
    if target.shape != source.shape or {target.strides, source.strides} != {(1,)}:
        raise RuntimeError("a transfer takes two dense byte ranges of one length")
    np.copyto(target, source, casting="no")
