"""How far apart two values may be."""

from __future__ import annotations

from typing import NamedTuple

from tensorctl_engine.core.dtypes import DType


class Tolerance(NamedTuple):
    """Close means `|actual - expected| <= atol + rtol * |expected|`."""

    rtol: float = 0.0
    atol: float = 0.0


EXACT = Tolerance()

# The tolerance, and the dtype's smallest step. Every other dtype is compared exactly.
_DEFAULTS = {
    "float64": (Tolerance(1e-7, 1e-7), 2.0**-1074),
    "float32": (Tolerance(1.3e-6, 1e-5), 2.0**-149),
    "float16": (Tolerance(1e-3, 1e-5), 2.0**-24),
    "bfloat16": (Tolerance(1.6e-2, 1e-5), 2.0**-133),
}


def given_tolerance(rtol: float | None, atol: float | None) -> Tolerance | None:
    """Giving one makes the other 0."""
    return None if rtol is None and atol is None else Tolerance(rtol or 0.0, atol or 0.0)


def has_default(dtype: DType) -> bool:
    return dtype.real.name in _DEFAULTS


def default_tolerance(dtype: DType, scale: float) -> Tolerance:
    """The dtype's default, with its atol multiplied by `scale`."""
    (rtol, atol), smallest_step = _DEFAULTS.get(dtype.real.name, (EXACT, 0.0))
    return Tolerance(rtol, max(atol * scale, smallest_step))
