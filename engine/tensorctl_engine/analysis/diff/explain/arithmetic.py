"""Causes in which one constant multiplies every element, or is added to it."""

from __future__ import annotations

import cmath
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from tensorctl_engine.analysis.diff.explain.evidence import (
    allowance,
    holds_everywhere,
    modulus,
    on_one_side,
    telling_pairs,
)
from tensorctl_engine.analysis.diff.verdict import Why, WhyKind
from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.host.numerics import in_float64, widen
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.dtypes import COMPLEX128, FLOAT64
from tensorctl_engine.core.side import ACTUAL, EXPECTED
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.tolerance import Tolerance, rounding_tolerance
from tensorctl_engine.core.workspace import Array, Workspace

Operation = Callable[[Any, Any], Any]

_WORDS = {operator.mul: (WhyKind.SCALED, "times"), operator.add: (WhyKind.SHIFTED, "plus")}
# Beyond the one element that any constant would fit, this many bits of error must go away.
_CONVINCING_BITS = 8
# Some constant joins any two numbers, so that only a short one tells.
_MOST_DIGITS_FOR_ONE_VALUE = 3


class _Fit(NamedTuple):
    why: Why
    error: float = 0.0


def explain_arithmetic(actual: Tensor, expected: Tensor, judge: Judge, found: Tally) -> Why | None:
    """For tensors of one shape, in which `judge` has `found` mismatches."""
    if found.clashes or judge.dtypes[EXPECTED].kind == "bool":
        return None
    if not found.norms.actual:
        return Why(WhyKind.SCALED, "ACTUAL is all zeros")
    if found.mismatches == 1 and found.norms.mean_distance * found.norms.pairs <= 2 * found.max_abs:
        return None  # the error lies in one element
    ours, theirs = found.worst[0].actual, found.worst[0].expected
    estimates = {operator.mul: ours / theirs if theirs else cmath.nan, operator.add: ours - theirs}
    floats = actual.dtype.inexact or expected.dtype.inexact
    sample = cache(partial(_sample, actual, expected))
    explain = partial(_of_floats, sample) if floats else _of_integers
    with np.errstate(all="ignore"):
        fits = [
            explain(actual, expected, judge, operation, estimate)
            for operation, estimate in estimates.items()
            if cmath.isfinite(estimate) and _suits_the_worst(operation, estimate, judge, found)
        ]
    # Where the values are all much alike, both may fit.
    best = min(filter(None, fits), key=lambda fit: fit.error, default=None)
    return best.why if best else None


def _noise(judge: Judge) -> Tolerance:
    """What the judge allows, or else what rounding both sides would leave."""
    floors = [rounding_tolerance(dtype if dtype.inexact else FLOAT64) for dtype in judge.dtypes]
    doubled = [Tolerance(4 * rtol, 2 * atol) for rtol, atol in floors]
    return Tolerance(*map(max, allowance(judge), *doubled))


def _suits_the_worst(operation: Operation, estimate: Any, judge: Judge, found: Tally) -> bool:
    rtol, atol = _noise(judge)
    sizes = max(modulus(m.actual) + modulus(m.expected) for m in found.worst)
    misses = (modulus(m.actual - operation(m.expected, estimate)) for m in found.worst)
    return max(misses) <= 4 * (atol + rtol * sizes)


def _of_integers(
    actual: Tensor, expected: Tensor, judge: Judge, operation: Operation, estimate: Any
) -> _Fit | None:
    """Whole constants are tried exactly, by multiplying whichever side is the smaller."""
    side = ACTUAL if operation is operator.mul and 0 < abs(estimate) < 1 else EXPECTED
    constant, dtype = round(1 / estimate if side == ACTUAL else estimate), judge.dtypes[side]

    def applied(block: Array) -> Array | None:
        ends = (operation(int(end), constant) for end in (block.min(), block.max()))
        if any(end not in dtype.integer_range for end in ends):
            return None
        # This may wrap on the way, once the result is known to fit.
        bits = block.view(dtype.bits.numpy)
        result: Array = operation(bits, bits.dtype.type(constant % 2 ** (8 * dtype.itemsize)))
        return result.view(block.dtype)

    if not holds_everywhere(actual, expected, Judge(judge.dtypes), on_one_side(side, applied)):
        return None
    kind, word = _WORDS[operation]
    return _Fit(Why(kind, f"{side.other.name} is {side.name} {word} {constant}"))


def _sample(actual: Tensor, expected: Tensor) -> tuple[Array, Array]:
    ours, theirs = telling_pairs(actual, expected, changed=False)
    return in_float64(widen(ours, actual.dtype)), in_float64(widen(theirs, expected.dtype))


def _of_floats(
    sample: Callable[[], tuple[Array, Array]],
    actual: Tensor,
    expected: Tensor,
    judge: Judge,
    operation: Operation,
    estimate: Any,
) -> _Fit | None:
    ours, theirs = sample()
    precision = min(dtype.precision for dtype in (*judge.dtypes, FLOAT64) if dtype.inexact)
    rounding = 2.0**-precision
    floor = rounding * np.abs(ours) + FLOAT64.smallest_step

    def misses(constant: complex) -> Array:
        missed: Array = np.abs(ours - operation(theirs, constant)) + floor
        return missed

    # Least squares, in which the elements' noise averages out.
    if operation is operator.mul:
        fitted = (np.vdot(theirs, ours) / np.vdot(theirs, theirs)).item()
    else:
        fitted = np.mean(ours - theirs).item()
    best = fitted if cmath.isfinite(fitted) else estimate
    # People's constants mostly have few digits, so take the fewest that fit as well.
    good_enough = 1.02 * misses(best).sum()
    # The program that applied it may have rounded it to float32 first.
    same_within = min(rounding, 2.0**-24) * modulus(best)
    most_digits = 17 if (theirs != theirs[:1]).any() else _MOST_DIGITS_FOR_ONE_VALUE
    texts = (f"{best:.{digits}g}" for digits in range(1, most_digits + 1))
    for constant in map(type(best), texts):
        if modulus(constant - best) <= same_within or misses(constant).sum() <= good_enough:
            break
    else:
        return None
    gains = np.log2((np.abs(ours - theirs) + floor) / misses(constant)).clip(-8, 8)
    if not (gains.size and gains.mean() >= 1 and gains.sum() - gains.max() >= _CONVINCING_BITS):
        return None

    rtol, atol = _noise(judge)
    if operation is operator.mul:
        atol *= min(1.0, modulus(constant))  # or any two tensors would pass, times almost 0
    else:
        atol += 2 * rounding * modulus(constant)
    wide = COMPLEX128 if "c" in (theirs.dtype.kind, np.array(constant).dtype.kind) else FLOAT64

    def rewrite(first: Array, second: Array, workspace: Workspace) -> tuple[Array, Array]:
        return first, operation(in_float64(widen(second, expected.dtype, workspace)), constant)

    lenient = Judge((actual.dtype, wide), Tolerance(rtol, atol))
    if not holds_everywhere(actual, expected, lenient, rewrite):
        return None
    kind, word = _WORDS[operation]
    text = str(constant).strip("()").removesuffix(".0")
    return _Fit(Why(kind, f"ACTUAL is EXPECTED {word} {text}"), misses(constant).sum())
