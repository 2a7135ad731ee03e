"""Telling tensors apart by a few of their elements. A sample only suggests; it proves nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from tensorctl_engine.backends.host.numerics import for_widening, widen
from tensorctl_engine.core.blocks import block_shape
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, borrowed_workspace
from tensorctl_engine.io.file_storage import FileStorage
from tensorctl_engine.runtime.schedule import run_jobs

SAMPLE_SIZE = 64
_READ_ELEMENTS = 1 << 18
# One more read of a file takes about as long as this many more elements in a read.
_ELEMENTS_PER_READ = 1 << 12
_DISTANCES_AT_ONCE = 1 << 19
_ROWS_AT_ONCE = 128


@lru_cache(1024)
def sample_positions(size: int) -> Array:
    """Positions in C order, scattered so as to fall in with no period of any shape."""
    if size <= SAMPLE_SIZE:
        return np.arange(SAMPLE_SIZE) % size
    # One in each of SAMPLE_SIZE equal stretches.
    places = np.arange(SAMPLE_SIZE) + np.sqrt(np.arange(SAMPLE_SIZE) + np.pi) * 1e3 % 1
    return np.asarray(places * (size / SAMPLE_SIZE), np.int64)


def gather_each(tensors: Sequence[Tensor], positions: Array) -> Array:
    """Each tensor's elements at these positions in C order, as float64 with finite squares."""
    jobs = [[tensor] for tensor in tensors]
    with np.errstate(all="ignore"):
        found = run_jobs(
            lambda at: _gather(tensors[at], positions), jobs, "sampling", reads_all=False
        )
        values = np.array(found, np.float64)
        values[~(np.abs(values) < 1e150)] = 0
    return values


def _gather(tensor: Tensor, positions: Array) -> Array:
    shape, dtype, tensor = tensor.shape, tensor.dtype, for_widening(tensor)
    storage, few = tensor.storage, positions.size * _ELEMENTS_PER_READ < tensor.size
    with borrowed_workspace() as workspace:
        if few and isinstance(storage, FileStorage) and not storage.sequential:
            cells = np.dot(tensor.strides, np.unravel_index(positions.reshape(-1), shape))
            cells += tensor.layout.offset
            values = storage.read_cells(cells.tolist(), tensor.dtype).reshape(positions.shape)
        elif tensor.size <= _READ_ELEMENTS:
            values = tensor.read(None, workspace).flat[positions]
        else:
            values = np.empty(positions.shape, tensor.dtype.numpy)
            index = np.array(np.unravel_index(positions.reshape(-1), shape))
            for members in _by_block(index, tensor):
                points = index[:, members]
                low, high = points.min(axis=1), points.max(axis=1) + 1
                with workspace:
                    block = tensor.read(tuple(map(slice, low.tolist(), high.tolist())), workspace)
                    values.flat[members] = block[tuple(points - low[:, None])]
    if dtype.kind == "complex":
        return np.asarray(values.real + 0.7 * values.imag)
    return widen(np.asarray(values), dtype)


def _by_block(index: Array, tensor: Tensor) -> list[Array]:
    """Which points lie together in a block, for the blocks in the order in which they lie."""
    block: Shape = block_shape([tensor.layout], _READ_ELEMENTS)
    number = np.zeros(index.shape[1], np.int64)
    for axis in tensor.layout.memory_order:
        number = number * -(-tensor.shape[axis] // block[axis]) + index[axis] // block[axis]
    order = np.argsort(number, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(number[order])) + 1)


def squared_distances(samples: Array, others: Array) -> Iterator[tuple[int, Array]]:
    """From each of `samples` to each of `others`: some rows at a time, with the first's number."""
    lengths = np.einsum("ij,ij->i", others, others)
    count = max(1, _DISTANCES_AT_ONCE // len(others))
    for start in range(0, len(samples), count):
        rows = samples[start : start + count]
        distances = (-2 * rows) @ others.T
        distances += lengths
        distances += np.einsum("ij,ij->i", rows, rows)[:, None]
        yield start, distances


def nearest_rows(samples: Array, others: Array, reach: int) -> Array:
    """For each row of `samples`, the number of the nearest row of `others`.

    Rows that are near have nearly the same first value. So in the order of that value, only the
    `reach` rows on either side are weighed, and the time grows with the rows and not their square.
    """
    ranked = np.argsort(others[:, 0])
    candidates = others[ranked]
    keys = candidates[:, 0].copy()
    lengths = np.einsum("ij,ij->i", candidates, candidates)
    nearest = np.empty(len(samples), np.intp)
    in_order = np.argsort(samples[:, 0])
    for start in range(0, len(samples), _ROWS_AT_ONCE):
        rows = in_order[start : start + _ROWS_AT_ONCE]
        low, high = np.searchsorted(keys, samples[rows[[0, -1]], 0])
        window = slice(max(0, low - reach), high + reach)
        distances = lengths[window] - 2 * samples[rows] @ candidates[window].T
        nearest[rows] = ranked[window][distances.argmin(axis=1)]
    return nearest


def spread(samples: Array) -> Array:
    """The squared distance of each sample from a constant, which a likeness must be well within."""
    centred = samples - samples.mean(axis=-1, keepdims=True)
    squares: Array = np.einsum("...j,...j->...", centred, centred)
    return squares
