"""Testing a guess about why two tensors differ: on a few elements first, then on every one."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorctl_engine.analysis.judge import Judge, Pairs, sweep_pairs
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array

# Rewrites a pair of blocks so that they match if the guess is right; None rules the guess out.
Rewrite = Callable[[Array, Array], tuple[Array, Array] | None]
SIDES = ("ACTUAL", "EXPECTED")


class Why(NamedTuple):
    kind: str
    detail: str


def plausible(actual: Any, expected: Any, judge: Judge) -> bool:
    """A loose test of two numbers, which passes whatever the judge would."""
    if not (cmath.isfinite(actual) and cmath.isfinite(expected)):
        return not (cmath.isfinite(actual) or cmath.isfinite(expected))
    rtol, atol = judge.tolerance
    if judge.by_rounding and judge.coarser is not None:
        rtol, atol = 2.0 ** -judge.dtypes[judge.coarser].precision, 2.0**-9
    return modulus(actual - expected) <= 2 * (atol + rtol * modulus(expected))


def modulus(number: complex) -> float:
    """`abs` raises where a complex modulus overflows."""
    return math.hypot(number.real, number.imag)


def holds_everywhere(
    actual: Tensor, expected: Tensor, judge: Judge, rewrite: Rewrite | None = None
) -> bool:
    def blocks_match(pairs: Pairs) -> bool:
        for _, first, second in pairs:
            blocks = rewrite(first, second) if rewrite else (first, second)
            if blocks is None:
                return False
            flags = judge(*blocks).mismatches
            if flags is not None and flags.any():
                return False
        return True

    return all(sweep_pairs(actual, expected, blocks_match, "explaining", share=1 / 3))
