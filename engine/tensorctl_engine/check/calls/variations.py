"""A listed call at other sizes and on other values. Axes of one size change together."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from tensorctl_engine.check.calls.call_list import Argument
from tensorctl_engine.check.calls.scripts import Form

# No block divides these: one element, a short tail, a tail behind one tile, and behind several.
ODD_SIZES = (1, 17, 1025, 4099)
MOST_ELEMENTS = 2**21
POSITIVE = (0.5, 2)


class Variation(NamedTuple):
    details: tuple[str, ...]
    """Its part of a case's id."""
    form: Form
    may_cancel: bool = False
    """Terms may cancel in it, in ways that no change of the inputs shows."""


def axes_by_size(tensors: Sequence[Argument]) -> dict[int, str]:
    """Each size that occurs, with a name for the first axis that has it."""
    axes: dict[int, str] = {}
    for index, tensor in enumerate(tensors):
        for axis, size in enumerate(tensor.shape):
            axes.setdefault(size, f"x{index}_axis{axis}")
    return axes


def resized(form: Form, old: int, new: int) -> Form:
    shapes = (tuple(new if size == old else size for size in each.shape) for each in form.tensors)
    return form.reshaped(shapes)


def stays_valid(tensors: Sequence[Argument], old: int, new: int) -> bool:
    """Whether axes of size `old` can become `new`, with no index or offset left out of range."""
    for integers in (each for each in tensors if "int" in each.dtype):
        may_index_it = any(old in other.shape for other in tensors if other is not integers)
        if integers.values or (may_index_it and new < min(old, integers.range[1])):
            return False
    return old > 1  # an axis of one is there to be broadcast


def can_resize(form: Form, old: int, new: int) -> bool:
    fits = all(prod(each.shape) <= MOST_ELEMENTS for each in resized(form, old, new).tensors)
    return fits and stays_valid(form.tensors, old, new)


def other_sizes(form: Form) -> Iterator[Variation]:
    for old, axis in axes_by_size(form.tensors).items():
        for new in ODD_SIZES:
            if new != old and can_resize(form, old, new):
                yield Variation((f"size{new}", axis), resized(form, old, new), may_cancel=new == 1)


def variations(form: Form) -> Iterator[Variation]:
    """Values that the line chose stay as they are: they may be all that the call takes."""
    sizes = list(other_sizes(form))
    yield from sizes
    if not any(map(has_free_values, form.tensors)):
        return
    yield Variation(("spread",), with_values(form, values="spread"), may_cancel=True)
    longest = {each.details[-1]: each for each in sizes if not each.may_cancel}
    for details, long, _ in longest.values():
        # The largest value then differs from tile to tile.
        yield Variation(("spread", *details), with_values(long, values="spread"), may_cancel=True)
        # Terms of one sign make a long sum outgrow a narrow accumulator.
        positive = with_values(long, bounds=POSITIVE)
        yield Variation(("positive", *details), positive, may_cancel=True)


def with_values(
    form: Form, bounds: tuple[float, float] | None = None, values: str | None = None
) -> Form:
    tensors = (
        replace(x, bounds=bounds, values=values) if has_free_values(x) else x for x in form.tensors
    )
    return replace(form, tensors=tuple(tensors))


def has_free_values(tensor: Argument) -> bool:
    return tensor.inexact and not (tensor.bounds or tensor.values)
