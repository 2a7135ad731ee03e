"""Arithmetic on shapes, strides and offsets, all in elements. Nothing here touches memory."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from tensorctl_engine.core.errors import LimitError, UsageError

MAX_RANK = 32
MAX_ELEMENTS = 1 << 56

Shape = tuple[int, ...]
Index = tuple[int, ...]
Box = tuple[slice, ...]  # one slice for each axis, with a start and a stop inside the shape


class Layout(NamedTuple):
    """Which storage cell each element occupies: `offset + sum(index * strides)`."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def dense(cls, shape: Sequence[int], order: Sequence[int] | None = None) -> Layout:
        """Without gaps, the axes lying in `order` from outermost to innermost (C order if None)."""
        strides = [0] * len(shape)
        step = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step
            step *= shape[axis] or 1
        return cls(tuple(shape), tuple(strides))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def contiguous(self) -> bool:
        """NumPy's C-contiguous rule: axes of size 1 are ignored, and an empty tensor passes."""
        step = 1
        for length, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if length != 1 and stride != step:
                return 0 in self.shape
            step *= length
        return True

    @property
    def span(self) -> range:
        """The cells from the lowest to the highest that an element occupies."""
        if 0 in self.shape:
            return range(0)
        low = high = self.offset
        for length, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (length - 1) * stride
            else:
                high += (length - 1) * stride
        return range(low, high + 1)

    @property
    def memory_order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost. Broadcast and size-1 axes count as outermost."""

        def depth(axis: int) -> tuple[bool, int]:
            return self.shape[axis] > 1 and self.strides[axis] != 0, -abs(self.strides[axis])

        return tuple(sorted(range(len(self.shape)), key=depth))

    @property
    def nested(self) -> bool:
        """Whether each axis steps clear over those inside it, which rules out any overlap."""
        inside = 1
        for axis in reversed(self.memory_order):
            if self.shape[axis] > 1:
                if abs(self.strides[axis]) < inside:
                    return 0 in self.shape
                inside += (self.shape[axis] - 1) * abs(self.strides[axis])
        return True

    def rebased(self) -> Layout:
        """The same strides, with the lowest element in cell 0."""
        return Layout(self.shape, self.strides, self.offset - self.span.start if self.size else 0)

    def unbroadcast(self) -> Layout:
        """The first slice along each axis of stride 0, which holds all that the axis does."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple([n if stride else min(n, 1) for n, stride in pairs]))

    def permuted(self, order: Sequence[int]) -> Layout:
        """The view whose axis `i` is this one's axis `order[i]`."""
        shape = tuple([self.shape[axis] for axis in order])
        return Layout(shape, tuple([self.strides[axis] for axis in order]), self.offset)

    def window(self, box: Box) -> Layout:
        offset = self.offset
        for part, stride in zip(box, self.strides, strict=True):
            offset += part.start * stride
        return Layout(tuple([part.stop - part.start for part in box]), self.strides, offset)

    def sliced(self, key: Any) -> Layout:
        """NumPy's basic indexing: integers, slices, `...` and `None`."""
        shape, strides, offset, axis = [], [], self.offset, 0
        for part in _without_ellipsis(key, len(self.shape)):
            if part is None:
                shape.append(1)
                strides.append(0)
                continue
            length, stride = self.shape[axis], self.strides[axis]
            picked = _pick(part, length, axis)
            if isinstance(picked, range):
                shape.append(len(picked))
                strides.append(stride * picked.step if 0 < abs(picked.step) <= length else stride)
                picked = picked.start if picked else 0
            offset += picked * stride
            axis += 1
        return Layout(checked_shape(shape), tuple(strides), offset)


def _without_ellipsis(key: Any, rank: int) -> list[Any]:
    parts = list(key) if isinstance(key, tuple) else [key]
    dots = [position for position, part in enumerate(parts) if part is Ellipsis]
    named = sum(part is not None for part in parts) - len(dots)
    if len(dots) > 1:
        raise UsageError("a slice can hold only one '...'")
    if named > rank:
        raise UsageError(f"the slice names {named} axes, but the tensor has {rank}")
    position = dots[0] if dots else len(parts)
    parts[position : position + 1] = [slice(None)] * (rank - named)
    return parts


def _pick(part: Any, length: int, axis: int) -> int | range:
    try:
        if isinstance(part, bool):
            raise TypeError
        picked: int | range = range(length)[part]
    except IndexError:
        raise UsageError(f"index {part} is out of range for axis {axis} of size {length}") from None
    except TypeError:
        raise UsageError(f"a slice takes integers, ':', '...' and None, not {part!r}") from None
    except ValueError:
        raise UsageError("a slice's step cannot be 0") from None
    return picked


def checked_shape(shape: Sequence[int]) -> Shape:
    """The shape as a tuple of Python integers, once it is known to be within the limits."""
    if len(shape) > MAX_RANK:
        raise LimitError(f"a tensor of rank {len(shape)} is past the limit of {MAX_RANK}")
    lengths = tuple(map(operator.index, shape))
    if min(lengths, default=0) < 0:
        raise UsageError(f"the shape {list(lengths)} has a negative size")
    if prod(filter(None, lengths)) > MAX_ELEMENTS:
        raise LimitError(f"the shape {list(lengths)} is past the limit of 2^56 elements")
    return lengths


def checked_axes(axes: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """The axes counted from 0, in the order given."""
    given = tuple(axes) if isinstance(axes, Sequence) else (axes,)
    result: list[int] = []
    for axis in map(operator.index, given):
        if not -rank <= axis < rank:
            valid = f"use {-rank} to {rank - 1}" if rank else "it has no axes"
            raise UsageError(f"axis {axis} is out of range for a tensor of rank {rank}; {valid}")
        if axis % rank in result:
            raise UsageError(f"axis {axis % rank} is named twice in {list(given)}; name it once")
        result.append(axis % rank)
    return tuple(result)


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)


def unravel(position: int, shape: Sequence[int]) -> Index:
    index = []
    for length in reversed(shape):
        position, along = divmod(position, length)
        index.append(along)
    return tuple(reversed(index))


def ravel(index: Sequence[int], shape: Sequence[int]) -> int:
    position = 0
    for along, length in zip(index, shape, strict=True):
        position = position * length + along
    return position


def corner(box: Box) -> Index:
    return tuple([cut.start for cut in box])


def in_tensor(index: Index, box: Box) -> Index:
    return tuple([cut.start + along for cut, along in zip(box, index, strict=True)])


def earlier(first: Index | None, second: Index | None) -> Index | None:
    if first is None or second is None:
        return second if first is None else first
    return min(first, second)
