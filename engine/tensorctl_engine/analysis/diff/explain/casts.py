"""Causes in which the bits of each element went through another byte order or dtype."""

from __future__ import annotations

import cmath
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tensorctl_engine.analysis.diff.explain.evidence import (
    allowance,
    holds_everywhere,
    modulus,
    on_one_side,
    plausible,
    telling_pairs,
)
from tensorctl_engine.analysis.diff.verdict import Why, WhyKind
from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.host.numerics import python_number, round_to, widen
from tensorctl_engine.backends.tally import Mismatch, Tally
from tensorctl_engine.core.dtypes import DTYPES, INT64, DType
from tensorctl_engine.core.side import ACTUAL, EXPECTED, Side
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.tolerance import EXACT, rounding_tolerance
from tensorctl_engine.core.workspace import Array

_FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_INTEGERS = ("int64", "int32", "uint32", "int16", "uint16", "int8", "uint8")
# A chance of one in a thousand.
_CONVINCING_BITS = 10


class _Guess(NamedTuple):
    side: Side  # whose values went through the rule
    rule: Callable[[Array], Array | None]
    how: str
    through: DType | None = None  # None for a swap of bytes


def explain_cast(actual: Tensor, expected: Tensor, judge: Judge, found: Tally) -> Why | None:
    """For tensors of one shape, in which `judge` has `found` mismatches.

    These causes leave no noise, so they must hold exactly, whatever the tolerance.
    """
    dtypes = judge.dtypes
    judge = Judge(dtypes, EXACT, coarser=judge.coarser, by_rounding=judge.coarser is not None)
    probes = [m for m in found.worst if cmath.isfinite(m.actual) and cmath.isfinite(m.expected)]
    sample = cache(partial(telling_pairs, actual, expected, changed=True))
    with np.errstate(all="ignore"):
        for guess in (*_byte_swaps(dtypes, found), *_casts(dtypes, probes)):
            side, through = guess.side, guess.through
            if through and through.inexact:
                results = widen(sample()[side.other], dtypes[side.other])
                if not _have_few_bits(results, through):
                    continue
            if not _fits(guess, judge, found.worst):
                continue
            if through and not _convinces(guess, through, sample()[side], dtypes[side]):
                continue
            if not holds_everywhere(actual, expected, judge, on_one_side(side, guess.rule)):
                continue
            if through:
                detail = f"{side.other.name} is {side.name} {guess.how} through {through}"
                return Why(WhyKind.CAST, detail)
            detail = f"the bytes of each {dtypes[0].real} in {side.name} are in the opposite order"
            return Why(WhyKind.BYTE_SWAPPED, detail)
    return None


def _byte_swaps(dtypes: tuple[DType, DType], found: Tally) -> list[_Guess]:
    if dtypes[ACTUAL].itemsize == 1 or dtypes[ACTUAL] != dtypes[EXPECTED]:
        return []
    if dtypes[ACTUAL].inexact and not found.clashes and 0 < (found.rel_l2 or 0) < 0.1:
        return []  # swapping a float's bytes changes its exponent
    return [
        _Guess(side, partial(_swapped, dtype=dtypes[side]), "swapped")
        for side in (ACTUAL, EXPECTED)
    ]


def _casts(dtypes: tuple[DType, DType], probes: list[Mismatch]) -> Iterator[_Guess]:
    """The casts that could have moved the values as far as `probes` show."""
    moves = [modulus(probe.actual - probe.expected) for probe in probes]
    floats = [DTYPES[name] for name in _FLOATS if _could_round(DTYPES[name], probes)]
    for side in (EXPECTED, ACTUAL):
        dtype = dtypes[side]
        for through in floats:
            # float16 and bfloat16 each lack values of the other.
            other_half = through != dtype and through.itemsize == dtype.real.itemsize == 2
            loses = through.precision < dtype.precision or other_half
            if loses and _have_few_bits([each.value_on(side.other) for each in probes], through):
                yield _Guess(side, partial(_rounded, through, dtype=dtype), "rounded", through)
                yield _Guess(side, partial(_truncated, through, dtype=dtype), "truncated", through)
        whole = all(probe.value_on(side.other).real % 1 == 0 for probe in probes)
        if dtype.kind == "float" and whole and all(move <= 2 for move in moves):
            yield _Guess(side, partial(_whole, dtype=dtype), "truncated", INT64)
            yield _Guess(side, partial(_nearest, dtype=dtype), "rounded", INT64)
        elif not dtype.inexact and all(move % 256 == 0 for move in moves):
            for through in (DTYPES[name] for name in _INTEGERS if name != dtype.name):
                yield _Guess(side, partial(_wrapped, through, dtype=dtype), "wrapped", through)


