"""What every encoding provides: its values, and what its encoder promises about their error."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.storage import Storage
from tensorctl_engine.core.workspace import FRESH, Array, Workspace

HALF_SMALLEST_FLOAT16 = 2.0**-25


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """With every axis but the last joined into one."""
    return prod(shape[:-1]), prod(shape[-1:])


class Levels:
    """The numbers that a code can stand for, before it is scaled. These are the integers."""

    least_half_gap = 0.5

    def __init__(self, low: float, high: float) -> None:
        self.low = low
        self.high = high
        self.span = high - low

    def half_gap(self, at: Array, workspace: Workspace = FRESH) -> Array | float:
        """The most that rounding to nearest moves each float32 between `low` and `high`."""
        return self.least_half_gap


class TableLevels(Levels):
    """Some of the integers."""

    def __init__(self, levels: Sequence[int]) -> None:
        super().__init__(levels[0], levels[-1])
        gaps = np.diff(levels)
        self._half_gaps = np.repeat(gaps / 2, gaps).astype(np.float32)
        self.least_half_gap = float(gaps.min() / 2)

    def half_gap(self, at: Array, workspace: Workspace = FRESH) -> Array:
        return self._half_gaps.take((at - self.low).astype(np.intp), mode="clip")


class FloatLevels(Levels):
    def __init__(self, largest: float, smallest_normal: float, precision: int) -> None:
        super().__init__(-largest, largest)
        self.smallest_normal = smallest_normal
        self._half_epsilon = 2.0**-precision
        self.least_half_gap = self.smallest_normal * self._half_epsilon

    def half_gap(self, at: Array, workspace: Workspace = FRESH) -> Array:
        gaps = workspace.take(at.shape, np.float32)
        np.bitwise_and(at.view(np.uint32), 0x7F800000, out=gaps.view(np.uint32))
        np.maximum(gaps, self.smallest_normal, out=gaps)
        gaps *= self._half_epsilon
        return gaps


class Rounding(NamedTuple):
    """The promise that each value is the level nearest to its original."""

    levels: Levels
    # How far past the last level, in units of the scale, an original may lie and be clipped.
    # None where the encoder searches for the best scale, which may clip by any amount.
    overshoot: float | None
    # The error of the encoder's own arithmetic and of the stored scale, relative to the value.
    slack: float
    # The least that the largest original under one scale can be, in units of that scale.
    least_peak: float = 0.0
    # What storing a scale may add to it or take from it, where that is subnormal.
    scale_error: float = 0.0
    # Whether its scales are powers of two, which cannot be fitted to the values.
    binary_scales: bool = False


class Noise(NamedTuple):
    """The most that the encoder loses, as rel_l2."""

    tensor: float
    row: float
    block: float
    # Where no rounding is promised: the range of the least-squares factor from the originals to
    # their values, less `lean` times the squared sine of the angle between them.
    slope: tuple[float, float] | None = None
    lean: float = 0.0


class Grid(NamedTuple):
    """Each value is `level * scale + offset`. Both broadcast to the values, once in `shape`."""

    shape: tuple[int, int]
    scale: Array
    offset: Array | None = None


class Patch(NamedTuple):
    """A decoded rectangle of an encoding's matrix."""

    rows: slice
    columns: slice
    values: Array  # float32, in C order
    grid: Grid | None = None


class Encoding(ABC):
    """A tensor that is stored as codes and scales, seen as a matrix of its rows."""

    rounding: Rounding | None = None
    noise: Noise | None = None
    # An error that any element may have, as scales are stored in a type that underflows.
    floor = 0.0
    # A patch's columns start at a multiple of this.
    alignment = 1

    def __init__(
        self, name: str, shape: Shape, group: tuple[int, int], parts: Sequence[Storage]
    ) -> None:
        self.name = name
        self.shape = shape
        self.rows, self.columns = matrix_shape(shape)
        self.group = group  # the rows and the columns that share a scale
        self.parts = parts
        self.stored_bytes = sum(part.nbytes for part in parts)

    @property
    def calibrated(self) -> bool:
        """Whether its codes were chosen to suit some inputs, so that nothing bounds their error."""
        return not (self.rounding or self.noise)

    @property
    def has_wide_groups(self) -> bool:
        """Whether a patch may hold only a part of a group."""
        return self.group != (1, self.alignment)

    @property
    def usual_noise(self) -> float:
        """A generous rel_l2, which guides the search for a cause and decides no verdict."""
        return self.noise.tensor if self.noise else 0.2

    @abstractmethod
    def decode(self, rows: slice, columns: slice, workspace: Workspace) -> Patch:
        """It has a grid at least where `rounding` is promised."""
