"""Explanations in which the values are right and their order is not."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from tensorctl_engine.analysis.diff.explain.evidence import SIDES, Why, holds_everywhere, plausible
from tensorctl_engine.analysis.judge import Judge
from tensorctl_engine.backends.host.numerics import python_number
from tensorctl_engine.core.layout import Index, Layout, Shape, ravel, unravel
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import FRESH

Order = tuple[int, ...]

_ALL_ORDERS_UP_TO_RANK = 6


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
        one = self.tensor.storage.read(Layout((), (), cell), self.tensor.dtype, FRESH)
        return python_number(one)


def explain_order(
    actual: Tensor, expected: Tensor, judge: Judge, suspects: Sequence[Index]
) -> Why | None:
    """`suspects` are indices of mismatches, where a wrong guess is likeliest to show."""

    def agree(first: _Reading, second: _Reading) -> bool:
        size = actual.size
        positions = itertools.chain(
            (reading.position_of(index) for index in suspects for reading in (first, second)),
            (size * share // 97 for share in (13, 29, 47, 61, 83)),
        )
        if not all(plausible(first.at(at), second.at(at), judge) for at in positions):
            return False
        views = first.tensor.view(first.layout), second.tensor.view(second.layout)
        return holds_everywhere(*_with_one_shape(*views), judge)

    plain = _Reading.of(actual), _Reading.of(expected)
    reshaped = actual.shape != expected.shape
    for order in _orders(len(expected.shape)):
        fits = tuple([expected.shape[axis] for axis in order]) == actual.shape
        matters = reshaped or order in _other_dense_orders(expected.shape)
        if fits and matters and agree(plain[0], _Reading.of(expected, order)):
            return Why("transposed", f"ACTUAL is EXPECTED with its axes in the order {list(order)}")
    if reshaped and agree(*plain):
        return Why(
            "reshaped",
            "the values are the same in C order",
        )
    for side, tensor in ((1, expected), (0, actual)):
        for reading, strides in _misreadings(tensor):
            if agree(*((plain[0], reading) if side else (reading, plain[1]))):
                detail = (
                    f"{SIDES[1 - side]} holds the bytes of {SIDES[side]}, read as if dense "
                    f"although their strides were {list(strides)}"
                )
                return Why("strides-ignored", detail)
    return None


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


def _with_one_shape(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Views that pair the elements in C order."""
    if first.shape == second.shape:
        return first, second
    if second.contiguous:
        return first, _reshaped(second, first.shape)
    return _reshaped(first if first.contiguous else _spilled(first), second.shape), second


def _reshaped(dense: Tensor, shape: Shape) -> Tensor:
    return dense.view(Layout.dense(shape)._replace(offset=dense.offset))


def _spilled(tensor: Tensor) -> Tensor:
    """A dense copy in a temporary file, which keeps memory bounded."""
    import tempfile

    from tensorctl_engine.formats.writing import write_values
    from tensorctl_engine.io.file_storage import FileStorage
    from tensorctl_engine.io.source import SourceFile

    with tempfile.TemporaryFile() as stream:
        write_values(tensor, stream)
        stream.flush()
        storage = FileStorage(SourceFile("a temporary file", stream), 0, tensor.nbytes)
    return Tensor(storage, Layout.dense(tensor.shape), tensor.dtype)
