"""How far apart two values may be."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from tensorctl_engine.core.dtypes import DType


class Tolerance(NamedTuple):
    """Close means `|actual - expected| <= atol + rtol * |expected|`."""

    rtol: float = 0.0
    atol: float = 0.0


EXACT = Tolerance()
# Masks are filled with -1e4 or less, which says nothing of how large the other values are.
MASKED_BELOW = -9e3

# Every other dtype is compared exactly.
_DEFAULTS = {
    "float64": Tolerance(1e-7, 1e-7),
    "float32": Tolerance(1.3e-6, 1e-5),
    "float16": Tolerance(1e-3, 1e-5),
    "bfloat16": Tolerance(1.6e-2, 1e-5),
}


def given_tolerance(rtol: float | None, atol: float | None) -> Tolerance | None:
    """Giving one makes the other 0."""
    return None if rtol is None and atol is None else Tolerance(rtol or 0.0, atol or 0.0)


@cache
def rounding_tolerance(dtype: DType) -> Tolerance:
    """What passes any value against itself rounded to this float or complex dtype."""
    half_step = 2.0**-dtype.precision
    return Tolerance(half_step * (1 + 2 * half_step), dtype.smallest_step)


def has_default(dtype: DType) -> bool:
    return dtype.real.name in _DEFAULTS


def default_tolerance(dtype: DType, scale: float) -> Tolerance:
    """The dtype's default, with its atol multiplied by `scale`, down to the smallest step."""
    if not has_default(dtype):
        return EXACT
    rtol, atol = _DEFAULTS[dtype.real.name]
    return Tolerance(rtol, max(atol * scale, dtype.smallest_step))
