"""Adding up where and how far two tensors differ, block by block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorctl_engine.analysis.gaps import Gaps, largest_ulps
from tensorctl_engine.analysis.judge import Judge, Pairs, same_bits, sweep_pairs
from tensorctl_engine.backends.host.numerics import in_float64, python_number, widen
from tensorctl_engine.core.layout import Box, Index, corner, earlier, in_tensor, inverse, unravel
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import FRESH, Array

WORST_KEPT = 3


class Mismatch(NamedTuple):
    at: Index
    actual: Any
    expected: Any
    gap: float  # infinite where NaN or infinity differ


class Tally:
    """What is known after some blocks. The maxima cover the pairs in which both are finite."""

    def __init__(self, judge: Judge, order: Sequence[int]) -> None:
        self.judge = judge
        self._order = order
        self.identical = judge.dtypes[0] == judge.dtypes[1]
        self.actual_finite = True
        self.mismatches = self.clashes = self.matched_nonfinite = self.rounded_to_zero = 0
        self.first_at: Index | None = None
        self.max_abs: float = 0
        self.max_abs_at: Index | None = None
        self.max_rel = 0.0
        self.max_ulp = 0
        self.rel_l2: float | None = None
        self.cosine: float | None = None
        self.mean_abs: float | None = None
        self.worst: list[Mismatch] = []
        # For each axis, the one index that holds every mismatch, or None.
        self.confined_to: list[int | None] = []

    def add(self, box: Box, actual: Array, expected: Array) -> None:
        dtypes = self.judge.dtypes
        if dtypes[0] == dtypes[1] and same_bits(actual, expected):
            nonfinite = self._count_nonfinite(actual)
            self.matched_nonfinite += nonfinite
            self.actual_finite &= not nonfinite
            return
        self.identical = False
        flags, gaps, grid = self.judge(actual, expected)
        if gaps.nonfinite is not None and gaps.clashes is not None:
            clashes = int(np.count_nonzero(gaps.clashes))
            self.clashes += clashes
            self.matched_nonfinite += int(np.count_nonzero(gaps.nonfinite)) - clashes
        if gaps.largest:
            self._note_distances(box, gaps, grid)
        if flags is not None and (count := int(np.count_nonzero(flags))):
            self._note_positions(box, flags, count)
            self._note_worst(box, flags, gaps, (actual, expected))
            self.mismatches += count
        if gaps.nonfinite is not None and self.actual_finite:
            self.actual_finite = not self._count_nonfinite(actual)

    def _count_nonfinite(self, actual: Array) -> int:
        dtype = self.judge.dtypes[0]
        if not dtype.inexact:
            return 0
        return actual.size - int(np.count_nonzero(np.isfinite(widen(actual, dtype, FRESH))))

    def _shaped(self, flat: Array, box: Box) -> Array:
        """A flat block with the tensor's own axes."""
        lengths = [box[axis].stop - box[axis].start for axis in self._order]
        return flat.reshape(lengths).transpose(inverse(self._order))

    def _first(self, flags: Array, box: Box) -> Index:
        """The first set flag in C order, as an index of the block."""
        shaped = self._shaped(flags, box)
        return unravel(int(shaped.argmax()), shaped.shape)

    def _note_distances(self, box: Box, gaps: Gaps, grid: tuple[Array, Array] | None) -> None:
        later = self.max_abs_at is not None and corner(box) > self.max_abs_at
        if gaps.largest > self.max_abs or (gaps.largest >= self.max_abs * (1 - 1e-6) and not later):
            index = self._first(gaps.gap == gaps.largest, box)
            sides = (self._shaped(side, box)[index].item() for side in (gaps.actual, gaps.expected))
            self._offer_max_abs(_exact_gap(*sides), in_tensor(index, box))
        if self.max_rel < math.inf:
            self.max_rel = max(self.max_rel, _largest_ratio(gaps, self.max_rel))
        if grid is not None:
            self.max_ulp = max(self.max_ulp, largest_ulps(*grid, gaps.nonfinite))
        if self.judge.by_rounding and self.judge.coarser is not None:
            coarse = (gaps.actual, gaps.expected)[self.judge.coarser]
            if (zeros := coarse == 0).any():
                self.rounded_to_zero += int(np.count_nonzero(zeros & (gaps.gap != 0)))

    def _offer_max_abs(self, gap: float, index: Index | None) -> None:
        if gap > self.max_abs:
            self.max_abs, self.max_abs_at = gap, index
        elif gap == self.max_abs:
            self.max_abs_at = earlier(self.max_abs_at, index)

    def _note_positions(self, box: Box, flags: Array, count: int) -> None:
        settled = self.first_at is not None and corner(box) > self.first_at
        if settled and all(index is None for index in self.confined_to):
            return
        first, shaped = self._first(flags, box), self._shaped(flags, box)
        index = in_tensor(first, box)
        confined_to = [
            index[axis] if np.count_nonzero(shaped.swapaxes(0, axis)[along]) == count else None
            for axis, along in enumerate(first)
        ]
        self._offer_positions(index, confined_to)

    def _offer_positions(self, first: Index, confined_to: list[int | None]) -> None:
        if self.first_at is not None:
            both = zip(self.confined_to, confined_to, strict=True)
            confined_to = [mine if mine == theirs else None for mine, theirs in both]
        self.first_at, self.confined_to = earlier(self.first_at, first), confined_to

    def _note_worst(self, box: Box, flags: Array, gaps: Gaps, blocks: Sequence[Array]) -> None:
        clashing = gaps.clashes is not None and gaps.clashes.any()
        best_possible = math.inf if clashing else gaps.largest
        if len(self.worst) == WORST_KEPT and best_possible <= self.worst[-1].gap:
            return
        ranking = np.multiply(gaps.gap, flags, out=FRESH.take(flags.shape, gaps.gap.dtype))
        if clashing:
            ranking[gaps.clashes] = math.inf
        if not ranking.any():
            ranking = flags.copy()  # only the sign of a zero or the payload of a NaN differs
        lengths = [box[axis].stop - box[axis].start for axis in self._order]
        found: list[Mismatch] = []
        while len(found) < WORST_KEPT and ranking[position := int(ranking.argmax())]:
            in_memory = unravel(position, lengths)
            index = in_tensor(tuple([in_memory[at] for at in inverse(self._order)]), box)
            values = [python_number(block[position]) for block in blocks]
            gap = 0 if ranking.dtype == np.bool_ else ranking[position].item()
            found.append(Mismatch(index, values[0], values[1], gap))
            ranking[position] = 0
        self._offer_worst(found)

    def _offer_worst(self, found: list[Mismatch]) -> None:
        self.worst = sorted(self.worst + found, key=lambda m: (-m.gap, m.at))[:WORST_KEPT]

    def absorb(self, other: Tally) -> None:
        self.identical &= other.identical
        self.actual_finite &= other.actual_finite
        self.mismatches += other.mismatches
        self.clashes += other.clashes
        self.matched_nonfinite += other.matched_nonfinite
        self.rounded_to_zero += other.rounded_to_zero
        self.max_rel = max(self.max_rel, other.max_rel)
        self.max_ulp = max(self.max_ulp, other.max_ulp)
        self._offer_max_abs(other.max_abs, other.max_abs_at)
        self._offer_worst(other.worst)
        if other.first_at is not None:
            self._offer_positions(other.first_at, other.confined_to)


