"""Explanations in which the values are right and their order is not."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorctl_engine.analysis.diff.explain.evidence import (
    allowance,
    error_of_a_constant,
    holds_everywhere,
    plausible,
)
from tensorctl_engine.analysis.diff.verdict import Why, WhyKind
from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.host.numerics import printable_values, python_number
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.blocks import BLOCK_ELEMENTS, memory_boxes
from tensorctl_engine.core.layout import Index, Layout, Shape, ravel, unravel
from tensorctl_engine.core.side import ACTUAL, EXPECTED
from tensorctl_engine.core.tensor import Tensor, share_array

Order = tuple[int, ...]

_ALL_ORDERS_UP_TO_RANK = 6
# Each reads both tensors, and a nearly constant tensor passes the probes for every guess.
_MOST_FULL_TRIALS = 6
# Positions in C order, as shares of the size, that fall in with the period of no shape.
_PROBED_SHARES = (13 / 97, 29 / 97, 47 / 97, 61 / 97, 83 / 97)
_SAME_IN_C_ORDER = "the values are the same in C order"


class _Reading(NamedTuple):
    """A tensor's storage, read in the C order of some layout."""

    tensor: Tensor
    layout: Layout
    order: Order  # how the layout's axes come from the tensor's

    @classmethod
    def of(cls, tensor: Tensor, order: Order | None = None) -> _Reading:
        if order is None:
            return cls(tensor, tensor.layout, tuple(range(len(tensor.shape))))
        return cls(tensor, tensor.layout.permuted(order), order)

    def position_of(self, index: Index) -> int:
        return ravel([index[axis] for axis in self.order], self.layout.shape)

    def at(self, position: int) -> Any:
        shape, strides, cell = self.layout
        cell += sum(map(int.__mul__, unravel(position, shape), strides))
        return python_number(printable_values(self.tensor.view(Layout((), (), cell))))


def explain_order(
    actual: Tensor, expected: Tensor, judge: Judge, found: Tally | None
) -> Why | None:
    """For tensors of one size. `found` is None where their shapes differ."""
    size, tolerance, trials = actual.size, allowance(judge), 0
    if found and not _enough_moved(found.mismatches, actual.shape):
        return None
    # A wrong guess is likeliest to show at a mismatch.
    suspects = [mismatch.at for mismatch in found.worst] if found else []
    for kind, detail, first, second in _guesses(actual, expected):
        positions = itertools.chain(
            (reading.position_of(index) for index in suspects for reading in (first, second)),
            (int(size * share) for share in _PROBED_SHARES),
        )
        if not all(plausible(first.at(at), second.at(at), tolerance) for at in positions):
            continue
        views = first.tensor.view(first.layout), second.tensor.view(second.layout)
        if not found and size > min(max(each.shape, default=1) for each in (actual, expected)):
            # There is more than one way to pair their elements.
            found = error_of_a_constant(expected)
            if not found.norms.distance:  # every order fits, so none is the cause
                kind, detail = WhyKind.RESHAPED, _SAME_IN_C_ORDER
        if all(holds_everywhere(*pair, judge, instead_of=found) for pair in _in_c_order(*views)):
            return Why(kind, detail)
        if (trials := trials + 1) == _MOST_FULL_TRIALS:
            break
    return None


