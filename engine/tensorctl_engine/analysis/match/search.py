"""Finding, on samples, the wholes from which each part could have been made."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from math import prod
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.match.derivations import Derivation
from tensorctl_engine.analysis.match.names import indexed, layer_of
from tensorctl_engine.analysis.sampling import (
    SAMPLE_SIZE,
    gather_each,
    sample_positions,
    spread,
    squared_distances,
)
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.runtime.parallel import batched

# Distances are squared. Unrelated samples are about 2 spreads apart, and 2-bit weights 0.12.
NEAR = 0.6
STRIKING = 0.25
_ROUNDING = 2.0**-8  # of the squared length: what a cast to 8 bits can do to a constant tensor
_RIVAL = 4  # a candidate this many times as far as the nearest cannot be told from it
_SAMPLES_AT_ONCE = 1 << 13
_SHAPE_PAIRS = 1 << 11  # that one search tries, unless that leaves a part with too few
_FEWEST_WHOLES = 4
_WEIGHT_OF_A_LAYER = 4  # beside that of one axis, in choosing the likeliest

Deriver = Callable[[Shape, Shape], Sequence[Derivation]]  # from a whole's shape to a part's


class Candidates(NamedTuple):
    """What fits a part's sample about equally well. Equal parts share theirs."""

    derivations: Mapping[str, Sequence[Derivation]]  # by the whole's name
    constant: bool  # whether the sample is, so that its likeness says little
    striking: bool  # whether the likeness could not be chance


class _Near(NamedTuple):
    """Samples that were near a part's. `columns` count through wholes, then derivations."""

    distances: Array
    columns: Array
    wholes: Sequence[str]
    derivations: Sequence[Derivation]


class _Samples:
    """The distinct samples of the parts of one shape, and the nearest wholes to each so far."""

    def __init__(self, samples: Mapping[str, Array]) -> None:
        self.names = list(indexed(samples, lambda name: samples[name].tobytes()).values())
        self.values = np.array([samples[names[0]] for names in self.names])
        lengths = np.einsum("ij,ij->i", self.values, self.values)
        self.spreads = spread(self.values)
        self.limits = np.maximum(NEAR * self.spreads, _ROUNDING * lengths)
        self.noise = 1e-13 * lengths  # of the distances' own arithmetic
        self.nearest = np.full(len(self.names), np.inf)
        self.found: list[list[_Near]] = [[] for _ in self.names]

    def measure(
        self, others: Array, wholes: Sequence[str], derivations: Sequence[Derivation]
    ) -> None:
        """`others` has a sample for each whole and each derivation."""
        for start, distances in squared_distances(self.values, others.reshape(-1, SAMPLE_SIZE)):
            rows = slice(start, start + len(distances))
            least = distances.min(axis=1).clip(min=0)
            self.nearest[rows] = np.minimum(self.nearest[rows], least)
            reach = self._reach()[rows]
            for row in np.flatnonzero(least <= reach).tolist():
                [columns] = (distances[row] <= reach[row]).nonzero()
                near = _Near(distances[row, columns], columns, wholes, derivations)
                self.found[start + row].append(near)

    def _reach(self) -> Array:
        reach: Array = np.minimum(self.limits, _RIVAL * self.nearest + self.noise)
        return reach

    def candidates(self) -> Iterator[tuple[str, Candidates]]:
        striking = (self.nearest < STRIKING * self.spreads).tolist()
        constant = (self.spreads <= self.noise).tolist()
        for row, reach in enumerate(self._reach().tolist()):
            by_whole: dict[str, list[Derivation]] = defaultdict(list)
            for distances, columns, wholes, derivations in self.found[row]:
                for column in columns[distances <= reach].tolist():
                    whole, derivation = divmod(column, len(derivations))
                    by_whole[wholes[whole]].append(derivations[derivation])
            if by_whole:
                candidates = Candidates(dict(by_whole), constant[row], striking[row])
                yield from ((name, candidates) for name in self.names[row])


