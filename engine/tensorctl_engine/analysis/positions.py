"""From a place in a block to an index of the whole tensor."""

from __future__ import annotations

from collections.abc import Sequence

from tensorctl_engine.backends.base import PlacedArray
from tensorctl_engine.layout import Box

Index = tuple[int, ...]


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


def first_true(flags: PlacedArray, box: Box) -> Index:
    """The first set flag in C order, for flags of the box's shape of which one is set."""
    return in_tensor(unravel(int(flags.argmax()), flags.shape), box)


def earlier(first: Index | None, second: Index | None) -> Index | None:
    if first is None or second is None:
        return second if first is None else first
    return min(first, second)
