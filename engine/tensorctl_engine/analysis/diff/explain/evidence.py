"""Testing a guess about why two tensors differ: on a few elements first, then on every one."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensorctl_engine.analysis.statistics import statistics
from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.host.rows import Rows, sweep_rows
from tensorctl_engine.backends.host.tally import Rewrite, tally
from tensorctl_engine.backends.tally import Norms, Tally
from tensorctl_engine.core.blocks import memory_boxes
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.tolerance import Tolerance, rounding_tolerance
from tensorctl_engine.core.workspace import Array, Workspace

SIDES = ("ACTUAL", "EXPECTED")
_SAMPLE_ELEMENTS = 1 << 12
_MOSTLY_ENOUGH = 2 * _SAMPLE_ELEMENTS


def allowance(judge: Judge) -> Tolerance:
    """A tolerance that passes whatever the judge would."""
    if judge.by_rounding and judge.coarser is not None:
        return rounding_tolerance(judge.dtypes[judge.coarser])
    return Tolerance(*(bound * (1 + 1e-9) for bound in judge.tolerance))


def plausible(actual: Any, expected: Any, tolerance: Tolerance) -> bool:
    """Whether two numbers are close, or are both not finite."""
    if not (cmath.isfinite(actual) and cmath.isfinite(expected)):
        return not (cmath.isfinite(actual) or cmath.isfinite(expected))
    return modulus(actual - expected) <= tolerance.atol + tolerance.rtol * modulus(expected)


def modulus(number: complex) -> float:
    """`abs` raises where a complex modulus overflows."""
    return math.hypot(number.real, number.imag)


def holds_everywhere(
    actual: Tensor,
    expected: Tensor,
    judge: Judge,
    rewrite: Rewrite | None = None,
    *,
    instead_of: Tally | None = None,
) -> bool:
    """Whether `judge` passes every pair once `rewrite` has changed it.

    With `instead_of`, most of that error must be gone too, or a loose judge would pass any guess.
    """
    left = tally(actual, expected, judge, rewrite, until_mismatch=True)
    return not left.mismatches and (instead_of is None or explains(left, instead_of))


def on_one_side(side: Side, change: Callable[[Array], Array | None]) -> Rewrite:
    """A rewrite that leaves the other side as it is."""

    def rewrite(actual: Array, expected: Array, _: Workspace) -> tuple[Array, Array] | None:
        if (block := change((actual, expected)[side])) is None:
            return None
        return side.paired(block, (actual, expected)[side.other])

    return rewrite


def explains(left: Tally, found: Tally) -> bool:
    """Whether the error that is `left` under a guess is well below what was `found` without it."""
    return bool(found.clashes) or left.norms.distance <= found.norms.distance / 2


def error_of_a_constant(tensor: Tensor) -> Tally:
    """What a guess must do better than, where the shapes differ and no error was measured."""
    return Tally(norms=Norms(distance=statistics(tensor).std or 0.0))


def are_flags(values: Iterable[Any]) -> bool:
    """Masks and one-hot vectors have so few values that two often agree by chance."""
    return all(value in (0, 1) for value in values)


def telling_pairs(actual: Tensor, expected: Tensor, *, changed: bool) -> tuple[Array, Array]:
    """The first few thousand finite pairs that differ or, without `changed`, are not both zero.

    Each side is as `widen` takes it.
    """
    if actual.size > _MOSTLY_ENOUGH:
        start = next(memory_boxes(actual.layout, _MOSTLY_ENOUGH))
        pairs = telling_pairs(actual.window(start), expected.window(start), changed=changed)
        if len(pairs[0]) >= _SAMPLE_ELEMENTS:
            return pairs

    def pick(blocks: Rows, workspace: Workspace) -> list[Any]:
        picked: list[Any] = []
        for _, (first, second) in blocks:
            found = Judge((actual.dtype, expected.dtype)).measure(first, second, workspace)
            telling = found.distances.distance != 0
            if not changed:
                telling |= found.distances.magnitude != 0
            if found.distances.nonfinite is not None:
                telling &= ~found.distances.nonfinite
            where = np.flatnonzero(telling)[:_SAMPLE_ELEMENTS]
            picked.append((first[0, where], second[0, where]))
            if sum(len(each) for each, _ in picked) >= _SAMPLE_ELEMENTS:
                break
        return picked

    parts = []
    for run in sweep_rows([actual, expected], pick, "explaining"):
        parts += run
        if sum(len(each) for each, _ in parts) >= _SAMPLE_ELEMENTS:
            break
    first, second = (np.concatenate(side) for side in zip(*parts, strict=True))
    return first, second
