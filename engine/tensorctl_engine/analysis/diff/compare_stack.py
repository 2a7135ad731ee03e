"""Comparing many small pairs at once. Those that do not plainly pass go to `compare`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorctl_engine.analysis.diff.compare import (
    Comparison,
    compare,
    compare_under,
    judges_for,
    passing_verdict,
)
from tensorctl_engine.analysis.diff.verdict import Verdict
from tensorctl_engine.analysis.gaps import steps_between
from tensorctl_engine.analysis.judge import Judge, unequal_bits
from tensorctl_engine.analysis.stacking import read_stack
from tensorctl_engine.analysis.tally import Tally
from tensorctl_engine.backends.host.numerics import widen
from tensorctl_engine.core.layout import Shape, unravel
from tensorctl_engine.core.tensor import Tensor, share_array
from tensorctl_engine.core.tolerance import Tolerance
from tensorctl_engine.core.workspace import FRESH, Array


def compare_stack(
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    tolerance: Tolerance | None,
    *,
    exact: bool,
    cast: bool,
) -> list[Comparison]:
    """What `compare` gives for each pair. Each side has one dtype and one shape, with elements."""
    dtypes, shape = (actual[0].dtype, expected[0].dtype), actual[0].shape
    stacks = [read_stack(side, FRESH).reshape(len(side), -1) for side in (actual, expected)]
    tallies: list[Tally | None] = [None] * len(actual)
    judges: dict[int, list[Judge]] = {}
    real_floats = all(dtype.kind == "float" for dtype in dtypes)
    if real_floats and shape == expected[0].shape and (cast or dtypes[0] == dtypes[1]):
        with np.errstate(all="ignore"):
            sizes = np.abs(widen(stacks[1], dtypes[1], FRESH)).mean(axis=1, dtype=np.float64)
            for at in np.flatnonzero(np.isfinite(sizes)).tolist():
                judges[at] = judges_for(dtypes, tolerance, sizes[at].item, exact=exact, cast=cast)
            if rows := list(judges):
                first_judges = [choices[0] for choices in judges.values()]
                passing = _passing_tallies(stacks[0][rows], stacks[1][rows], first_judges, shape)
                for at, found in zip(rows, passing, strict=True):
                    tallies[at] = found

    def alone(at: int) -> Comparison:
        # A view stays in its file, where `why` can look at the storage around it.
        first, second = (
            share_array(stack[at].reshape(tensor.shape)) if tensor.contiguous else tensor
            for stack, tensor in zip(stacks, (actual[at], expected[at]), strict=True)
        )
        if at in judges:
            return compare_under(first, second, judges[at], tolerance)
        return compare(first, second, tolerance, exact=exact, cast=cast)

    return [
        Comparison(Verdict(passing_verdict(found, tolerance)), True, found.judge, found)
        if found
        else alone(at)
        for at, found in enumerate(tallies)
    ]


def _passing_tallies(
    actual: Array, expected: Array, judges: list[Judge], shape: Shape
) -> list[Tally | None]:
    """None for each row that is not finite, or that the strictest of the judges fails."""
    strictest = min(judges, key=lambda judge: judge.tolerance)
    flags, gaps, grid = strictest(actual.reshape(-1), expected.reshape(-1), wide=True)

    def by_row(flat: Array) -> Array:
        return flat.reshape(actual.shape)

    failing = np.zeros(len(actual), np.bool_)
    for marks in (flags, gaps.nonfinite):
        if marks is not None:
            failing |= by_row(marks).any(axis=1)
    gap = by_row(gaps.gap)
    nothing: Array = np.zeros(len(actual), np.int64)
    identical: Any = nothing
    flushed = nothing
    if actual.dtype == expected.dtype:
        identical = ~by_row(unequal_bits(actual.reshape(-1), expected.reshape(-1))).any(axis=1)
    elif strictest.by_rounding:
        coarse = by_row(gaps.expected if strictest.coarser else gaps.actual)
        flushed = ((coarse == 0) & (gap != 0)).sum(axis=1)
    columns = (
        *(failing, identical, flushed, gap.max(axis=1), gap.argmax(axis=1)),
        np.fmax.reduce(gap / by_row(gaps.size), axis=1, initial=0),
        nothing if grid is None else by_row(steps_between(*grid)).max(axis=1),
    )
    tallies: list[Tally | None] = []
    for judge, *row in zip(judges, *(column.tolist() for column in columns), strict=True):
        found = Tally(judge, ())
        fails, same, found.rounded_to_zero, found.max_abs, at, found.max_rel, found.max_ulp = row
        found.identical, found.max_abs_at = (
            bool(same),
            unravel(at, shape) if found.max_abs else None,
        )
        tallies.append(None if fails else found)
    return tallies
