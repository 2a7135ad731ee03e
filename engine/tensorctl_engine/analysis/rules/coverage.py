"""Whether slices of a tensor cover every element of it."""

from __future__ import annotations

from functools import lru_cache
from itertools import pairwise
from math import lcm

from tensorctl_engine.analysis.rules.rule import slice_key
from tensorctl_engine.core.layout import Index, Layout, Shape


@lru_cache(1024)
def first_uncovered(shape: Shape, slices: tuple[str | None, ...]) -> Index | None:
    """The first element, in C order, that is in none of the slices. None takes them all."""
    return _search(shape, {_ranges(shape, text) for text in slices})


@lru_cache(1024)
def sliced_shape(shape: Shape, text: str | None) -> Shape:
    """What the slice leaves of `shape`."""
    return Layout.dense(shape).sliced(slice_key(text)).shape if text else shape


@lru_cache(1024)
def _ranges(shape: Shape, text: str | None) -> tuple[range, ...]:
    """The indices that the slice takes along each axis, in rising order."""
    ranges = []
    for axis in range(len(shape)):
        # With these strides, an element's cell is its index along the one axis.
        along = Layout(shape, tuple([int(other == axis) for other in range(len(shape))]))
        taken = along.sliced(slice_key(text))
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