def search(
    parts: Mapping[str, Tensor],
    wholes: Mapping[str, Tensor],
    derive: Deriver,
    known_samples: dict[str, Array],
    *,
    sliced: bool,
    correlation: int = 0,
) -> dict[str, Candidates]:
    """The candidates among `wholes` for those of `parts` that have any.

    derive: the derivations to try between two shapes
    known_samples: keeps the parts' samples for the next search
    sliced: whether the parts are smaller than their wholes
    correlation: 1 or -1 to look past a constant that is added, or a factor of that sign
    """
    part_names = indexed(parts, lambda name: parts[name].shape)
    whole_names = indexed(wholes, lambda name: wholes[name].shape)
    samples: dict[Shape, _Samples] = {}

    def samples_for(shape: Shape) -> _Samples:
        if shape not in samples:
            new = [name for name in part_names[shape] if name not in known_samples]
            positions = sample_positions(parts[part_names[shape][0]].size)
            taken = gather_each([parts[name] for name in new], positions)
            known_samples.update(zip(new, taken, strict=True))
            own = np.array([known_samples[name] for name in part_names[shape]])
            own = correlation * _standardised(own) if correlation else own
            samples[shape] = _Samples(dict(zip(part_names[shape], own, strict=True)))
        return samples[shape]

    sought = _worth_seeking(part_names, whole_names, sliced)
    for whole, names in whole_names.items():
        every_derivation = (
            (shape, derivation) for shape in sought[whole] for derivation in derive(whole, shape)
        )
        for derivations in batched(every_derivation, _SAMPLES_AT_ONCE // 4):
            positions = np.array([derivation.sample_sources() for _, derivation in derivations])
            for batch in batched(names, _SAMPLES_AT_ONCE // len(derivations)):
                values = gather_each([wholes[name] for name in batch], positions)
                values = _standardised(values) if correlation else values
                start = 0
                for shape, members in groupby(derivations, key=lambda member: member[0]):
                    own = [derivation for _, derivation in members]
                    samples_for(shape).measure(values[:, start : start + len(own)], batch, own)
                    start += len(own)
    return {name: candidates for each in samples.values() for name, candidates in each.candidates()}


def _standardised(samples: Array) -> Array:
    centred = samples - samples.mean(axis=-1, keepdims=True)
    lengths = np.sqrt(spread(samples))[..., None]
    return np.asarray(centred / np.where(lengths > 0, lengths, 1))


def _worth_seeking(
    parts: Mapping[Shape, list[str]], wholes: Mapping[Shape, list[str]], sliced: bool
) -> dict[Shape, list[Shape]]:
    """For each whole's shape, those of the parts to seek in it.

    Where the shapes are very many, a part is sought only in the likeliest: those of its own layer,
    with its axes, or of a multiple of its size.
    """
    shapes = list(wholes)
    sizes = np.array([prod(shape) for shape in shapes], np.int64)
    by_trait: dict[object, list[int]] = defaultdict(list)
    for at, shape in enumerate(shapes):
        for trait in {*shape, *map(layer_of, wholes[shape])}:
            by_trait[trait].append(at)
    most = max(_FEWEST_WHOLES, _SHAPE_PAIRS // max(1, len(parts)))
    sought: dict[Shape, list[Shape]] = defaultdict(list)
    for shape, names in parts.items():
        size = prod(shape)
        [possible] = (sizes > size if sliced else sizes == size).nonzero()
        if len(possible) > most:
            score = (sizes % size == 0) + size / sizes
            for trait in {*shape, *map(layer_of, names)}:
                is_axis = isinstance(trait, int)
                score[by_trait[trait]] += 1 if is_axis else _WEIGHT_OF_A_LAYER
            possible = possible[np.argsort(-score[possible], kind="stable")[:most]]
        for at in possible.tolist():
            sought[shapes[at]].append(shape)
    return sought
