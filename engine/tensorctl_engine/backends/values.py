"""Making up the values of one chunk: counted, drawn at random, or unlike a copy's source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorctl_engine.backends.base import PlacedArray
from tensorctl_engine.backends.host.numerics import float32_table, round_to
from tensorctl_engine.core.blocks import positions_in
from tensorctl_engine.core.dtypes import BOOL, FLOAT64, DType
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.layout import Box, Layout
from tensorctl_engine.core.workspace import Array


def _only_positive(dtype: DType) -> bool:
    return dtype.name == "float8_e8m0fnu"


def counting_period(dtype: DType) -> int:
    """How many integers from 0 on a real dtype holds, without a gap."""
    if not dtype.inexact:
        return dtype.integer_range.stop
    if _only_positive(dtype):
        raise UsageError(f"{dtype} has no 0 to count from; fill it with ones, random or a number")
    largest = np.nanmax(float32_table(dtype)) if dtype.itemsize == 1 else np.inf
    return int(min(1 << dtype.precision, float(largest))) + 1


def counted(xp: Any, box: Box, positions: Layout, period: int) -> PlacedArray:
    """The positions inside a box, starting again at each period, as int64."""
    values = positions_in(box, positions.strides, xp)
    if positions.size > period:
        values -= values // period * period
    return values


def drawn(seed: Sequence[int], count: int, dtype: DType) -> Array:
    """Standard normal floats, without their signs where the dtype has none, or uniform integers."""
    if dtype.kind == "complex":
        # Half the variance in each part makes the standard complex normal.
        parts = drawn(seed, 2 * count, dtype.real)
        parts *= 0.5**0.5
        return parts.view(dtype.numpy)
    generator = np.random.Generator(np.random.SFC64(seed))
    if dtype.inexact:
        normal = generator.standard_normal(count, np.float64 if dtype == FLOAT64 else np.float32)
        return round_to(np.abs(normal) if _only_positive(dtype) else normal, dtype)
    words = generator.bit_generator.random_raw(-(-count * dtype.itemsize // 8))
    bits = words.view(dtype.bits.numpy)[:count]
    return (bits & 1 if dtype == BOOL else bits).view(dtype.numpy)


def marks_unlike(block: Array, mark: Array, dtype: DType) -> Array:
    """The mark for each element of a block, with one bit flipped where the block holds it too."""
    words, word = (each[..., np.newaxis].view(dtype.bits.numpy) for each in (block, mark))
    marks: Array = np.bitwise_xor(words == word, word, order="C")
    return marks.view(dtype.numpy)[..., 0]
