"""Sums and norms along the rows of host blocks. Call these with NumPy's warnings off."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tensorctl_engine.backends.host.distances import Distances
from tensorctl_engine.backends.tally import Norms, cosine_of_near
from tensorctl_engine.core.workspace import Array, Workspace

# BLAS starts threads of its own for long vectors, and NumPy keeps the lock for few of them.
# Short pieces also keep a float32 sum within about 1e-7.
_PIECE_BYTES = 2048
_ONES = {size: np.ones(_PIECE_BYTES // size, f"f{size}") for size in (4, 8)}
# Above these, a sum of squares has lost nothing to underflow.
_SAFE_SQUARES = {4: 1e-25, 8: 1e-290}


def row_sums(rows: Array, factors: Array | None = None) -> Array:
    """In float64, for rows of float32 or float64, each element times its factor if it has one."""
    ones = _ONES[rows.itemsize]
    whole = rows.shape[1] - rows.shape[1] % ones.size
    sums: Any = 0.0
    if whole:
        shape = len(rows), -1, ones.size
        pieces = ones if factors is None else factors[:, :whole].reshape(shape)
        sums = np.add.reduce(np.vecdot(rows[:, :whole].reshape(shape), pieces), 1, np.float64)
    if whole < rows.shape[1]:
        if factors is None:
            sums += np.add.reduce(rows[:, whole:], 1, np.float64)
        else:
            sums += np.vecdot(rows[:, whole:], factors[:, whole:], dtype=np.float64)
    result: Array = sums
    return result


class Scaled(NamedTuple):
    """Real rows, each divided by a unit that keeps its squares in range."""

    rows: Array
    units: list[float]
    squares: list[float]

    @classmethod
    def of(cls, rows: Array, dtype: np.dtype[np.floating], workspace: Workspace) -> Scaled:
        """The parts of complex numbers count as elements. `dtype` is the least to work in."""
        if rows.dtype.kind == "c":
            rows = rows.view(rows.real.dtype)
        if rows.dtype.kind != "f" or rows.itemsize < dtype.itemsize:
            rows, stored = workspace.take(rows.shape, dtype), rows
            np.copyto(rows, stored)
        squares, safe = row_sums(rows, rows).tolist(), _SAFE_SQUARES[rows.itemsize]
        if all(safe < each < math.inf for each in squares) or not rows.any():
            return cls(rows, [1.0] * len(rows), squares)
        units = np.ldexp(0.5, np.frexp(np.abs(rows).max(axis=1))[1])
        rows = np.divide(rows, units[:, np.newaxis], out=workspace.take(rows.shape, np.float64))
        return cls(rows, units.tolist(), row_sums(rows, rows).tolist())

    def root_mean_squares(self, counts: list[int]) -> list[float]:
        """Of each row, taken over `counts` of its elements."""
        rows = zip(self.units, self.squares, counts, strict=True)
        return [unit * math.sqrt(squares / (count or 1)) for unit, squares, count in rows]

    def means_of(self, magnitudes: Array, counts: list[int]) -> list[float]:
        """For rows that are about as large as these were before they were scaled."""
        if any(unit != 1 for unit in self.units):
            magnitudes = magnitudes / np.array(self.units)[:, np.newaxis]
        rows = zip(self.units, row_sums(magnitudes).tolist(), counts, strict=True)
        return [unit * (total / (count or 1)) for unit, total, count in rows]


def norms_of_equal(values: Array, magnitudes: Array, workspace: Workspace) -> list[Norms]:
    """Of each row against itself. A row that is not finite gets a magnitude that is not."""
    counts = [values.shape[1]] * len(values)
    scaled = Scaled.of(values, magnitudes.dtype, workspace)
    lengths, means = scaled.root_mean_squares(counts), scaled.means_of(magnitudes, counts)
    return [
        Norms(pairs=count, actual=length, expected=length, cosine=1.0, mean_magnitude=mean)
        for count, length, mean in zip(counts, lengths, means, strict=True)
    ]


def norms_between(found: Distances, counts: list[int], workspace: Workspace) -> list[Norms]:
    """Of each row, in which `counts` pairs are real and the others zeros."""
    actual, expected, dtype = found.actual, found.expected, found.magnitude.dtype
    if (actual.dtype.kind == "c") != (expected.dtype.kind == "c"):
        actual, expected = actual.astype(np.complex128), expected.astype(np.complex128)
    apart = Scaled.of(found.distance, dtype, workspace)
    ours, theirs = Scaled.of(actual, dtype, workspace), Scaled.of(expected, dtype, workspace)
    distances = apart.root_mean_squares(counts)
    actual_lengths = ours.root_mean_squares(counts)
    expected_lengths = theirs.root_mean_squares(counts)
    cosines = list(map(cosine_of_near, distances, actual_lengths, expected_lengths))
    products = row_sums(ours.rows, theirs.rows).tolist() if None in cosines else []
    distance_sums = row_sums(apart.rows).tolist()
    mean_magnitudes = theirs.means_of(found.magnitude, counts)
    norms = []
    for row, (count, cosine) in enumerate(zip(counts, cosines, strict=True)):
        if cosine is None:
            cosine = products[row] / math.sqrt(ours.squares[row]) / math.sqrt(theirs.squares[row])
        norms.append(
            Norms(
                pairs=count,
                distance=distances[row],
                actual=actual_lengths[row],
                expected=expected_lengths[row],
                cosine=cosine,
                mean_distance=apart.units[row] * (distance_sums[row] / (count or 1)),
                mean_magnitude=mean_magnitudes[row],
            )
        )
    return norms
