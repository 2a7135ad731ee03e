"""Cutting tensors into blocks that fit a cache and follow the order of their memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Any

from tensorctl_engine.core.layout import Box, Layout, Shape, inverse

# Small enough to stay in cache, large enough that threads seldom wait for the interpreter lock.
BLOCK_ELEMENTS = 1 << 19


def block_shape(layouts: Sequence[Layout], elements: int, weights: Sequence[int] = ()) -> Shape:
    """A block of at most `elements`, with runs as long as can be in each layout of one shape.

    Where the layouts disagree the block becomes a tile. A layout of weight 16 gets runs 16 times
    as long as one of weight 1, as suits a file, where each run costs a system call.
    """
    shape = layouts[0].shape
    if prod(shape) <= elements:
        return shape
    inner_first = tuple([tuple(layout.memory_order[::-1]) for layout in layouts])
    return _grown(shape, inner_first, elements, tuple(weights))


@lru_cache(256)  # a model repeats a few shapes
def _grown(shape: Shape, inner_first: Sequence[Shape], elements: int, weights: Shape) -> Shape:
    block = [1] * len(shape)

    def shortest_run(which: int) -> tuple[float, int]:
        run = 1
        for axis in inner_first[which]:
            run *= block[axis]
            if block[axis] < shape[axis]:
                break
        return run / (weights[which] if weights else 1), axis

    while True:
        _, axis = min(map(shortest_run, range(len(inner_first))))
        room = elements // (prod(block) // block[axis])
        if room == block[axis]:
            return tuple(block)
        block[axis] = min(2 * block[axis], shape[axis], room)


def boxes(shape: Shape, block: Shape, order: Sequence[int] | None = None) -> Iterator[Box]:
    """Cover `shape` with blocks, the last axis of `order` (or of the shape) moving fastest."""
    if 0 in shape:
        return
    axes = range(len(shape)) if order is None else order
    position = inverse(axes)
    cuts = [
        [slice(at, min(at + block[a], shape[a])) for at in range(0, shape[a], block[a])]
        for a in axes
    ]
    for picked in itertools.product(*cuts):
        yield tuple([picked[at] for at in position])


def memory_boxes(layout: Layout, elements: int = BLOCK_ELEMENTS) -> Iterator[Box]:
    """The blocks of one layout, in the order in which they lie."""
    return boxes(layout.shape, block_shape([layout], elements), layout.memory_order)


def simplified(*layouts: Layout) -> list[Layout]:
    """The same pairing of elements over as few axes as can be, in the first layout's memory order.

    For work that is done element by element and does not need to know each one's index.
    """
    shape: list[int] = []
    strides: list[list[int]] = [[] for _ in layouts]
    for axis in layouts[0].memory_order:
        length = layouts[0].shape[axis]
        if length == 1:
            continue
        steps = [layout.strides[axis] for layout in layouts]
        if shape and all(s[-1] == step * length for s, step in zip(strides, steps, strict=True)):
            length *= shape.pop()
            for kept in strides:
                kept.pop()
        shape.append(length)
        for kept, step in zip(strides, steps, strict=True):
            kept.append(step)
    return [
        Layout(tuple(shape) or (1,), tuple(kept) or (1,), layout.offset)
        for layout, kept in zip(layouts, strides, strict=True)
    ]


def positions_in(box: Box, strides: Sequence[int], xp: Any) -> Any:
    """`sum(index * strides)` for each index in the box, as an int64 array of NumPy or CuPy."""
    positions = xp.zeros((), "int64")
    for cut, step in zip(box, strides, strict=True):
        along = xp.arange(cut.start * step, cut.stop * step, step, dtype="int64")
        positions = positions[..., None] + along
    return positions
