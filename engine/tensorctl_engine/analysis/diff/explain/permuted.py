"""The cause in which the same rows, or columns, lie in another order."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from tensorctl_engine.analysis.diff.explain.evidence import (
    allowance,
    are_flags,
    explains,
    holds_everywhere,
)
from tensorctl_engine.analysis.diff.verdict import Why, WhyKind
from tensorctl_engine.analysis.sampling import nearest_rows
from tensorctl_engine.backends.host.distances import FLOAT32_DOUBT
from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.host.numerics import (
    for_widening,
    in_float64,
    stored_as_tensor,
    widen,
)
from tensorctl_engine.backends.host.tally import tally
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.blocks import BLOCK_ELEMENTS, block_shape, boxes, positions_in
from tensorctl_engine.core.layout import Layout
from tensorctl_engine.core.tensor import Tensor, share_array
from tensorctl_engine.core.tolerance import EXACT
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.runtime.sweep import Blocks, sweep

_LONGEST_AXIS = 1 << 18
_PROJECTIONS = 12
# Smaller tensors, such as the weights of norms, may have values that are all near each other.
_PROBED_FROM = 1 << 16
_NEAR = 0.1
# How many pairs of rows are weighed against each other at most.
_PAIRS_WEIGHED = 1 << 25


def explain_permutation(actual: Tensor, expected: Tensor, judge: Judge, found: Tally) -> Why | None:
    """For tensors of one shape, in which `judge` has `found` mismatches."""
    rtol, atol = allowance(judge)
    norms = found.norms
    slack = atol + (rtol + 1e-5) * norms.expected
    if found.mismatches < 2 or (abs(norms.actual - norms.expected) > slack and not found.clashes):
        return None
    same_norm = math.isclose(norms.actual, norms.expected, rel_tol=FLOAT32_DOUBT)
    if actual.size >= _PROBED_FROM and not same_norm and _mismatches_are_near(found):
        return None
    for axis, length in enumerate(actual.shape):
        if not 1 < length <= _LONGEST_AXIS or found.confined_to[axis] is not None:
            continue
        with np.errstate(all="ignore"):
            if not _shares_a_line(actual, expected, axis, judge, found):
                continue
            order = None if length == actual.size else _order(actual, expected, axis)
        if length == actual.size:
            return Why(WhyKind.PERMUTED, "ACTUAL holds the elements of EXPECTED in another order")
        if order is not None and _holds(actual, expected, axis, order, judge, found):
            moved = np.flatnonzero(order != np.arange(length))
            what = ("rows", "columns")[axis] if len(actual.shape) == 2 else f"slices of axis {axis}"
            return Why(
                WhyKind.PERMUTED,
                f"ACTUAL holds the {what} of EXPECTED in another order: {moved.size} of {length} "
                f"moved, and the first is {order[moved[0]]}, which came to {moved[0]}",
            )
    return None


def _mismatches_are_near(found: Tally) -> bool:
    """Whether they moved a little, as in training. Another element in their place is far off.

    This spares reading a line across the runs of memory, which touches the whole of both files.
    """
    norms = found.norms
    typical_distance = norms.distance * math.sqrt(norms.pairs / found.mismatches)
    return not found.clashes and typical_distance < _NEAR * norms.mean_magnitude


def _shares_a_line(actual: Tensor, expected: Tensor, axis: int, judge: Judge, found: Tally) -> bool:
    """Whether the line along `axis` through the worst element has the same values on both sides."""
    line = tuple([slice(None) if at == axis else n for at, n in enumerate(found.worst[0].at)])
    lines = [for_widening(each)[line].numpy() for each in (actual, expected)]
    in_order = [
        stored_as_tensor(values[np.argsort(widen(values, dtype))], dtype)
        for values, dtype in zip(lines, judge.dtypes, strict=True)
    ]
    if len(lines[0]) == actual.size:
        if are_flags(widen(lines[0], actual.dtype)):
            return False
        # Any two long samples of one distribution are close, once they are sorted.
        judge = judge._replace(tolerance=EXACT, by_rounding=judge.coarser is not None)
    as_they_lie = tally(
        stored_as_tensor(lines[0], actual.dtype), stored_as_tensor(lines[1], expected.dtype), judge
    )
    return holds_everywhere(in_order[0], in_order[1], judge, instead_of=as_they_lie)


@cache
def _directions() -> Array:
    return np.random.default_rng(0).standard_normal((8191, _PROJECTIONS))


def _projections(tensor: Tensor, axis: int) -> Array:
    """A few numbers for each slice, which are near each other where the slices are."""
    others = [at for at in range(len(tensor.shape)) if at != axis]
    strides = Layout.dense([tensor.shape[at] for at in others]).strides

    def project(blocks: Blocks, workspace: Workspace) -> list[tuple[slice, Array]]:
        parts: list[tuple[slice, Array]] = []
        for box, (block,) in blocks:
            values = in_float64(np.moveaxis(widen(block, tensor.dtype, workspace), axis, 0))
            rows = np.nan_to_num(values.real + values.imag / 3, posinf=0, neginf=0)
            positions = positions_in(tuple([box[at] for at in others]), strides, np).reshape(-1)
            part = rows.reshape(len(rows), -1) @ _directions().take(positions, 0, mode="wrap")
            if parts and parts[-1][0] == box[axis]:
                part += parts.pop()[1]
            parts.append((box[axis], part))
        return parts

    total = np.zeros((tensor.shape[axis], _PROJECTIONS))
    for parts in sweep([tensor], project, label="explaining", elements=1 << 16, max_threads=1):
        for where, part in parts:
            total[where] += part
    # Cut to 24 bits, so that equal slices are equal here whatever the order of their sums.
    return (total.view(np.int64) >> 29 << 29).view(np.float64)


def _order(actual: Tensor, expected: Tensor, axis: int) -> Array | None:
    """For each slice of ACTUAL the nearest of EXPECTED, if that uses each of them once."""
    ours, theirs = (_projections(tensor, axis) for tensor in (actual, expected))
    # Equal slices, such as rows of zeros, are one candidate.
    candidates, kinds, counts = np.unique(theirs, axis=0, return_inverse=True, return_counts=True)
    nearest = nearest_rows(ours, candidates, reach=_PAIRS_WEIGHED // len(ours))
    if (np.bincount(nearest, minlength=len(counts)) != counts).any():
        return None
    order = np.arange(len(ours))
    moved = np.flatnonzero(nearest != kinds.reshape(-1))
    order[moved[np.argsort(nearest[moved])]] = moved[np.argsort(kinds.reshape(-1)[moved])]
    return order if moved.size else None


def _holds(
    actual: Tensor, expected: Tensor, axis: int, order: Array, judge: Judge, found: Tally
) -> bool:
    # Slices that lie far apart in a file are fetched one by one; near ones are read together.
    one_by_one = axis == next(at for at in expected.layout.memory_order if expected.shape[at] > 1)
    block = block_shape([expected.layout], BLOCK_ELEMENTS)
    if not one_by_one:
        slab = expected.layout.window(
            tuple([slice(0, 1 if at == axis else n) for at, n in enumerate(expected.shape)])
        )
        block = block_shape([slab], BLOCK_ELEMENTS // len(order))
        block = (*block[:axis], len(order), *block[axis + 1 :])
    left = Tally()
    for box in boxes(actual.shape, block):
        if one_by_one:
            cuts = (
                (*box[:axis], slice(at, at + 1), *box[axis + 1 :])
                for at in order[box[axis]].tolist()
            )
            reordered = np.concatenate([expected.read(cut) for cut in cuts], axis)
        else:
            reordered = expected.read(box).take(order, axis)
        part = tally(actual.window(box), share_array(reordered), judge, until_mismatch=True)
        if part.mismatches:
            return False
        left = left.merged(part)
    return explains(left, found)
