"""Whether slices of a tensor cover every element of it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import lcm
from typing import Any

from tensorctl_engine.core.layout import Index, Layout, Shape


def first_uncovered(shape: Shape, keys: Sequence[tuple[Any, ...]]) -> Index | None:
    """The first element, in C order, that is in none of the slices."""
    return _search(shape, {_ranges(shape, key) for key in keys})


def _ranges(shape: Shape, key: tuple[Any, ...]) -> tuple[range, ...]:
    """The indices that the slice takes along each axis, in rising order."""
    ranges = []
    for axis in range(len(shape)):
        # With these strides, an element's cell is its index along the one axis.
        along = Layout(shape, tuple([int(other == axis) for other in range(len(shape))]))
        taken = along.sliced(key)
        ranges.append(range(taken.span.start, taken.span.stop, abs(sum(taken.strides)) or 1))
    return tuple(ranges)


def _search(shape: Shape, boxes: set[tuple[range, ...]]) -> Index | None:
    if 0 in shape:
        return None
    if not boxes or not shape:
        return None if boxes else (0,) * len(shape)
    edges = {0, shape[0], *(edge for box in boxes for edge in (box[0].start, box[0].stop))}
    for start, stop in pairwise(sorted(edges)):
        here = [box for box in boxes if box[0].start <= start < box[0].stop]
        # Between two edges, the slices that hold an index repeat with the period of their steps.
        for index in range(start, min(stop, start + lcm(*(box[0].step for box in here)))):
            rest = _search(shape[1:], {box[1:] for box in here if index in box[0]})
            if rest is not None:
                return (index, *rest)
    return None
