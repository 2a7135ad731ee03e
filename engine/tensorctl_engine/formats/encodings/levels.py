"""The numbers that a code can stand for, before it is scaled."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from tensorctl_engine.backends.host.numerics import float32_table
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.workspace import FRESH, Array, Workspace

# Far finer than the gaps of any table.
_BINS = 4096


class Levels:
    """The integers from `low` to `high`."""

    least_half_gap = most_half_gap = 0.5
    evenly_spaced = True

    def __init__(self, low: float, high: float) -> None:
        self.low = low
        self.high = high
        self.span = high - low

    def half_gap(self, at: Array, workspace: Workspace = FRESH) -> Array | float:
        """The most that rounding to nearest moves each float32 of `at`, which is within range."""
        return self.least_half_gap


class TableLevels(Levels):
    """Any few numbers, such as those of NF4."""

    evenly_spaced = False

    def __init__(self, table: Sequence[float]) -> None:
        levels = np.array(sorted(set(table)))  # np.unique would import numpy.ma
        super().__init__(float(levels[0]), float(levels[-1]))
        half_gaps = np.diff(levels) / 2
        self.least_half_gap, self.most_half_gap = float(half_gaps.min()), float(half_gaps.max())
        middles = self.low + (np.arange(_BINS) + 0.5) * self.span / _BINS
        self._of_bin = half_gaps[np.searchsorted(levels, middles) - 1].astype(np.float32)

    def half_gap(self, at: Array, workspace: Workspace = FRESH) -> Array:
        gaps = np.subtract(at, self.low, out=workspace.take(at.shape, np.float32))
        gaps *= _BINS / self.span
        bins = workspace.take(at.shape, np.intp)
        np.copyto(bins, gaps, "unsafe")
        return self._of_bin.take(bins, out=gaps, mode="clip")


class FloatLevels(Levels):
    evenly_spaced = False

    def __init__(self, largest: float, smallest_normal: float, precision: int) -> None:
        super().__init__(-largest, largest)
        self.smallest_normal = smallest_normal
        self.half_epsilon = 2.0**-precision
        self.least_half_gap = self.smallest_normal * self.half_epsilon
        self.most_half_gap = largest * self.half_epsilon

    def half_gap(self, at: Array, workspace: Workspace = FRESH) -> Array:
        gaps = workspace.take(at.shape, np.float32)
        np.bitwise_and(at.view(np.uint32), 0x7F800000, out=gaps.view(np.uint32))
        gaps.clip(self.smallest_normal, np.inf, out=gaps)
        gaps *= self.half_epsilon
        return gaps


FP4_LEVELS = FloatLevels(largest=6, smallest_normal=1, precision=2)


def integer_levels(bits: int, *, signed: bool = True) -> Levels:
    low = -(2 ** (bits - 1)) if signed else 0
    return Levels(low, low + 2**bits - 1)


@cache
def float_levels(dtype: DType) -> FloatLevels:
    """Of a float of at most eight bits."""
    values = float32_table(dtype)
    smallest_normal = dtype.smallest_step * 2 ** (dtype.precision - 1)
    return FloatLevels(float(values[np.isfinite(values)].max()), smallest_normal, dtype.precision)
