"""The orders of the axes in which one tensor may hold the elements of another."""

from __future__ import annotations

import operator
from functools import lru_cache
from itertools import accumulate, permutations
from math import prod
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.rules.views import reshaped
from tensorctl_engine.core.layout import Layout, Shape, inverse
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array

_MOST_AXES_PERMUTED = 5


class AxisOrder(NamedTuple):
    """Reshape a tensor to `split` and permute it by `order`, and it lies as the other does."""

    split: Shape
    order: tuple[int, ...]

    @property
    def moves(self) -> bool:
        return self.order != tuple(sorted(self.order))

    @property
    def permuted(self) -> Shape:
        return tuple(self.split[axis] for axis in self.order)

    def own_positions(self, positions: Array) -> Array:
        """Where the elements at these C-order positions of the other tensor are in this one."""
        if not self.moves:
            return positions
        strides = Layout.dense(self.split).permuted(self.order).strides
        return np.asarray(np.dot(strides, np.unravel_index(positions, self.permuted)))

    def undone(self, other: Tensor, shape: Shape) -> Tensor:
        """The other tensor, laid out as this one, whose shape is `shape`."""
        if self.moves:
            other = reshaped(other, self.permuted).permuted(inverse(self.order))
        return other if other.shape == shape else reshaped(other, shape)


def unmoved(shape: Shape) -> AxisOrder:
    return AxisOrder(shape, tuple(range(len(shape))))


@lru_cache(4096)
def axis_orders(own: Shape, other: Shape) -> list[AxisOrder]:
    """Each way from the shape `own` to `other`, beginning with the one that moves nothing.

    The last axis may be split, as into heads, and neighbouring axes may be merged.
    """
    if prod(own) != prod(other):
        return []
    own, other = _without_ones(own), _without_ones(other)
    found = [unmoved(own)] if _regroups(own, other) else []
    widths = [width for width in set(other) if own and width < own[-1] and not own[-1] % width]
    splits = [own, *((*own[:-1], own[-1] // width, width) for width in sorted(widths))]
    for split in splits:
        for order in permutations(range(len(split))) if len(split) <= _MOST_AXES_PERMUTED else ():
            way = AxisOrder(split, order)
            splits_in_vain = split != own and _stay_neighbours(order)
            if way.moves and not splits_in_vain and _regroups(way.permuted, other):
                found.append(way)
    return found


def _without_ones(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _stay_neighbours(order: tuple[int, ...]) -> bool:
    """Whether the last two axes still follow each other."""
    last = len(order) - 1
    return order.index(last) == order.index(last - 1) + 1


def _regroups(one: Shape, other: Shape) -> bool:
    """Whether merging some neighbouring axes of either shape gives the other."""
    ours, theirs = set(accumulate(one, operator.mul)), set(accumulate(other, operator.mul))
    return ours <= theirs or theirs <= ours