def _enough_moved(mismatches: int, shape: Shape) -> bool:
    """Among many orders of the axes, one would take a lone element to any position."""
    guesses = len(_other_dense_orders(shape))
    placements = float(prod(shape)) ** min(mismatches // 2, 8)
    return mismatches > 1 and (guesses <= 1 or placements >= 20 * guesses)


def _guesses(actual: Tensor, expected: Tensor) -> Iterator[tuple[WhyKind, str, _Reading, _Reading]]:
    plain = _Reading.of(actual), _Reading.of(expected)
    reshaped = actual.shape != expected.shape
    transposed = "ACTUAL is EXPECTED with its axes in the order {}"
    for order in _orders(len(expected.shape)):
        fits = tuple([expected.shape[axis] for axis in order]) == actual.shape
        if fits and (reshaped or order in _other_dense_orders(expected.shape)):
            turned = _Reading.of(expected, order)
            yield WhyKind.TRANSPOSED, transposed.format(list(order)), plain[ACTUAL], turned
    if reshaped:
        yield WhyKind.RESHAPED, _SAME_IN_C_ORDER, *plain
    if len(actual.shape) != len(expected.shape):
        ours, theirs = _squeezed(actual), _squeezed(expected)
        for order in _orders(len(theirs.shape)):
            if tuple([theirs.shape[axis] for axis in order]) == ours.shape:
                detail = transposed.format(f"{list(order)}, not counting axes of size 1")
                yield WhyKind.TRANSPOSED, detail, _Reading.of(ours), _Reading.of(theirs, order)
    for side, tensor in ((EXPECTED, expected), (ACTUAL, actual)):
        for reading, strides in _misreadings(tensor):
            detail = (
                f"{side.other.name} holds the bytes of {side.name}, read as if dense "
                f"although their strides were {list(strides)}"
            )
            first, second = side.paired(reading, plain[side.other])
            yield WhyKind.STRIDES_IGNORED, detail, first, second


def _squeezed(tensor: Tensor) -> Tensor:
    return tensor[tuple([0 if length == 1 else slice(None) for length in tensor.shape])]


def _reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    """For a tensor that is contiguous, or has that shape already."""
    if tensor.shape == shape:
        return tensor
    return tensor.view(Layout.dense(shape)._replace(offset=tensor.offset))


@cache
def _orders(rank: int) -> list[Order]:
    """Every other order of the axes; at a high rank, the reversal and each move or swap."""
    axes = tuple(range(rank))
    if rank <= _ALL_ORDERS_UP_TO_RANK:
        return list(itertools.permutations(axes))[1:]
    orders = {axes[::-1]}
    for first, second in itertools.permutations(axes, 2):
        moved, swapped = list(axes), list(axes)
        moved.insert(second, moved.pop(first))
        swapped[first], swapped[second] = second, first
        orders |= {tuple(moved), tuple(swapped)}
    return sorted(orders)


@lru_cache(maxsize=64)
def _other_dense_orders(shape: Shape) -> dict[Order, tuple[int, ...]]:
    """Each order that moves some data, with the strides of a tensor that lies in it."""
    orders = {}
    for order in _orders(len(shape)):
        long_axes = [axis for axis in order if shape[axis] > 1]
        if long_axes != sorted(long_axes):
            orders[order] = Layout.dense(shape, order).strides
    return orders


def _misreadings(tensor: Tensor) -> Iterator[tuple[_Reading, tuple[int, ...]]]:
    """What a reader that ignored strides would have seen, for each strides it may have had."""
    if not tensor.contiguous:
        dense = Layout.dense(tensor.shape)._replace(offset=tensor.offset)
        if dense.span.stop * tensor.dtype.itemsize <= tensor.storage.nbytes:
            yield _Reading.of(tensor)._replace(layout=dense), tensor.strides
    for order, strides in _other_dense_orders(tensor.shape).items():
        yield _Reading.of(tensor, order), strides


def _in_c_order(first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs of one shape each, which together pair the elements in C order."""
    if first.shape == second.shape:
        yield first, second
    elif first.contiguous or second.contiguous:
        shape = (first if second.contiguous else second).shape
        yield _reshaped(first, shape), _reshaped(second, shape)
    else:
        pieces = (
            second.window(box).numpy().reshape(-1)
            for box in memory_boxes(Layout.dense(second.shape), BLOCK_ELEMENTS)
        )
        waiting = next(pieces)
        for box in memory_boxes(Layout.dense(first.shape), BLOCK_ELEMENTS):
            part = first.window(box)
            while waiting.size < part.size:
                waiting = np.concatenate([waiting, next(pieces)])
            yield part, share_array(waiting[: part.size].reshape(part.shape))
            waiting = waiting[part.size :]
