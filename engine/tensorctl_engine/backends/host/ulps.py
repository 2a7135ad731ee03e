"""The most representable values between a pair of floats, for each row of two blocks."""

from __future__ import annotations

import math

import numpy as np

from tensorctl_engine.backends.host.judge import Judge, Measured
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.side import ACTUAL
from tensorctl_engine.core.workspace import Array, Workspace


def largest_ulps(
    measured: Measured, judge: Judge, max_rel: float, known: int, workspace: Workspace
) -> list[int]:
    """For each row of `measured`, counted in the coarser of the judge's dtypes.

    max_rel: the largest relative distance in `measured`
    known: the most that was found elsewhere; a count that is no more than this may be too low
    """
    found, dtype = measured.distances, judge.dtypes[judge.coarser or ACTUAL]
    if measured.on_one_grid is None:
        return [0] * len(found.distance)
    first, second = (side.view(f"i{dtype.real.itemsize}") for side in measured.on_one_grid)
    plain = judge.coarser is None and dtype.kind == "float" and dtype.itemsize > 1
    with workspace:
        if plain and found.nonfinite is None:
            if max_rel < 1:
                # Only zeros differ in sign, and their count overflows to a negative one.
                steps = np.subtract(first, second, out=workspace.take(first.shape, first.dtype))
                return list(np.abs(steps, out=steps).max(axis=1, initial=0).tolist())
            if (least := _least_distance(known, dtype)) > found.largest / 16:
                far = found.distance[0] >= least
                if np.count_nonzero(far) < far.size // 32:
                    columns = np.flatnonzero(far)
                    first, second = first[:, columns], second[:, columns]
        steps = _steps(first, second, dtype, workspace)
        if (ignored := found.nonfinite) is not None:
            steps *= np.repeat(~ignored, steps.size // ignored.size, axis=1)
        return list(steps.max(axis=1, initial=0).tolist())


def _least_distance(ulps: int, dtype: DType) -> float:
    """That spans so many. Floats are densest around zero, so it is centred there."""
    per_binade = 1 << dtype.precision - 1
    binade, steps = divmod(ulps // 2, per_binade)
    if not binade:
        return 2 * steps * dtype.smallest_step
    return 2 * math.ldexp((per_binade + steps) * dtype.smallest_step, binade - 1)


def _steps(first: Array, second: Array, dtype: DType, workspace: Workspace) -> Array:
    """From their bits: the difference of the magnitudes or, across zero, their sum."""
    sign_bit = dtype.real.stored_bits - 1
    if dtype.name.endswith("fnu"):  # it has no sign
        first, second = (side.view(np.uint8).astype(np.int16) for side in (first, second))
        sign_bit = 15
    steps, signs, other = (workspace.take(first.shape, first.dtype) for _ in range(3))
    np.bitwise_xor(first, second, out=signs)
    if sign_bit < 7:
        signs <<= 7 - sign_bit
    if signs.min(initial=0) >= 0:
        np.abs(np.subtract(first, second, out=steps), out=steps)
        return steps
    signs >>= 8 * first.itemsize - 1
    np.bitwise_and(first, (1 << sign_bit) - 1, out=steps)
    np.bitwise_and(second, (1 << sign_bit) - 1, out=other)
    larger = np.maximum(steps, other, out=workspace.take(first.shape, first.dtype))
    np.minimum(steps, other, out=other)
    other ^= signs
    other -= signs
    larger -= other
    unsigned: Array = larger.view(f"u{first.itemsize}")
    return unsigned
