"""Copies of an operation's inputs, held by NumPy, so that no kernel under test has touched them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

Array = Any
CPU = "cpu"
WIDEST = {"float16": "float64", "bfloat16": "float64", "float32": "float64"}
WIDEST.update({"float64": "float64", "complex64": "complex128", "complex128": "complex128"})
HALVES = ("float16", "bfloat16")
# An offset is kept up to a multiple of this, since only its alignment can matter.
ALIGNMENT = 64


class CannotCheckError(Exception):
    """Its text says why."""


class Values(NamedTuple):
    """A dense copy of a tensor. NumPy holds bfloat16 as float32."""

    array: Array
    dtype: str


class Input(NamedTuple):
    name: str
    array: Array
    dtype: str
    place: str
    strides: tuple[int, ...] | None  # in elements; None where it is dense
    offset: int = 0
    learns: bool = False  # it is to get a gradient
    is_written: bool = False

    @property
    def is_view(self) -> bool:
        return self.strides is not None or self.offset > 0

    @property
    def can_learn(self) -> bool:
        return self.dtype in WIDEST and not self.is_written

    @property
    def layout(self) -> str:
        if self.strides is None:
            return "offset" if self.offset else "dense"
        steps = [step for size, step in zip(self.array.shape, self.strides) if size > 1]
        if 0 in steps:
            return "expanded"
        return "strided" if steps == sorted(steps, reverse=True) else "permuted"

    def dense(self) -> Input:
        return self._replace(strides=None, offset=0)

    def cells(self) -> tuple[Array, Sequence[int], int]:
        """A flat array that holds the values in this layout, and their strides and offset."""
        array = self.array.astype("float32" if self.dtype == "bfloat16" else self.dtype, order="C")
        strides = self.strides or dense_strides(array.shape)
        if not self.is_view:
            return array.reshape(-1), strides, 0
        reaches = [(size - 1) * step for size, step in zip(array.shape, strides)]
        start = self.offset - sum(reach for reach in reaches if reach < 0)
        # A kernel that takes the view for dense must still stay within the array.
        length = start + max(array.size, 1 + sum(reach for reach in reaches if reach > 0))
        cells = np.ones(length, array.dtype)
        strided(cells[start:], array.shape, strides)[...] = array
        return cells, strides, start


def input_of(name: str, values: Values, place: str, strides: Sequence[int], offset: int) -> Input:
    """`strides` and `offset` are the tensor's own, in elements."""
    shape = values.array.shape
    steps = zip(shape, strides, dense_strides(shape))
    is_dense = 0 in shape or all(size == 1 or step == usual for size, step, usual in steps)
    kept_offset = (offset % ALIGNMENT or ALIGNMENT) if offset and 0 not in shape else 0
    return Input(name, *values, place, None if is_dense else tuple(strides), kept_offset)


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]


def strided(cells: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
    return as_strided(cells, shape, [step * cells.itemsize for step in strides])


def from_bfloat16(bits: Array) -> Array:
    return np.asarray(bits.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)


def to_bfloat16(array: Array) -> Array:
    return (array.view(np.uint32) >> 16).astype(np.uint16)


class Trial(NamedTuple):
    """One way to make a call again. Arguments that name a dtype or a place follow the tensors."""

    inputs: Sequence[Input]
    dtype: str | None = None  # of every real float, where they are widened
    on_cpu: bool = False
    is_unfrozen: bool = False  # every gradient is computed, whichever were asked for

    def each(self, change: Callable[[Input], Input]) -> Trial:
        return self._replace(inputs=[change(each) for each in self.inputs])

    def with_input(self, old: Input, new: Input) -> Trial:
        return self.each(lambda each: new if each is old else each)

    def dense(self) -> Trial:
        return self.each(Input.dense)

    def moved_to_cpu(self) -> Trial:
        return self.each(lambda each: each._replace(place=CPU))._replace(on_cpu=True)

    def widened(self, dtype: str = "float64") -> Trial:
        wide = self._replace(dtype=dtype)
        return wide.each(lambda each: each._replace(dtype=wide.dtype_for(each.dtype)))

    def unfrozen(self) -> Trial:
        learning = self.each(lambda each: each._replace(learns=each.can_learn))
        return learning._replace(is_unfrozen=True)

    def dtype_for(self, dtype: str) -> str:
        if self.dtype == "float64":
            return WIDEST.get(dtype, dtype)
        return self.dtype if self.dtype and dtype in HALVES else dtype