def tally(actual: Tensor, expected: Tensor, judge: Judge) -> Tally:
    order = actual.layout.memory_order

    def tally_blocks(pairs: Pairs) -> Tally:
        part = Tally(judge, order)
        for pair in pairs:
            part.add(*pair)
        return part

    parts = sweep_pairs(actual, expected, tally_blocks, "comparing")
    total = next(parts, None) or Tally(judge, order)
    for part in parts:
        total.absorb(part)
    return total


def _exact_gap(actual: Any, expected: Any) -> float:
    difference = actual - expected
    if isinstance(difference, complex):
        return math.hypot(difference.real, difference.imag)
    if type(actual) is not type(expected) and actual % 1 == expected % 1 == 0:
        return float(abs(int(actual) - int(expected)))
    gap: float = abs(difference)
    return gap


def _largest_ratio(gaps: Gaps, known: float) -> float:
    """Infinite where a 0 was expected and something else was found."""
    ratios = np.divide(gaps.gap, gaps.size, out=FRESH.take(gaps.size.shape, gaps.size.dtype))
    largest = float(np.fmax.reduce(ratios, initial=0))
    if ratios.dtype == np.float64 or largest <= known:
        return largest
    where = np.flatnonzero(ratios == largest)[: None if largest == math.inf else 1]
    actual, expected = (in_float64(side[where]) for side in (gaps.actual, gaps.expected))
    return float((np.abs(actual - expected) / np.abs(expected)).max())
