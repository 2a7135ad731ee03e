"""Deciding which elements of two blocks match: by bits, by tolerance, or as a rounding."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorctl_engine.backends.host.distances import (
    FLOAT32_DOUBT,
    Distances,
    beyond,
    measure,
    same_bits,
    suits_float32,
    unequal_bits,
)
from tensorctl_engine.backends.host.numerics import is_rounding, round_to, saturates, widen
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.tolerance import EXACT, Tolerance
from tensorctl_engine.core.workspace import Array, Workspace

ACTUAL, EXPECTED = 0, 1


class Measured(NamedTuple):
    """Two blocks of rows, each as it is stored and as it is widened."""

    blocks: tuple[Array, Array]
    values: tuple[Array, Array]
    distances: Distances
    # Both sides in the one dtype in which ulps are counted, where there is one.
    on_one_grid: tuple[Array, Array] | None


class Judge(NamedTuple):
    """Call its methods with NumPy's warnings off."""

    dtypes: tuple[DType, DType]
    tolerance: Tolerance = EXACT
    bitwise: bool = False
    # The side with the coarser float dtype, where the dtypes differ.
    coarser: int | None = None
    # Whether that side must be the other one rounded, instead of within the tolerance.
    by_rounding: bool = False
    # Whether a value that was rounded to zero is a mismatch all the same.
    forbids_underflow: bool = False
    in_float64: bool = False
    # Whether a quantised side's encoding decided, so that the tolerance only describes its noise.
    by_encoding: bool = False

    def measure(self, actual: Array, expected: Array, workspace: Workspace) -> Measured:
        blocks = actual, expected
        values = (
            widen(actual, self.dtypes[ACTUAL], workspace),
            widen(expected, self.dtypes[EXPECTED], workspace),
        )
        wide = self.in_float64 or not suits_float32(self.tolerance)
        distances = measure(*values, workspace, wide=wide)
        if self.coarser is None:
            same_floats = self.dtypes[0] == self.dtypes[1] and self.dtypes[0].inexact
            return Measured(blocks, values, distances, blocks if same_floats else None)
        dtype, fine = self.dtypes[self.coarser], values[1 - self.coarser]
        finite = distances.nonfinite is None
        if (
            self.by_rounding
            and finite
            and is_rounding(values[self.coarser], fine, dtype, workspace)
        ):
            return Measured(blocks, values, distances, None)
        rounded = round_to(fine if dtype.kind == "complex" else fine.real, dtype, workspace)
        grid = blocks[self.coarser].view(dtype.numpy), np.ascontiguousarray(rounded)
        return Measured(blocks, values, distances, None if same_bits(*grid, workspace) else grid)

    def mismatches(
        self, measured: Measured, workspace: Workspace, max_rel: float = np.inf
    ) -> Array | None:
        """None where there is plainly none. `max_rel`, where it is known, may spare a pass."""
        distances = measured.distances
        if self.bitwise:
            return unequal_bits(*measured.blocks, workspace)
        if self.by_rounding and self.coarser is not None:
            return self._badly_rounded(measured, self.coarser, workspace)
        if max_rel < self.tolerance.rtol * (1 - FLOAT32_DOUBT):
            return distances.clashes
        return beyond(distances, self.tolerance, workspace)

    def _badly_rounded(self, measured: Measured, side: int, workspace: Workspace) -> Array | None:
        dtype, coarse, fine = self.dtypes[side], measured.values[side], measured.values[1 - side]
        faults = [measured.distances.clashes, saturates(fine.real, dtype)]
        if measured.on_one_grid is not None:
            faults.append(_unequal_values(coarse, widen(measured.on_one_grid[1], dtype, workspace)))
        if fine.dtype.kind == "c" and dtype.kind != "complex":
            faults.append(fine.imag != 0)
        if self.forbids_underflow:
            faults.append((coarse == 0) & (fine != 0))
        flags = None
        for fault in faults:
            if fault is not None:
                flags = fault if flags is None else flags | fault
        return flags


def _unequal_values(first: Array, second: Array) -> Array:
    if first.dtype.kind == "c":
        return _unequal_values(first.real, second.real) | _unequal_values(first.imag, second.imag)
    flags: Array = (first != second) & ~(np.isnan(first) & np.isnan(second))
    return flags
