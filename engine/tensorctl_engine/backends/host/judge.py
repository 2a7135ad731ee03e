"""Deciding which elements of two blocks match: by bits, by tolerance, or as a rounding."""

from __future__ import annotations

from functools import reduce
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
from tensorctl_engine.core.dtypes import FLOAT16, DType
from tensorctl_engine.core.side import ACTUAL, EXPECTED, Side
from tensorctl_engine.core.tolerance import EXACT, Tolerance
from tensorctl_engine.core.workspace import Array, Workspace

# Converters to float16 raise smaller values to one or two steps, so that none becomes zero.
_KEPT_FROM_ZERO = 2 * FLOAT16.smallest_step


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
    coarser: Side | None = None
    # Whether that side must be the other one rounded, instead of within the tolerance.
    by_rounding: bool = False
    # Whether a value that was rounded to zero is a mismatch all the same.
    forbids_underflow: bool = False
    in_float64: bool = False
    # Whether a quantised side's encoding decided, so that the tolerance only describes its noise.
    by_encoding: bool = False

    def measure(self, actual: Array, expected: Array, workspace: Workspace) -> Measured:
        """`actual` and `expected` are rows of one shape, as they are stored."""
        blocks = actual, expected
        values = (
            widen(actual, self.dtypes[ACTUAL], workspace),
            widen(expected, self.dtypes[EXPECTED], workspace),
        )
        wide = self.in_float64 or not suits_float32(self.tolerance)
        distances = measure(*values, workspace, wide=wide)
        if self.coarser is None:
            same_floats = self.dtypes[ACTUAL] == self.dtypes[EXPECTED] and self.dtypes[0].inexact
            return Measured(blocks, values, distances, blocks if same_floats else None)
        dtype = self.dtypes[self.coarser]
        coarse, fine = values[self.coarser], values[self.coarser.other]
        finite = distances.nonfinite is None
        if self.by_rounding and finite and is_rounding(coarse, fine, dtype, workspace):
            return Measured(blocks, values, distances, None)
        rounded = round_to(fine if dtype.kind == "complex" else fine.real, dtype, workspace)
        grid = blocks[self.coarser].view(dtype.numpy), np.ascontiguousarray(rounded)
        return Measured(blocks, values, distances, None if same_bits(*grid, workspace) else grid)

    def mismatches(
        self, measured: Measured, workspace: Workspace, max_rel: float = np.inf
    ) -> Array | None:
        """Flags for the elements that fail, or None where plainly none does.

        `max_rel` is the largest relative distance in `measured`. Giving it may spare a pass.
        """
        distances = measured.distances
        if self.bitwise:
            return unequal_bits(*measured.blocks, workspace)
        if self.by_rounding and self.coarser is not None:
            return self._badly_rounded(measured, self.coarser, workspace)
        if max_rel < self.tolerance.rtol * (1 - FLOAT32_DOUBT):
            return distances.clashes
        return beyond(distances, self.tolerance, workspace)

    def underflows(self, coarse: Array, fine: Array) -> Array:
        """Where the rounded side has lost a value that was too small for its dtype."""
        assert self.coarser is not None
        flags: Array = (coarse == 0) & (fine != 0)
        if self.dtypes[self.coarser] == FLOAT16 and fine.dtype.kind == "f":
            flags |= _kept_from_zero(coarse, fine)
        return flags

    def _badly_rounded(self, measured: Measured, side: Side, workspace: Workspace) -> Array | None:
        dtype, coarse, fine = self.dtypes[side], measured.values[side], measured.values[side.other]
        faults = [measured.distances.clashes, saturates(fine.real, dtype)]
        if measured.on_one_grid is not None:
            unequal = _unequal_values(coarse, widen(measured.on_one_grid[1], dtype, workspace))
            faults.append(unequal & ~(self.underflows(coarse, fine) & (coarse != 0)))
        if fine.dtype.kind == "c" and dtype.kind != "complex":
            faults.append(fine.imag != 0)
        if self.forbids_underflow:
            faults.append(self.underflows(coarse, fine))
        present = [fault for fault in faults if fault is not None]
        return reduce(np.logical_or, present) if present else None


def _kept_from_zero(coarse: Array, fine: Array) -> Array:
    raised = np.abs(coarse) - np.abs(fine) > FLOAT16.smallest_step / 2
    flags: Array = raised & (np.abs(coarse) <= _KEPT_FROM_ZERO) & (np.sign(coarse) == np.sign(fine))
    return flags


def _unequal_values(first: Array, second: Array) -> Array:
    if first.dtype.kind == "c":
        return _unequal_values(first.real, second.real) | _unequal_values(first.imag, second.imag)
    flags: Array = (first != second) & ~(np.isnan(first) & np.isnan(second))
    return flags