def _could_round(dtype: DType, probes: list[Mismatch]) -> bool:
    rtol, atol = rounding_tolerance(dtype)
    return all(
        modulus(probe.actual - probe.expected) <= 8 * (atol + rtol * modulus(probe.expected))
        for probe in probes
    )


def _have_few_bits(values: ArrayLike, dtype: DType) -> bool:
    """Whether that float's precision holds them. This spares most failures importing ml_dtypes."""
    fractions, _ = np.frexp(np.real(values).astype(np.float64))
    return not (np.ldexp(fractions, dtype.precision) % 1).any()


def _fits(guess: _Guess, judge: Judge, worst: tuple[Mismatch, ...]) -> bool:
    """A NaN is no probe, since its bytes were lost on the way here."""
    probes = [each for each in worst if not cmath.isnan(each.value_on(guess.side))]
    dtype = judge.dtypes[guess.side]
    results = guess.rule(np.array([each.value_on(guess.side) for each in probes], dtype.numpy))
    return results is not None and all(
        plausible(python_number(result), probe.value_on(guess.side.other), allowance(judge))
        for result, probe in zip(results, probes, strict=True)
    )


def _convinces(guess: _Guess, through: DType, changed: Array, dtype: DType) -> bool:
    """Whether elements that moved could not have done so by chance, as 1.0003 becomes 1."""
    if (results := guess.rule(changed)) is None:
        return False
    if guess.how == "wrapped":
        return int(np.count_nonzero(np.unique(results))) * 8 * through.itemsize >= _CONVINCING_BITS
    before, after = (_parts(each, dtype).astype(np.float64) for each in (changed, results))
    if through.inexact:
        bits = round_to(after, through).view(through.bits.numpy)
        steps = np.abs((bits ^ 1).view(through.numpy).astype(np.float64) - after)
        # A round number lies on every grid, so only one that needs this grid's last bits tells.
        telling = np.unique(bits[bits & 3 != 0]).size * (through.precision - 1)
    else:
        steps, telling = np.ones_like(after), 4 * np.unique(after).size
    moves = (np.abs(after - before) / steps)[after != before]
    return telling >= _CONVINCING_BITS and (not dtype.inexact or _look_like_rounding(moves))


def _look_like_rounding(moves: Array) -> bool:
    """Rounding moves values by anything up to half a step. Training has a size of its own.

    The bounds leave room for the luck of a few values, and for values that have few digits.
    """
    if not moves.size:
        return False
    least_mean = np.clip(0.25 - 0.36 / moves.size**0.5, 0.04, 0.18)
    least_max = min(0.45, 0.5 * 1e-3 ** (1 / moves.size))
    return bool(moves.mean() >= least_mean and moves.max() >= least_max)


def _parts(block: Array, dtype: DType) -> Array:
    return widen(block.view(dtype.real.numpy), dtype.real)


def _swapped(block: Array, dtype: DType) -> Array:
    return block.view(dtype.real.bits.numpy).byteswap().view(block.dtype)


def _rounded(through: DType, block: Array, dtype: DType) -> Array | None:
    return _as_stored(round_to(_parts(block, dtype), through).astype(np.float64), dtype)


def _truncated(through: DType, block: Array, dtype: DType) -> Array | None:
    values = _parts(block, dtype)
    nearest = round_to(values, through).copy()
    bits = nearest.view(through.bits.numpy)
    bits -= np.abs(widen(nearest, through)) > np.abs(values)
    return _as_stored(nearest.astype(np.float64), dtype)


def _whole(block: Array, dtype: DType) -> Array | None:
    return _as_stored(np.trunc(_parts(block, dtype)), dtype)


def _nearest(block: Array, dtype: DType) -> Array | None:
    return _as_stored(np.rint(_parts(block, dtype)), dtype)


def _wrapped(through: DType, block: Array, dtype: DType) -> Array:
    return block.astype(through.numpy).astype(dtype.numpy)


def _as_stored(values: Array, dtype: DType) -> Array | None:
    """Real values, or a complex dtype's parts, as `dtype`. None where an integer cannot be had."""
    if dtype.inexact:
        return round_to(values, dtype.real).view(dtype.numpy)
    limits = dtype.integer_range
    if not ((values == np.rint(values)) & (values >= limits.start) & (values < limits.stop)).all():
        return None
    return values.astype(dtype.numpy)
