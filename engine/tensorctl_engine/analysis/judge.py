"""Deciding which elements of two blocks match: by bits, by tolerance, or as a rounding."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from tensorctl_engine.analysis.gaps import Gaps, beyond, measure
from tensorctl_engine.analysis.schedule import ANALYSIS_THREADS
from tensorctl_engine.backends.host.numerics import round_to, widen
from tensorctl_engine.backends.host.rearrange import packed
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.layout import Box
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.tolerance import EXACT, Tolerance
from tensorctl_engine.core.workspace import FRESH, Array, Workspace
from tensorctl_engine.runtime.machine import usable_cores
from tensorctl_engine.runtime.sweep import Blocks, sweep

Result = TypeVar("Result")
Pairs = Iterator[tuple[Box, Array, Array]]

ACTUAL, EXPECTED = 0, 1
# For all threads together. A block needs about eight times its size in scratch.
_BLOCK_BYTES = 3 << 20


class Judged(NamedTuple):
    mismatches: Array | None  # None where there is plainly none
    gaps: Gaps
    # Both sides in the one dtype in which steps are counted, where there is one.
    on_one_grid: tuple[Array, Array] | None


class Judge(NamedTuple):
    dtypes: tuple[DType, DType]
    tolerance: Tolerance = EXACT
    bitwise: bool = False
    # The side with the coarser float dtype, where the dtypes differ.
    coarser: int | None = None
    # Whether that side must be the other one rounded, instead of within the tolerance.
    by_rounding: bool = False

    def __call__(self, actual: Array, expected: Array, *, wide: bool = False) -> Judged:
        """For flat blocks in their own dtypes, under `np.errstate(all="ignore")`."""
        blocks = actual, expected
        values = (
            widen(actual, self.dtypes[0], FRESH),
            widen(expected, self.dtypes[1], FRESH),
        )
        gaps = measure(*values, self.tolerance, wide=wide)
        if self.coarser is None:
            flags = unequal_bits(*blocks) if self.bitwise else beyond(gaps, self.tolerance)
            if self.bitwise and flags is not None and gaps.nonfinite is not None:
                gaps = gaps._replace(clashes=gaps.nonfinite & flags)
            same_floats = self.dtypes[0] == self.dtypes[1] and self.dtypes[0].inexact
            return Judged(flags, gaps, blocks if same_floats else None)
        dtype, fine = self.dtypes[self.coarser], values[1 - self.coarser]
        loses_imaginary = fine.dtype.kind == "c" and dtype.kind != "complex"
        grid = blocks[self.coarser], round_to(fine.real if loses_imaginary else fine, dtype)
        if not self.by_rounding:
            return Judged(beyond(gaps, self.tolerance), gaps, grid)
        if gaps.nonfinite is None and not loses_imaginary and same_bits(*grid):
            return Judged(None, gaps, None)
        flags = _unequal_values(values[self.coarser], widen(grid[1], dtype, FRESH))
        if loses_imaginary:
            flags |= fine.imag != 0
        return Judged(flags if gaps.clashes is None else flags | gaps.clashes, gaps, grid)


def _unequal_values(first: Array, second: Array) -> Array:
    if first.dtype.kind == "c":
        return _unequal_values(first.real, second.real) | _unequal_values(first.imag, second.imag)
    flags: Array = (first != second) & ~(np.isnan(first) & np.isnan(second))
    return flags


def unequal_bits(first: Array, second: Array) -> Array:
    words = [block.view(f"u{min(block.itemsize, 8)}") for block in (first, second)]
    flags: Array = np.not_equal(words[0], words[1], out=FRESH.take(words[0].shape, np.bool_))
    return flags if first.itemsize <= 8 else flags.view(np.uint16) != 0


def same_bits(first: Array, second: Array) -> bool:
    if first.nbytes <= 1 << 14:
        return first.tobytes() == second.tobytes()
    # Blocks that differ at all mostly differ at once.
    return same_bits(first[:64], second[:64]) and not unequal_bits(first, second).any()


def sweep_pairs(
    actual: Tensor, expected: Tensor, work: Callable[[Pairs], Result], label: str, share: float = 1
) -> Iterator[Result]:
    """`sweep`, with both blocks flat and in the memory order of `actual`.

    Work that needs more memory for each element asks for a `share` of the usual block.
    """
    order = actual.layout.memory_order

    def on_flat_blocks(blocks: Blocks, workspace: Workspace) -> Result:
        with np.errstate(all="ignore"):
            return work(
                (
                    box,
                    packed(a, FRESH, order).reshape(-1),
                    packed(e, FRESH, order).reshape(-1),
                )
                for box, (a, e) in blocks
            )

    widest = max(4, actual.dtype.itemsize, expected.dtype.itemsize)
    threads = max(2, min(usable_cores(), ANALYSIS_THREADS))
    elements = int(_BLOCK_BYTES * share) // threads // widest
    return sweep(
        [actual, expected],
        on_flat_blocks,
        label=label,
        elements=elements,
        max_threads=ANALYSIS_THREADS,
    )
