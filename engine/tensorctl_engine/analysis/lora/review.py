"""Whether a quantised merge holds its adapter at the right scale.

An adapter's change can be far smaller than a quantisation's error, so that every element passes
with or without it. But that error is noise, and what is left of a wrong scale is not: over many
elements, the slope of the residue on the change shows it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.diff.computed_pair import ComputedPair
from tensorctl_engine.analysis.diff.pairing import Pair
from tensorctl_engine.analysis.diff.verdict import Comparison, Criteria, Verdict, Why
from tensorctl_engine.analysis.lora.causes import Fit, fitted_scale, scale_cause
from tensorctl_engine.analysis.rules.computed import as_worked_in, computation_of
from tensorctl_engine.analysis.rules.operations import AddLowRank, Multiply
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.workspace import Workspace
from tensorctl_engine.runtime.schedule import run_jobs
from tensorctl_engine.runtime.sweep import Blocks, sweep

# A slope passes within this, plus so many standard errors. See tools/calibration/lora.py.
SLOPE_MARGIN = 0.05
STANDARD_ERRORS = 5
# There is no verdict unless a merge at half its scale would fail.
WIDEST_LIMIT = 0.4


class Sums(NamedTuple):
    """Of products of the merged weight, the adapter's change, and the stored weight's residue."""

    change_change: float = 0.0
    change_weight: float = 0.0
    weight_weight: float = 0.0
    residue_change: float = 0.0
    residue_weight: float = 0.0
    residue_change_squared: float = 0.0

    def __add__(self, other: Sums) -> Sums:  # type: ignore[override]
        return Sums(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    def without_shrinkage(self) -> Sums:
        """Coarse encodings shrink a weight a little, which says nothing about the adapter."""
        share = self.weight_weight and self.change_weight / self.weight_weight
        return Sums(
            change_change=max(0.0, self.change_change - share * self.change_weight),
            residue_change=self.residue_change - share * self.residue_weight,
            residue_change_squared=self.residue_change_squared,
        )

    @property
    def slope(self) -> float:
        """How much more than the right change the stored weight holds."""
        return self.change_change and self.residue_change / self.change_change

    @property
    def error(self) -> float:
        return self.change_change and math.sqrt(self.residue_change_squared) / self.change_change

    @property
    def limit(self) -> float:
        return SLOPE_MARGIN + STANDARD_ERRORS * self.error

    @property
    def passes(self) -> bool:
        return abs(self.slope) <= self.limit

    @property
    def is_vague(self) -> bool:
        return self.limit > WIDEST_LIMIT


def reviewed(
    pairs: Sequence[Pair], comparisons: Sequence[Comparison], criteria: Sequence[Criteria]
) -> list[Comparison]:
    """The `comparisons` of those `pairs`, less the passes that only a quantisation's error gave."""
    merges = {
        at: merge
        for at, pair in enumerate(pairs)
        if comparisons[at].passed
        and criteria[at]._replace(cast=False) == Criteria()
        and (merge := _quantized_merge(pair))
    }
    listed = list(merges.values())
    jobs = [(merge.stored, merge.computed) for merge in listed]
    measured = run_jobs(lambda at: sums_by_dtype(listed[at]), jobs, "fitting the adapter")
    found = list(comparisons)
    unsettled = {}
    for at, sums in zip(merges, measured, strict=True):
        if any(each.passes for each in sums.values()):
            unsettled[at] = sums
        else:
            found[at] = _failed(found[at], _cause(merges[at], sums))
    if not unsettled:
        return found
    pooled = _pooled(list(unsettled.values()))
    best = min(pooled, key=lambda sums: abs(sums.slope))
    for at in unsettled:
        if not any(sums.passes for sums in pooled):
            found[at] = _failed(found[at], _cause_by_slope(best))
        elif best.is_vague:
            found[at] = found[at]._replace(
                doubt="the adapter changes the weights too little to be seen through their "
                "quantisation; check the merge before it is quantised, and this against that"
            )
    return found


def sums_by_dtype(pair: ComputedPair) -> dict[DType, Sums]:
    """For each dtype in which the merge may have been made before it was quantised."""
    return {working: _sums(pair, working) for working in pair.working_dtypes()}


def _quantized_merge(pair: Pair) -> ComputedPair | None:
    if not (pair.actual and pair.expected):
        return None
    tensors = pair.actual.tensor, pair.expected.tensor
    if not any(map(computation_of, tensors)):
        return None
    merge = ComputedPair.of(*tensors)
    is_merge = isinstance(merge.computation.operation, AddLowRank)
    return merge if is_merge and merge.is_quantized else None


def _sums(pair: ComputedPair, working: DType) -> Sums:
    def add_up(blocks: Blocks, workspace: Workspace) -> Sums:
        total = Sums()
        for _, arrays in blocks:
            stored, weight, base = (array.astype(np.float64, order="C").ravel() for array in arrays)
            with np.errstate(all="ignore"):
                residue, change = stored - weight, weight - base
                both = residue * change
                factors = [(change, change), (change, weight), (weight, weight)]
                factors += [(residue, change), (residue, weight), (both, both)]
                total += Sums(*(float(first @ second) for first, second in factors))
        return total

    merged = as_worked_in(pair.computed, working)
    base = as_worked_in(pair.with_operation(Multiply(1)).computed, working)
    parts = sweep([pair.stored, merged, base], add_up, label="fitting", elements=1 << 17)
    return sum(parts, Sums()).without_shrinkage()


def _pooled(measured: Sequence[dict[DType, Sums]]) -> list[Sums]:
    """One tool made them all. Where a tensor lacks a dtype, its finest stands in."""
    dtypes = dict.fromkeys(dtype for sums in measured for dtype in sums)
    return [
        sum((sums.get(dtype) or next(iter(sums.values())) for sums in measured), Sums())
        for dtype in dtypes
    ]


def _cause(pair: ComputedPair, measured: dict[DType, Sums]) -> Why:
    product = pair.computation.operation
    assert isinstance(product, AddLowRank)
    best = min(measured.values(), key=lambda sums: abs(sums.slope))
    fit = fitted_scale(pair, product)
    if fit and fit.error < 0.1 * abs(best.slope) and abs(fit.scale - 1) > SLOPE_MARGIN:
        return scale_cause(fit.round_scales()[0], about=True)
    return _cause_by_slope(best)


def _cause_by_slope(sums: Sums) -> Why:
    fit = Fit(scale=1 + sums.slope, error=sums.error + SLOPE_MARGIN / 5, misfit=0)
    return scale_cause(fit.round_scales()[0], about=True)


def _failed(passed: Comparison, why: Why) -> Comparison:
    return passed._replace(verdict=Verdict.DIFFERENT, why=why)
