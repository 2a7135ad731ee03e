"""The `cpu` place: NumPy, on all cores."""

from __future__ import annotations

import numpy as np

from tensorctl_engine.backends.base import Backend, Description, Fold
from tensorctl_engine.backends.host.distances import unequal_bits
from tensorctl_engine.backends.host.fold import fold_on_host
from tensorctl_engine.backends.host.numerics import bfloat16_bits, round_to
from tensorctl_engine.backends.host.rearrange import copy_block, off_conflicting_strides
from tensorctl_engine.backends.host.summarise import summarise_on_host
from tensorctl_engine.backends.summary import Summary
from tensorctl_engine.core.dtypes import BFLOAT16
from tensorctl_engine.core.errors import OutOfMemoryError
from tensorctl_engine.core.place import Place
from tensorctl_engine.core.storage import HostStorage, Storage
from tensorctl_engine.core.tensor import Tensor, elementwise
from tensorctl_engine.core.workspace import Array, Workspace, aligned_bytes, borrowed_workspace
from tensorctl_engine.runtime.machine import host_memory, usable_cores
from tensorctl_engine.runtime.sweep import Blocks, for_each_block, sweep

_UNCHECKED_ALLOCATION = 1 << 26
_TILE_BYTES = 1 << 20


def check_free_memory(nbytes: int, place: Place) -> None:
    """The system would grant more than it has, and kill the process once that was touched."""
    if nbytes > _UNCHECKED_ALLOCATION and nbytes > (free := host_memory()[0]):
        raise OutOfMemoryError(
            f"{place} cannot allocate {nbytes:,} bytes: {free:,} are free; use a smaller tensor"
        )


class HostBackend(Backend):
    xp = np

    def describe(self) -> Description:
        return Description(f"host, {usable_cores()} cores", *host_memory())

    def allocate(self, nbytes: int) -> Storage:
        check_free_memory(nbytes, self.place)
        return HostStorage(aligned_bytes(nbytes), self.place)

    def fill(self, target: Tensor, value: Array) -> None:
        def fill_block(block: Array, workspace: Workspace) -> None:
            copy_block(_bits(block), np.broadcast_to(_bits(value), block.shape), workspace)

        for_each_block(elementwise(target), fill_block, label="filling")

    def copy(self, target: Tensor, source: Tensor) -> None:
        def copy_bits(into: Array, block: Array, workspace: Workspace) -> None:
            copy_block(_bits(into), _bits(block), workspace)

        tile = _TILE_BYTES // source.dtype.itemsize
        for_each_block(elementwise(target, source), copy_bits, label="copying", elements=tile)

    def count_unequal(self, tensor: Tensor, other: Tensor | Array) -> int:
        def count(blocks: Blocks, workspace: Workspace) -> int:
            return sum(
                _count_unequal(
                    arrays[0], arrays[1] if isinstance(other, Tensor) else other, workspace
                )
                for _, arrays in blocks
            )

        tensors = elementwise(tensor, other) if isinstance(other, Tensor) else elementwise(tensor)
        tile = _TILE_BYTES // tensor.dtype.itemsize
        return sum(sweep(tensors, count, label="verifying", elements=tile))

    def fold(self, tensor: Tensor, axes: tuple[int, ...], fold: Fold) -> Array:
        return fold_on_host(tensor, axes, fold)

    def summarise(self, tensor: Tensor, center: float = 0, scale: float = 1.0) -> Summary:
        return summarise_on_host(tensor, center, scale)

    def store(self, target: Tensor, values: Array) -> None:
        with borrowed_workspace() as workspace, np.errstate(all="ignore"):
            if target.dtype == BFLOAT16:
                target = target.view(target.layout, BFLOAT16.bits)
                values = bfloat16_bits(values, workspace)
            elif target.dtype.from_ml_dtypes:
                values = round_to(values, target.dtype, workspace)
            copy_block(target.storage.array(target.layout, target.dtype), values, workspace)


def _bits(block: Array) -> Array:
    """NumPy copies its own dtypes fastest, and would turn any true bool into 1."""
    return block if block.itemsize > 8 else block.view(f"u{block.itemsize}")


def _count_unequal(block: Array, other: Array, workspace: Workspace) -> int:
    """This is what verifies copies, so it leaves the pairing of elements to NumPy."""
    other = np.broadcast_to(other, block.shape)
    if block.shape[-1] < 16:
        # NumPy's inner loop follows the output, so that gets the longest axis innermost.
        order = np.argsort(block.shape, kind="stable")
        block, other = block.transpose(order), other.transpose(order)
    other = off_conflicting_strides(other, other.ndim - 1, workspace)
    return int(np.count_nonzero(unequal_bits(block, other, workspace)))
