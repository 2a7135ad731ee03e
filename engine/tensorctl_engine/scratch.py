"""Buffers that each thread reuses from block to block, since fresh memory costs page faults."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import numpy.typing as npt

from tensorctl_engine.layout import inverse

Array = npt.NDArray[Any]

CACHE_LINE = 64
_buffers = threading.local()


def aligned_bytes(count: int) -> Array:
    """Uninitialised bytes that start on a cache line, where vector loads are fastest."""
    padded = np.empty(count + CACHE_LINE, np.uint8)
    start = -padded.__array_interface__["data"][0] % CACHE_LINE
    return padded[start : start + count]


def scratch(slot: str, shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
    """An uninitialised C-ordered array, valid until this thread next asks for the same slot."""
    dtype = np.dtype(dtype)
    needed = prod(shape) * dtype.itemsize
    buffer = _buffers.__dict__.get(slot)
    if buffer is None or buffer.size < needed:
        buffer = _buffers.__dict__[slot] = aligned_bytes(needed)
    return np.ndarray(shape, dtype, buffer)


def outer_first(array: Array) -> list[int]:
    """The array's axes, from the longest stride to the shortest."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def scratch_like(slot: str, block: Array, dtype: npt.DTypeLike) -> Array:
    """Scratch of the block's shape whose axes lie in the same order as the block's."""
    if block.flags.c_contiguous:
        return scratch(slot, block.shape, dtype)
    order = outer_first(block)
    buffer = scratch(slot, [block.shape[axis] for axis in order], dtype)
    return buffer.transpose(inverse(order))
