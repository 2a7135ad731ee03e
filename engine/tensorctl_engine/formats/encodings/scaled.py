"""The arithmetic of every scheme but GGUF's: `(code - zero point) * scale`, for groups of codes."""

from __future__ import annotations

from collections.abc import Sequence
from math import lcm
from typing import NamedTuple

import numpy as np

from tensorctl_engine.backends.host.numerics import float32_table, for_widening, widen
from tensorctl_engine.core.dtypes import DTYPES, DType
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import FRESH, Array, Workspace
from tensorctl_engine.formats.encodings.encoding import (
    HALF_SMALLEST_FLOAT16,
    Encoding,
    FloatLevels,
    Grid,
    Levels,
    Patch,
    Rounding,
)
from tensorctl_engine.io.file_storage import unpacked

FP4 = DTYPES["float4_e2m1fn"]
E8M0 = DTYPES["float8_e8m0fnu"]
# A patch holds whole groups that are at most this wide.
_WIDEST_ALIGNED = 1024


class Field(NamedTuple):
    """A matrix of numbers: a tensor's elements, or what is packed along its rows."""

    tensor: Tensor
    bits: int = 0  # of each packed number, from the lowest bit up; 0 where nothing is packed
    order: Sequence[int] = ()  # where in a word each of its numbers is, if not in turn
    bias: int = 0  # added to each packed number, which wraps around if this is positive
    dtype: DType | None = None  # of packed numbers that are floats
    transposed: bool = False

    def read(self, rows: slice, columns: slice, workspace: Workspace) -> Array:
        if self.transposed:
            return self._replace(transposed=False).read(columns, rows, workspace).T
        if not self.bits:
            stored = for_widening(self.tensor).read((rows, columns), workspace)
            return widen(stored, self.tensor.dtype, workspace)
        numbers = self._unpacked(rows, columns, workspace)
        if self.dtype:
            values = workspace.take(numbers.shape, np.float32)
            return float32_table(self.dtype).take(numbers, out=values, mode="wrap")
        numbers += np.uint8(self.bias % 256)
        return numbers.view(np.int8) if self.bias < 0 else numbers & (2**self.bits - 1)

    def _unpacked(self, rows: slice, columns: slice, workspace: Workspace) -> Array:
        # 32 numbers of any width fill whole words.
        bits, word = self.bits, 8 * self.tensor.dtype.itemsize
        first = columns.start - columns.start % 32
        words = slice(first * bits // word, -(-columns.stop * bits // word))
        stored = self.tensor.read((rows, words), workspace)
        packed = np.ascontiguousarray(stored, stored.dtype.newbyteorder("<")).view(np.uint8)
        if short := -packed.shape[1] % (lcm(bits, 8) // 8):  # the last word may end inside a number
            packed = np.pad(packed, ((0, 0), (0, short)))
        numbers = unpacked(packed, bits, workspace)
        if self.order:
            numbers = numbers.reshape(-1, len(self.order)).take(self.order, axis=1)
        return numbers.reshape(len(packed), -1)[:, columns.start - first : columns.stop - first]


class Scaled(Encoding):
    def __init__(
        self,
        name: str,
        shape: Shape,
        group: tuple[int, int],
        codes: Field,
        scales: Field,
        zeros: Field | None,
        rounding: Rounding | None,
        column_groups: Tensor | None = None,
        divisor: float = 1,
    ) -> None:
        """`column_groups` gives each column's group, where the columns of one need not adjoin.

        Each scale is divided by `divisor`.
        """
        given = codes.tensor, scales.tensor, zeros and zeros.tensor, column_groups
        tensors = [tensor for tensor in given if tensor is not None]
        super().__init__(name, shape, group, [tensor.storage for tensor in tensors])
        self.stored_bytes = sum(tensor.size * tensor.dtype.stored_bits // 8 for tensor in tensors)
        self.rounding = rounding
        self.alignment = group[1] if group[1] <= _WIDEST_ALIGNED and group[0] == 1 else 1
        self._codes, self._scales, self._zeros = codes, scales, zeros
        self._column_groups = column_groups
        self._divisor = divisor

    def decode(self, rows: slice, columns: slice, workspace: Workspace) -> Patch:
        height, width = self.group
        down = np.arange(rows.start, rows.stop) // height
        across = np.arange(columns.start, columns.stop) // width
        if self._column_groups is not None:
            across = self._column_groups.read((columns,), workspace)
        values = workspace.take((down.size, across.size), np.float32)
        with workspace:
            np.copyto(values, self._codes.read(rows, columns, workspace), "unsafe")
        scale = _spread(self._scales, down, across, workspace, self._divisor)
        zero = None if self._zeros is None else _spread(self._zeros, down, across, workspace)
        if zero is not None:
            values -= zero
            np.multiply(np.negative(zero, out=zero), scale, out=zero)
        values *= scale
        return Patch(rows, columns, values, Grid((down.size, across.size), scale, zero))


def _spread(
    field: Field, down: Array, across: Array, workspace: Workspace, divisor: float = 1
) -> Array:
    """One number for each group, as an array that broadcasts to the groups' elements."""
    rows, columns = (slice(int(groups.min()), int(groups.max()) + 1) for groups in (down, across))
    numbers = field.read(rows, columns, FRESH).astype(np.float32) / divisor
    if numbers.shape[1] > 1:
        spread = workspace.take((len(numbers), across.size), np.float32)
        numbers = numbers.take(across - columns.start, 1, spread, "clip")
    if 1 < len(numbers) < down.size:
        spread = workspace.take((down.size, numbers.shape[1]), np.float32)
        numbers = numbers.take(down - rows.start, 0, spread, "clip")
    return numbers


def integer_rounding(levels: range, scales: DType, *, searched: bool = False) -> Rounding:
    """For a scale that spans the group's values or, if `searched`, at least 3/4 of that."""
    half = len(levels) / 2
    overshoot = 1 + searched * half / 3
    return _rounding(Levels(levels[0], levels[-1]), overshoot, 0.7 * (half - 1), scales)


def float_rounding(codes: DType, scales: DType, *, searched: bool = False) -> Rounding:
    import ml_dtypes

    limits = ml_dtypes.finfo(codes.numpy)  # type: ignore[no-untyped-call]
    levels = FloatLevels(float(limits.max), float(limits.smallest_normal), codes.precision)
    # The MX standard rounds its scale down to a power of two, which clips up to a quarter.
    overshoot = levels.high / 3 if searched or scales == E8M0 else levels.high / 100
    # A scale that is too large does floats no harm, until the largest value is nearly subnormal.
    least_peak = min(16 * levels.smallest_normal, 0.45 * levels.high)
    return _rounding(levels, overshoot, least_peak, scales)


def _rounding(levels: Levels, overshoot: float, least_peak: float, scales: DType) -> Rounding:
    # The encoder divides in its scale's dtype, and adds the zero point in it: two roundings.
    slack = 2.0**-20 if scales == E8M0 else max(2.0 ** (1 - scales.precision), 2.0**-20)
    scale_error = HALF_SMALLEST_FLOAT16 if scales.name == "float16" else 0.0
    return Rounding(levels, overshoot, slack, least_peak, scale_error, scales == E8M0)
