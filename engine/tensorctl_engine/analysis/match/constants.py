"""Finding the tensors that are another plus a constant, or times one."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import copysign, isfinite, sqrt

import numpy as np

from tensorctl_engine.analysis.match.derivations import sliced_derivations, whole_derivations
from tensorctl_engine.analysis.match.found import Found, Part, tensors_of, viewed_pair
from tensorctl_engine.analysis.match.search import Deriver, search
from tensorctl_engine.analysis.rules.operations import Add, Multiply
from tensorctl_engine.analysis.rules.rule import Rule
from tensorctl_engine.analysis.sampling import gather_each, sample_positions, spread
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.workspace import Array

_FEWEST_ELEMENTS = 4  # any two numbers are any other two plus or times something
_MOST_LEFT = 0.25  # of the squared error, for a constant to be worth verifying
_ROUNDING_SLACK = 1.5  # a round constant may leave this many times the error of the best
_MOST_TRIES = 3  # constants, for one pair
_MOST_WHOLES = 3  # for one part


def find_constants(found: Found) -> None:
    """Pair what is left in `found` by way of a constant, and mend the pairs that fail for one.

    Values cannot show whether a constant is meant, so each is a doubt.
    """
    for at, rule in enumerate(found.rules):
        if rule in found.failed and (mended := _with_constant(found, rule)):
            found.rules[at] = mended
    whole = partial(whole_derivations, rotary=False)
    _look(found, Side.ACTUAL, whole, sliced=False, correlation=1)
    _look(found, Side.ACTUAL, whole, sliced=False, correlation=-1)
    # Slices are slow to seek, and two models that have no pair at all are unrelated.
    for side in Side if found.rules else ():
        sliced = partial(sliced_derivations, edges=(), rotary=False)
        _look(found, side, sliced, sliced=True, correlation=1)


def _look(found: Found, side: Side, derive: Deriver, *, sliced: bool, correlation: int) -> None:
    parts, wholes, samples = found.unpaired(side), found.uncovered[side.other], found.samples[side]
    alike = search(parts, wholes, derive, samples, sliced=sliced, correlation=correlation)
    for name, candidates in alike.items():
        if not candidates.striking:
            continue
        part = Part(side, name)
        plain = [part.rule(whole, own[0]) for whole, own in candidates.derivations.items()]
        free = [rule for rule in plain if found.has_room(rule, side.other)][:_MOST_WHOLES]
        if rule := next(filter(None, (_with_constant(found, each) for each in free)), None):
            found.take(rule)


def _with_constant(found: Found, plain: Rule) -> Rule | None:
    """`plain` with a constant under which it passes, if there is one."""
    tensors = tensors_of(viewed_pair(plain, *found.sides))
    are_floats = all(tensor.dtype.kind == "float" for tensor in tensors)
    if plain.operation or not are_floats or tensors[0].size < _FEWEST_ELEMENTS:
        return None
    ours, theirs = gather_each(tensors, sample_positions(tensors[0].size))
    shape = found.sides[Side.EXPECTED][plain.expected].tensor.shape
    # Rounding comes last, so which side was computed from the other matters.
    rule = found.first_passing(
        plain._replace(operation=operation, computed_side=side)
        for side, source, result in ((Side.EXPECTED, theirs, ours), (Side.ACTUAL, ours, theirs))
        for operation in _fitted(source, result, shape)[:_MOST_TRIES]
    )
    if rule:
        equation = f"it is {rule.source} {rule.operation}"
        if rule.computed_side is Side.ACTUAL:
            equation = f"{rule.source} is its values {rule.operation}"
        found.doubts[rule] = f"{equation}, a constant that nothing predicts"
    return rule


def _fitted(source: Array, result: Array, shape: Shape) -> list[Add | Multiply]:
    """The operations that make one sample of the other, those with the roundest constants first."""
    if not (spread(source) and spread(result)):
        return []

    def error(operation: Add | Multiply) -> float:
        is_sum = isinstance(operation, Add)
        made = source + operation.constant if is_sum else source * operation.constant
        return float(np.square(result - made).sum())

    offset, factor = float(np.mean(result - source)), float(source @ result / (source @ source))
    fits: list[Add | Multiply] = [Add(offset), Multiply(factor)]
    best = min(fits, key=error)
    if not isfinite(best.constant) or not error(best) < _MOST_LEFT * error(Add(0)):
        return []
    limit = _ROUNDING_SLACK * error(best) + 1e-14 * float(result @ result)
    rounded = (type(best)(each) for each in dict.fromkeys(_roundings(best.constant, shape)))
    return [operation for operation in rounded if error(operation) <= limit]


def _roundings(constant: float, shape: Shape) -> Iterator[float]:
    """Constants that it may stand for. Models scale by the roots of their widths."""
    for digits in (1, 2):
        yield float(f"{constant:.{digits}g}")
    square = constant * constant
    widths = [*shape, round(square), round(1 / square)] if 1e-12 < square < 1e12 else []
    for width in filter(None, widths):
        yield copysign(sqrt(width), constant)
        yield copysign(1 / sqrt(width), constant)
    for digits in range(3, 10):
        yield float(f"{constant:.{digits}g}")
