"""For each of some tensors, the one of another run that is nearest to it in value.

Each tensor is read once, for a sample at positions that depend only on its size. The distances
between all samples of one shape and all of another are then a single product of matrices.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.runs.axes import AxisOrder, axis_orders
from tensorctl_engine.analysis.runs.sides import RunTensor
from tensorctl_engine.analysis.runs.slices import Part, visible_in
from tensorctl_engine.analysis.runs.values import gathered
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.workspace import Array

_SAMPLE_SIZE = 256
_SOUGHT_AT_ONCE = 128
_MOST_TWINS = 64
# Among the candidates of one shape, how far from its own share of the run a tensor is sought.
_REACH = 2048
# Squared relative distances that differ by less are equal, as far as the product can tell.
_RESOLUTION = 1e-14


class Match(NamedTuple):
    sought: Part
    found: Part
    way: AxisOrder  # from `sought` to `found`
    distance: float  # relative, and of the samples only
    # All that are as near, such as the reshapes of `found`. It is among them itself.
    twins: Sequence[RunTensor]
    # False where the sample is one number throughout, which says little of a counterpart.
    varied: bool


def nearest(
    sought: Sequence[Part],
    candidates: Sequence[Part],
    visible: Array | None = None,
    *,
    turn_squares: bool = True,
) -> dict[RunTensor, Match]:
    """The best match of each tensor in `sought` that has a candidate of its size.

    Both are in order of execution. `visible` is the attention mask of `sought`. Without
    `turn_squares`, axes change their order only where the shapes differ.
    """
    shapes_by_size: dict[int, list[Shape]] = defaultdict(list)
    by_shape = _by_shape(candidates)
    for shape in by_shape:
        shapes_by_size[prod(shape)].append(shape)
    samples: dict[Shape, Array] = {}
    matches: dict[RunTensor, list[Match]] = defaultdict(list)
    for own, parts in _by_shape(sought).items():
        ways = [
            (shape, way)
            for shape in shapes_by_size[prod(own)]
            for way in axis_orders(own, shape)
            if turn_squares or not (way.moves and not axis_orders(own, shape)[0].moves)
        ]
        for shape, _ in ways:
            if shape not in samples:
                positions = _sample_positions(prod(shape))
                samples[shape] = np.array([gathered(c.values, positions) for c in by_shape[shape]])
        for match in _matches(parts, ways, by_shape, samples, visible) if ways else ():
            matches[match.sought.of].append(match)
    return {tensor: _best(found) for tensor, found in matches.items()}


def _by_shape(parts: Sequence[Part]) -> dict[Shape, list[Part]]:
    groups = defaultdict(list)
    for part in parts:
        if part.values.size:
            groups[part.values.shape].append(part)
    return groups


@lru_cache(256)
def _sample_positions(size: int) -> Array:
    """Steps of the golden ratio, which fall in step with no axis."""
    if size <= _SAMPLE_SIZE:
        return np.arange(size)
    shares = np.arange(1, _SAMPLE_SIZE + 1) * ((5**0.5 - 1) / 2) % 1
    return np.sort((shares * size).astype(np.int64))


def _matches(
    parts: Sequence[Part],
    ways: Sequence[tuple[Shape, AxisOrder]],
    candidates: dict[Shape, list[Part]],
    samples: dict[Shape, Array],
    visible: Array | None,
) -> Iterator[Match]:
    """For parts of one shape: the nearest candidate in each of the ways."""
    own = parts[0].values.shape
    positions = np.array([way.own_positions(_sample_positions(prod(own))) for _, way in ways])
    shown = np.ones(positions.shape, bool)
    if (mask := visible_in(own, visible)) is not None:
        shown = np.broadcast_to(mask, own)[np.unravel_index(positions, own)]
    for start in range(0, len(parts), _SOUGHT_AT_ONCE):
        batch = parts[start : start + _SOUGHT_AT_ONCE]
        ours = np.array([gathered(part.values, positions) for part in batch])
        varied = np.ptp(ours, axis=(1, 2)) > 0
        found = []
        for at, (shape, _) in enumerate(ways):
            count = len(candidates[shape])
            first = max(0, start * count // len(parts) - _REACH)
            last = (start + len(batch)) * count // len(parts) + _REACH
            theirs = samples[shape][first:last]
            found.append((first, _squared_distances(ours[:, at], theirs, shown[at])))
        least = np.min([squares.min(axis=1) for _, squares in found], axis=0)
        for (shape, way), (first, squares) in zip(ways, found, strict=True):
            tied = squares <= (least * (1 + 1e-9) + _RESOLUTION)[:, np.newaxis]
            for row in np.flatnonzero(tied.any(axis=1)).tolist():
                places = first + np.flatnonzero(tied[row])[:_MOST_TWINS]
                twins = [candidates[shape][at] for at in places.tolist()]
                chosen = next((t for t in twins if t.of.name == batch[row].of.name), twins[0])
                distance = float(least[row]) ** 0.5
                owners = [twin.of for twin in twins]
                yield Match(batch[row], chosen, way, distance, owners, bool(varied[row]))


def _squared_distances(ours: Array, theirs: Array, shown: Array) -> Array:
    """Between each row of `ours` and each of `theirs`, relative to the norm of the first."""
    if not shown.all():
        ours, theirs = ours * shown, theirs * shown
    own = np.einsum("ij,ij->i", ours, ours)[:, np.newaxis]
    squares = own - 2 * ours @ theirs.T + np.einsum("ij,ij->i", theirs, theirs)
    return np.asarray(np.maximum(squares, 0) / np.where(own > 0, own, 1))


def _best(matches: Sequence[Match]) -> Match:
    """Of those that are equally near: a namesake, in the same order, and the first computed."""
    least = min(match.distance for match in matches)
    tied = [match for match in matches if match.distance**2 <= least**2 * (1 + 1e-9) + _RESOLUTION]

    def plainness(match: Match) -> tuple[bool, bool, int]:
        return match.found.of.name != match.sought.of.name, match.way.moves, match.found.of.position

    return min(tied, key=plainness)._replace(twins=[twin for each in tied for twin in each.twins])
