"""The cause in which one tensor is a slice of the other, or the other repeats it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice

import numpy as np

from tensorctl_engine.analysis.diff.explain.evidence import (
    allowance,
    are_flags,
    error_of_a_constant,
    holds_everywhere,
)
from tensorctl_engine.analysis.diff.verdict import Why, WhyKind
from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.host.numerics import in_float64, widen
from tensorctl_engine.core.layout import MAX_RANK, Layout
from tensorctl_engine.core.side import ACTUAL, EXPECTED
from tensorctl_engine.core.tensor import Tensor

_FEWEST_ELEMENTS = 3
_FEWEST_FLAGS = 24
_LONGEST_SEARCHED_AXIS = 1 << 21
_MOST_OFFSETS_TRIED = 8
_FIRST_TRIED_ELEMENTS = 8
_ELEMENTS_PROBED = 32
_LONGEST_RUN = 1024


def explain_part(actual: Tensor, expected: Tensor, judge: Judge) -> Why | None:
    """For tensors of two sizes. `judge` says which elements match."""
    side = ACTUAL if actual.size < expected.size else EXPECTED
    small, large = sorted((actual, expected), key=lambda tensor: tensor.size)
    missing_axes = len(large.shape) - len(small.shape)
    if missing_axes < 0 or small.size < _FEWEST_ELEMENTS or len(large.shape) > MAX_RANK - 2:
        return None
    small = small[(None,) * missing_axes]
    axes = [axis for axis, length in enumerate(large.shape) if small.shape[axis] != length]
    if any(small.shape[axis] > large.shape[axis] for axis in axes):
        return None

    error = cache(partial(error_of_a_constant, small))

    def matches(few: Tensor, many: Tensor) -> bool:
        corner = (slice(_FIRST_TRIED_ELEMENTS),) * min(len(few.shape), 4)
        first, second = side.paired(few, many)
        if not holds_everywhere(first[corner], second[corner], judge):
            return False
        # A constant tensor is a part of every larger one like it.
        varies = error().norms.distance > 0
        return varies and holds_everywhere(first, second, judge, instead_of=error())

    if small.size < _FEWEST_FLAGS and are_flags(small.numpy().flat):
        return None
    for few, many, how in _repeats(small, large, axes):
        if matches(few, many):
            return Why(WhyKind.PART, f"{side.other.name} is {side.name} {how}")
    for starts in _offsets(small, large, axes, judge):
        box = tuple([slice(at, at + n) for at, n in zip(starts, small.shape, strict=True)])
        if matches(small, large.window(box)):
            cuts = (f"{c.start}:{c.stop}" if at in axes else ":" for at, c in enumerate(box))
            return Why(WhyKind.PART, f"{side.name} is {side.other.name}[{', '.join(cuts)}]")
    return None


def _repeats(small: Tensor, large: Tensor, axes: list[int]) -> Iterator[tuple[Tensor, Tensor, str]]:
    """Both as (groups, repeats, run) along their one unequal axis, for each length of run."""
    axis, length = axes[0], small.shape[axes[0]]
    times, left = divmod(large.shape[axis], length)
    if len(axes) > 1 or left:
        return

    def split(tensor: Tensor, run: int, steps: tuple[int, int]) -> Tensor:
        shape, strides, offset = tensor.layout
        stride = strides[axis]
        return tensor.view(
            Layout(
                (*shape[:axis], length // run, times, run, *shape[axis + 1 :]),
                (*strides[:axis], *(stride * n for n in steps), *strides[axis:]),
                offset,
            )
        )

    short_runs = [n for n in range(1, min(length, _LONGEST_RUN + 1)) if length % n == 0]
    for run in (length, *short_runs):
        how = f"repeated {times} times along axis {axis}"
        if run < length:
            how += f", {run} at a time"
        yield split(small, run, (run, 0)), split(large, run, (run * times, run)), how


def _offsets(small: Tensor, large: Tensor, axes: list[int], judge: Judge) -> Iterator[list[int]]:
    """Where the small tensor may start: at the corner, or where its first line is found."""
    rank, axis = len(large.shape), axes[0]
    yield [0] * rank
    if len(axes) > 1 or large.shape[axis] > _LONGEST_SEARCHED_AXIS:
        return
    line = tuple([slice(None) if at == axis else 0 for at in range(rank)])
    short, long = (in_float64(widen(each[line].numpy(), each.dtype)) for each in (small, large))
    rtol, atol = allowance(judge)
    starts = np.arange(1, long.size - short.size + 1)
    with np.errstate(all="ignore"):
        for at in range(0, short.size, math.ceil(short.size / _ELEMENTS_PROBED)):
            apart = np.abs(long[starts + at] - short[at])
            starts = starts[~(apart > 2 * (atol + rtol * abs(short[at])))]
    for start in islice(map(int, starts), _MOST_OFFSETS_TRIED):
        yield [start if at == axis else 0 for at in range(rank)]
