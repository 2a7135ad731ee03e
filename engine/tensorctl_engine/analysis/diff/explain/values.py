"""Explanations in which one rule turns each expected value into the actual one."""

from __future__ import annotations

import cmath
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorctl_engine.analysis.diff.explain.evidence import (
    SIDES,
    Why,
    holds_everywhere,
    modulus,
    plausible,
)
from tensorctl_engine.analysis.judge import ACTUAL, EXPECTED, Judge
from tensorctl_engine.analysis.tally import Mismatch
from tensorctl_engine.backends.host.numerics import in_float64, python_number, round_to, widen
from tensorctl_engine.core.blocks import memory_boxes
from tensorctl_engine.core.dtypes import DTYPES, DType
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.tolerance import Tolerance
from tensorctl_engine.core.workspace import FRESH, Array

_SAMPLE_ELEMENTS = 1 << 12
# For each float to try, the size below which its steps stop shrinking.
_FLOAT_FLOORS = {
    "float64": 2.0**-1022,
    "float32": 2.0**-126,
    "float16": 2.0**-14,
    "bfloat16": 2.0**-126,
    "float8_e4m3fn": 2.0**-6,
    "float8_e5m2": 2.0**-14,
}
_INTEGERS = ("int64", "int32", "uint32", "int16", "uint16", "int8", "uint8")


class _Guess(NamedTuple):
    why: Why
    side: int  # whose blocks the rule rewrites
    rule: Callable[[Array, DType], Array | None]
    judge: Judge


def explain_values(
    actual: Tensor, expected: Tensor, judge: Judge, worst: Sequence[Mismatch]
) -> Why | None:
    finite = [m for m in worst if cmath.isfinite(m.actual) and cmath.isfinite(m.expected)]
    guesses = [_byte_swaps(judge, worst[0]), _casts(judge, finite)]
    if len(finite) == len(worst) and judge.dtypes[EXPECTED].kind != "bool":
        guesses += [
            _scalings(actual, expected, judge, worst),
            _shifts(actual, expected, judge, worst),
        ]
    for guess in (guess for group in guesses for guess in group):
        if holds_everywhere(actual, expected, guess.judge, partial(_rewritten, guess)):
            return guess.why
    return None


def _rewritten(guess: _Guess, actual: Array, expected: Array) -> tuple[Array, Array] | None:
    block = guess.rule((actual, expected)[guess.side], guess.judge.dtypes[guess.side])
    if block is None:
        return None
    return (block, expected) if guess.side == ACTUAL else (actual, block)


def _byte_swaps(judge: Judge, worst: Mismatch) -> Iterator[_Guess]:
    dtype = judge.dtypes[ACTUAL]
    if dtype.itemsize == 1 or dtype != judge.dtypes[EXPECTED]:
        return
    # The probe is whichever side is a number, since a NaN's bytes were lost on the way here.
    for side in (ACTUAL, EXPECTED):
        value, other = (worst.actual, worst.expected)[:: 1 - 2 * side]
        swapped = python_number(_swapped(np.array([value], dtype.numpy), dtype)[0])
        if cmath.isnan(value) or plausible(swapped, other, judge):
            detail = f"the bytes of each {dtype.real} in {SIDES[side]} are in the opposite order"
            yield _Guess(Why("byte-swapped", detail), side, _swapped, judge)


def _swapped(block: Array, dtype: DType) -> Array:
    return block.view(dtype.real.bits.numpy).byteswap().view(block.dtype)


