"""Each reduction, as passes over the elements and the arithmetic that finishes them."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorctl_engine.backends.base import Backend, Fold, FoldKind, PlacedArray
from tensorctl_engine.core.dtypes import FLOAT32, FLOAT64, INT64, UINT64, DType
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.ops.moments import moments

# A power of two, which scales exactly. It brings any float64 sum into range.
_SUM_SCALE = 2.0**-64


class Passes(NamedTuple):
    """A part of a tensor that holds all the elements of some outputs."""

    backend: Backend
    tensor: Tensor
    axes: tuple[int, ...]

    @property
    def length(self) -> int:
        """How many elements go into each output."""
        return math.prod(self.tensor.shape[axis] for axis in self.axes)

    def run(self, kind: FoldKind, **terms: Any) -> PlacedArray:
        return self.backend.fold(self.tensor, self.axes, Fold(kind, **terms))

    def by_parts(self) -> Passes:
        """A complex tensor as real, with its two parts along one more kept axis."""
        if self.tensor.dtype.kind != "complex":
            return self
        return self._replace(tensor=self.tensor.split_into(self.tensor.dtype.real))


def _float_sum(passes: Passes, divisor: int) -> PlacedArray:
    xp = passes.backend.xp
    total = passes.run("sum")
    total /= divisor
    if passes.tensor.dtype != FLOAT64 or (finite := xp.isfinite(total)).all():
        return total
    scaled = passes.run("sum", scale=_SUM_SCALE) / divisor
    if divisor == passes.length:
        # A mean of finite values is finite, even where rounding says otherwise.
        largest = sys.float_info.max * _SUM_SCALE
        scaled = xp.where(xp.isfinite(scaled), xp.clip(scaled, -largest, largest), scaled)
    return xp.where(finite, total, scaled / _SUM_SCALE)


def _integer_sum(passes: Passes) -> tuple[PlacedArray, PlacedArray | None]:
    """The sum modulo 2^64, and how many times 2^64 that is short of the truth, if it can be."""
    dtype = passes.tensor.dtype
    wrapped = passes.run("wrapping_sum")
    if dtype.kind == "uint":
        wrapped = wrapped.view(np.uint64)
    if passes.length << dtype.precision <= 1 << 63:
        return wrapped, None
    # The float64 sum is rough, but far closer than the 2^63 that would mislead this.
    return wrapped, passes.backend.xp.rint((passes.run("sum") - wrapped) / 2.0**64)


def _sum(passes: Passes) -> PlacedArray:
    if passes.tensor.dtype.inexact:
        return _float_sum(passes.by_parts(), 1)
    wrapped, wraps = _integer_sum(passes)
    if wraps is not None and wraps.any():
        raise UsageError(
            f"the sum overflows {wrapped.dtype}; take the mean, or convert to float64 first"
        )
    return wrapped


def _mean(passes: Passes) -> PlacedArray:
    if passes.tensor.dtype.inexact:
        return _float_sum(passes.by_parts(), passes.length)
    wrapped, wraps = _integer_sum(passes)
    total = wrapped.astype(np.float64)
    return (total if wraps is None else total + wraps * 2.0**64) / passes.length


def _std(passes: Passes) -> PlacedArray:
    deviation = _real_std(passes.by_parts())
    if passes.tensor.dtype.kind != "complex":
        return deviation
    xp = passes.backend.xp
    return xp.hypot(deviation[..., 0], deviation[..., 1])


def _real_std(passes: Passes) -> PlacedArray:
    xp = passes.backend.xp
    # Distances from the minimum keep the low bits that float64 would drop.
    origin = passes.run("min") if passes.tensor.dtype in (INT64, UINT64) else None

    def power_sums(
        center: PlacedArray = None, scale: float = 1.0, wanted: PlacedArray = None
    ) -> tuple[PlacedArray, PlacedArray]:
        terms = {"center": center, "scale": scale, "origin": origin}
        return passes.run("sum", **terms), passes.run("squares", **terms)

    sums = power_sums()
    # Only the squares of float64 can leave the range, so for others these are known already.
    settled = False if passes.tensor.dtype == FLOAT64 else xp.isinf(sums[1]) | (sums[1] == 0)
    unknown, wide = ~(xp.isnan(sums[1]) | settled), _float_result(passes.tensor.dtype) == FLOAT64
    return moments(xp, passes.length, sums, power_sums, unknown, to_the_last_bits=wide).std


def _float_result(dtype: DType) -> DType:
    if not dtype.inexact:
        return FLOAT64
    return FLOAT32 if dtype.itemsize == 1 else dtype


def _sum_result(dtype: DType) -> DType:
    if dtype.inexact:
        return _float_result(dtype)
    return UINT64 if dtype.kind == "uint" else INT64


def _ordered(dtype: DType) -> DType:
    if dtype.kind == "complex":
        raise UsageError("complex numbers have no order, so no min or max; use mean, sum or std")
    return dtype


class Reduction(NamedTuple):
    compute: Callable[[Passes], PlacedArray]
    result_dtype: Callable[[DType], DType]
    of_nothing: float | None  # None where the reduction of no elements is an error
    rounds: bool  # whether a float result depends on the order of the elements
    counts_floats: bool = False  # whether it is 0 for any tensor of integers
    arrays: int = 6  # the most float64 values that it holds at once, for each real output


def _counting(kind: FoldKind) -> Reduction:
    return Reduction(lambda passes: passes.run(kind), lambda dtype: INT64, 0, False, True)


REDUCTIONS = {
    "mean": Reduction(_mean, _float_result, math.nan, rounds=True),
    "sum": Reduction(_sum, _sum_result, 0, rounds=True),
    "min": Reduction(lambda passes: passes.run("min"), _ordered, None, rounds=False),
    "max": Reduction(lambda passes: passes.run("max"), _ordered, None, rounds=False),
    "std": Reduction(
        _std, lambda dtype: _float_result(dtype).real, math.nan, rounds=True, arrays=16
    ),
    "nonfinite": _counting("nonfinite"),
    "nan": _counting("nan"),
}
