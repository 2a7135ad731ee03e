"""Scratch memory that is reused from block to block, since fresh memory costs page faults."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np
import numpy.typing as npt

from tensorctl_engine.core.layout import inverse

Array = npt.NDArray[Any]

CACHE_LINE = 64


def aligned_bytes(count: int) -> Array:
    """Uninitialised bytes that start on a cache line, where vector loads are fastest."""
    padded = np.empty(count + CACHE_LINE, np.uint8)
    start = -padded.__array_interface__["data"][0] % CACHE_LINE
    return padded[start : start + count]


def outer_first(array: Array) -> list[int]:
    """The array's axes, from the longest stride to the shortest."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


class Workspace:
    """A stack of scratch memory for one thread. No two arrays that are taken from it overlap.

    An array is good until the workspace is rewound to before it, as `with workspace:` does for
    whatever is taken inside.
    """

    def __init__(self) -> None:
        self.position = 0
        self._memory = aligned_bytes(0)
        self._marks: list[int] = []

    def take(self, shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
        """An uninitialised C-ordered array."""
        dtype, start = np.dtype(dtype), self.position
        self.position += (prod(shape) * dtype.itemsize // CACHE_LINE + 1) * CACHE_LINE
        if self.position > self._memory.size:
            # Earlier arrays keep the old memory alive, and untouched pages cost nothing.
            self._memory = aligned_bytes(2 * self.position)
        return np.ndarray(shape, dtype, self._memory, start)

    def take_like(self, block: Array, dtype: npt.DTypeLike) -> Array:
        """An array of the block's shape whose axes lie in the same order as the block's."""
        if block.flags.c_contiguous:
            return self.take(block.shape, dtype)
        order = outer_first(block)
        return self.take([block.shape[axis] for axis in order], dtype).transpose(inverse(order))

    def __enter__(self) -> None:
        self._marks.append(self.position)

    def __exit__(self, *error: object) -> None:
        self.position = self._marks.pop()


class _FreshMemory(Workspace):
    def take(self, shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
        return np.empty(shape, dtype)


# For results that must last, and for small work: it reuses nothing, so any thread may use it.
FRESH: Workspace = _FreshMemory()

_idle: list[Workspace] = []


@contextmanager
def borrowed_workspace() -> Iterator[Workspace]:
    """A workspace that nobody else holds. Nothing taken from it may outlive the block."""
    try:
        workspace = _idle.pop()
    except IndexError:
        workspace = Workspace()
    with workspace:
        yield workspace
    _idle.append(workspace)