def _casts(judge: Judge, probes: Sequence[Mismatch]) -> Iterator[_Guess]:
    gaps = [
        (modulus(m.actual - m.expected), modulus(m.actual) + modulus(m.expected)) for m in probes
    ]
    rtol, atol = judge.tolerance
    floats = [
        DTYPES[name]
        for name, floor in _FLOAT_FLOORS.items()
        if all(
            gap <= (2.0 ** (2 - DTYPES[name].precision) + rtol) * (size + floor) + atol
            for gap, size in gaps
        )
    ]
    for side in (EXPECTED, ACTUAL):
        dtype = judge.dtypes[side]
        rules = [
            (how, through, rule)
            for through in floats
            if through.precision < dtype.precision or through.itemsize == dtype.real.itemsize == 2
            for how, rule in (("rounded", _rounded), ("truncated", _truncated))
        ]
        if dtype.kind == "float" and all(gap <= 1 + atol + rtol * size for gap, size in gaps):
            rules += [
                ("truncated", DTYPES["int64"], _whole),
                ("rounded", DTYPES["int64"], _nearest),
            ]
        elif not dtype.inexact and all(gap % 256 == 0 for gap, _ in gaps):
            narrower = (DTYPES[name] for name in _INTEGERS if name != dtype.name)
            rules += [("wrapped", through, _wrapped) for through in narrower]
        for how, through, rule in rules:
            detail = f"{SIDES[1 - side]} is {SIDES[side]} {how} through {through}"
            guess = _Guess(Why("cast", detail), side, partial(rule, through), judge)
            if _fits(guess, probes):
                yield guess


def _fits(guess: _Guess, probes: Sequence[Mismatch]) -> bool:
    if not probes:
        return True
    pairs = [(m.actual, m.expected)[:: 1 - 2 * guess.side] for m in probes]
    dtype = guess.judge.dtypes[guess.side]
    with np.errstate(all="ignore"):
        results = guess.rule(np.array([value for value, _ in pairs], dtype.numpy), dtype)
    return results is not None and all(
        plausible(python_number(result), other, guess.judge)
        for result, (_, other) in zip(results, pairs, strict=True)
    )


def _parts(block: Array, dtype: DType) -> Array:
    return widen(block.view(dtype.real.numpy), dtype.real, FRESH)


def _back(values: Array, dtype: DType) -> Array | None:
    """Real values, or a complex dtype's parts, as `dtype`. None where an integer cannot be had."""
    if dtype.inexact:
        return round_to(values, dtype.real).view(dtype.numpy)
    limits = dtype.integer_range
    if not ((values == np.rint(values)) & (values >= limits.start) & (values < limits.stop)).all():
        return None
    return values.astype(dtype.numpy)


def _rounded(through: DType, block: Array, dtype: DType) -> Array | None:
    return _back(round_to(_parts(block, dtype), through).astype(np.float64), dtype)


def _truncated(through: DType, block: Array, dtype: DType) -> Array | None:
    values = _parts(block, dtype)
    nearest = round_to(values, through).copy()
    bits = nearest.view(through.bits.numpy)
    bits -= np.abs(widen(nearest, through, FRESH)) > np.abs(values)
    return _back(nearest.astype(np.float64), dtype)


def _whole(through: DType, block: Array, dtype: DType) -> Array | None:
    return _back(np.trunc(_parts(block, dtype)), dtype)


def _nearest(through: DType, block: Array, dtype: DType) -> Array | None:
    return _back(np.rint(_parts(block, dtype)), dtype)


def _wrapped(through: DType, block: Array, dtype: DType) -> Array:
    return block.astype(through.numpy).astype(dtype.numpy)


def _scalings(
    actual: Tensor, expected: Tensor, judge: Judge, worst: Sequence[Mismatch]
) -> Iterator[_Guess]:
    """Under a scaling the worst element is the largest, which gives the best estimate."""
    if not all(m.expected for m in worst):
        return
    estimate = worst[0].actual / worst[0].expected
    if not cmath.isfinite(estimate) or not _steady(worst, judge, lambda value: value * estimate):
        return
    if not any(dtype.inexact for dtype in judge.dtypes) and estimate:
        # Whole factors are tried exactly, and by multiplying whichever side is the smaller.
        side, factor = (EXPECTED, estimate) if abs(estimate) >= 1 else (ACTUAL, 1 / estimate)
        detail = f"{SIDES[1 - side]} is {SIDES[side]} times {round(factor)}"
        rule = partial(_exactly, operator.mul, round(factor))
        yield _Guess(Why("scaled", detail), side, rule, judge)
    rtol, atol = judge.tolerance
    # Without this, any two tensors would pass for a scaling by almost 0.
    scaled = judge._replace(tolerance=Tolerance(rtol, atol * min(1.0, modulus(estimate))))
    sampled = _sampled(actual, expected, lambda a, e: np.vdot(e, a) / np.vdot(e, e))
    for factor in _tidy_first(estimate, sampled):
        detail = f"ACTUAL is EXPECTED times {factor:.7g}" if factor else "ACTUAL is all zeros"
        rule = partial(_computed, np.multiply, factor)
        yield _Guess(Why("scaled", detail), EXPECTED, rule, scaled)


def _shifts(
    actual: Tensor, expected: Tensor, judge: Judge, worst: Sequence[Mismatch]
) -> Iterator[_Guess]:
    estimate = worst[0].actual - worst[0].expected
    if not cmath.isfinite(estimate) or not _steady(worst, judge, lambda value: value + estimate):
        return
    if isinstance(estimate, int):
        why = Why("shifted", f"ACTUAL is EXPECTED plus {estimate}")
        yield _Guess(why, EXPECTED, partial(_exactly, operator.add, estimate), judge)
        return
    for shift in _tidy_first(estimate, _sampled(actual, expected, lambda a, e: np.mean(a - e))):
        rule = partial(_computed, np.add, shift)
        yield _Guess(Why("shifted", f"ACTUAL is EXPECTED plus {shift:.7g}"), EXPECTED, rule, judge)


def _steady(worst: Sequence[Mismatch], judge: Judge, predict: Callable[[Any], Any]) -> bool:
    """Whether an estimate from the worst element suits the next worst, rounding allowed for."""
    rtol, atol = judge.tolerance
    rounding = max(
        2.0 ** (1 - min(d.precision, 53)) if d.inexact else 2.0**-52 for d in judge.dtypes
    )
    sizes = max(modulus(m.actual) + modulus(m.expected) for m in worst)
    slack = 4 * (atol + (rtol + rounding) * sizes)
    return all(modulus(m.actual - predict(m.expected)) <= slack for m in worst)


def _sampled(actual: Tensor, expected: Tensor, fit: Callable[[Array, Array], Any]) -> Any:
    """A least-squares estimate from the first elements, in which their noise averages out."""
    box = next(memory_boxes(actual.layout, _SAMPLE_ELEMENTS))
    with np.errstate(all="ignore"):
        first, second = (
            in_float64(widen(tensor.read(box), tensor.dtype, FRESH)).reshape(-1)
            for tensor in (actual, expected)
        )
        finite = np.isfinite(first) & np.isfinite(second)
        return fit(first[finite], second[finite]).item() if finite.any() else cmath.nan


def _tidy_first(*estimates: Any) -> list[Any]:
    """The constants to try: people's factors and offsets mostly have few digits."""
    usable = [estimate for estimate in estimates if cmath.isfinite(estimate)]
    tidy = [type(value)(f"{value:.{digits}g}") for digits in (2, 5) for value in usable[:1]]
    return list(dict.fromkeys(tidy + usable[::-1]))


def _computed(operation: np.ufunc, constant: complex, block: Array, dtype: DType) -> Array | None:
    values = widen(block, dtype, FRESH)
    result = operation(in_float64(values), constant)
    if not dtype.inexact and constant and np.abs(values, dtype=np.float64).max() > 2**53:
        return None
    if dtype.kind == "complex":
        return round_to(result, dtype)
    return None if result.dtype.kind == "c" else _back(result, dtype)


def _exactly(
    operation: Callable[[Any, Any], Any], constant: int, block: Array, dtype: DType
) -> Array | None:
    """Integer arithmetic, which may wrap on the way once the result is known to fit."""
    ends = (operation(int(end), constant) for end in (block.min(), block.max()))
    if any(end not in dtype.integer_range for end in ends):
        return None
    bits = block.view(dtype.bits.numpy)
    result: Array = operation(bits, bits.dtype.type(constant % 2 ** (8 * dtype.itemsize)))
    return result.view(block.dtype)
