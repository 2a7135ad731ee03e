"""How a tensor of one shape can be derived from a tensor of another, on shapes alone."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, permutations
from math import gcd, prod
from string import ascii_letters
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.rules.operations import Operation
from tensorctl_engine.analysis.rules.rule import Rule
from tensorctl_engine.analysis.rules.views import Run, grouped
from tensorctl_engine.analysis.sampling import sample_positions
from tensorctl_engine.core.blocks import simplified
from tensorctl_engine.core.layout import Layout, Shape, inverse
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.workspace import Array

_MAX_PERMUTED_RANK = 7  # above it, only the same order and its reverse are tried
_MAX_HEAD_SIZE = 1024
_MAX_OFFSETS = 512  # of equal parts, such as experts
_MAX_UNEQUAL_OFFSETS = 12
_MAX_DERIVATIONS_PER_AXIS = 2048  # past this, only the slices that touch an edge are tried

Axes = Sequence[Sequence[Run]]  # for each axis, its pieces from the outermost on


@dataclass(frozen=True, eq=False)
class Arrangement:
    """Each axis of the result, as pieces of the C order of a source of shape `source`."""

    source: Shape
    axes: Axes
    names: Mapping[Run, str]


@lru_cache(1024)
def _notation(
    arrangement: Arrangement, *, backwards: bool
) -> tuple[str | None, tuple[tuple[str, int], ...]]:
    """Its einops pattern, and the sizes that the pattern needs."""
    pieces = sorted(chain(*arrangement.axes), key=lambda run: -run[1])
    source = grouped(pieces, arrangement.source) or []
    left, right = (arrangement.axes, source) if backwards else (source, arrangement.axes)
    if list(map(list, left)) == list(map(list, right)):
        return None, ()
    letters = (letter for letter in ascii_letters if letter not in arrangement.names.values())
    names = {run: arrangement.names.get(run) or next(letters) for run in chain(*left)}

    def written(axis: Sequence[Run]) -> str:
        text = " ".join(names[run] for run in axis) or "1"
        return f"({text})" if len(axis) > 1 else text

    # einops works out one piece of each axis: a head's `d` if it has that, or else its last.
    given = [sorted(axis, key=lambda run: arrangement.names.get(run) == "d")[:-1] for axis in left]
    pattern = " -> ".join(" ".join(map(written, side)) for side in (left, right)).strip()
    return pattern, tuple((names[run], run[0]) for run in chain(*given))


class Cut(NamedTuple):
    axis: int
    taken: range

    def __str__(self) -> str:
        start, stop, step = self.taken.start, self.taken.stop, self.taken.step
        if len(self.taken) == 1:
            text = str(start)
        else:
            text = f"{start}:{stop}" if step == 1 else f"{start}::{step}"
        return ", ".join([":"] * self.axis + [text])


@dataclass(frozen=True, eq=False)
class Derivation:
    """How a part is made from a whole: perhaps an operation, perhaps a cut, and an arrangement."""

    whole: Shape
    cut: Cut | None
    arrangement: Arrangement
    operation: Operation | None = None

    def sample_sources(self) -> Array:
        """Where the part's sample lies in the C order of the whole."""
        if self.cut is None:
            return _sample_sources(self.arrangement)
        axis, taken = self.cut
        inner = prod(self.whole[axis + 1 :])
        from_0 = range(0, taken.stop - taken.start, taken.step)
        first = _in_whole(self.arrangement, inner, self.whole[axis], from_0)
        return first + taken.start * inner

    def rule(self, part: str, whole: str, whole_side: Side) -> Rule:
        """The rule for the tensors of these names, of which `whole` is on that side."""
        key = self.cut and str(self.cut)
        pattern, sizes = _notation(self.arrangement, backwards=whole_side is Side.ACTUAL)
        if whole_side is Side.ACTUAL:
            rule = Rule(whole, part, actual_slice=key, rearrange=pattern, sizes=sizes)
        else:
            rule = Rule(part, whole, expected_slice=key, rearrange=pattern, sizes=sizes)
        if self.operation:
            return rule._replace(operation=self.operation, computed_side=whole_side)
        return rule


@lru_cache(1024)
def _sample_sources(arrangement: Arrangement) -> Array:
    positions = sample_positions(prod(arrangement.source))
    found = np.zeros_like(positions)
    for length, stride in reversed(list(chain(*arrangement.axes))):
        positions, along = np.divmod(positions, length)
        found += along * stride
    return found


@lru_cache(1024)
def _in_whole(arrangement: Arrangement, inner: int, full: int, taken: range) -> Array:
    rows, within = np.divmod(_sample_sources(arrangement), inner)
    outer, along = np.divmod(rows, len(taken))
    found: Array = (outer * full + along * taken.step) * inner + within
    return found


def whole_derivations(whole: Shape, part: Shape, *, rotary: bool) -> list[Derivation]:
    """For shapes of one size, the plainest first. `rotary` asks for rows in rotary order."""
    return [Derivation(whole, None, each) for each in _arrangements(whole, part, rotary)]


def sliced_derivations(
    whole: Shape, part: Shape, edges: Collection[int], *, rotary: bool
) -> list[Derivation]:
    """As `whole_derivations`, for a part that is smaller than its whole.

    `edges` are indices at which other parts of such a whole are known to start or stop.
    """
    derivations = []
    for axis, full in enumerate(whole):
        length, rest = divmod(prod(part) * full, prod(whole))
        if rest or not 0 < length < full:
            continue
        kept = [length] if length > 1 else []  # an index drops its axis
        source = (*whole[:axis], *kept, *whole[axis + 1 :])
        # Slices that keep no axis as it is are not made in practice, and there are very many.
        if min(len(source), len(part)) > 1 and set(source).isdisjoint(part):
            continue
        if not (arrangements := _arrangements(source, part, rotary)):
            continue
        starts = {start for edge in (0, full, *edges) for start in (edge, edge - length)}
        most = min(_MAX_OFFSETS, _MAX_DERIVATIONS_PER_AXIS // len(arrangements))
        step = gcd(length, full)
        if step != length:
            most = min(most, _MAX_UNEQUAL_OFFSETS)
        if full // step <= most:
            starts.update(range(0, full, step))
        cuts = [range(at, at + length) for at in sorted(starts) if 0 <= at <= full - length]
        if full == 2 * length > 2:
            cuts += [range(0, full, 2), range(1, full, 2)]
        derivations += [
            Derivation(whole, Cut(axis, cut), each) for cut in cuts for each in arrangements
        ]
    return derivations


@lru_cache(256)
def _arrangements(source: Shape, target: Shape, rotary: bool) -> list[Arrangement]:
    """Each order of the axes followed by a reshape, and each reshape followed by an order."""
    axes = [[run] for run in zip(source, Layout.dense(source).strides, strict=True) if run[0] > 1]
    found: dict[Layout, Arrangement] = {}
    for start, names in _interleavings(axes) if rotary else [(axes, {})]:
        for result in _regroupings(start, target):
            runs = list(chain(*result))
            layout = Layout(tuple(run[0] for run in runs), tuple(run[1] for run in runs))
            _, essence = simplified(Layout.dense(layout.shape), layout)
            found.setdefault(essence, Arrangement(source, result, names))
    if rotary:
        return list(found.values())
    # A pattern with no parentheses only reorders the axes.
    return sorted(found.values(), key=lambda each: sum(map(len, each.axes)))


def _regroupings(axes: Axes, target: Shape) -> Iterator[Axes]:
    for order in _orders(len(axes)):
        if (result := grouped([run for at in order for run in axes[at]], target)) is not None:
            yield result
    long = [axis for axis, length in enumerate(target) if length > 1]
    for order in _orders(len(long)):
        if split := grouped(list(chain(*axes)), [target[long[at]] for at in order]):
            in_place = iter([split[at] for at in inverse(order)])
            yield [next(in_place) if length > 1 else [] for length in target]


def _orders(rank: int) -> Iterator[Sequence[int]]:
    if rank <= _MAX_PERMUTED_RANK:
        return permutations(range(rank))
    return iter([range(rank), range(rank)[::-1]])


def _interleavings(axes: Axes) -> Iterator[tuple[Axes, Mapping[Run, str]]]:
    """The two halves of each head made to alternate, as for rotary embeddings, or the reverse."""
    for at, [(length, stride)] in enumerate(axes if len(axes) <= 3 else ()):
        for size in range(4, min(length, _MAX_HEAD_SIZE) + 1, 2):
            if length % size:
                continue
            head = (length // size, size * stride)
            for outer, inner, words in (
                (2, size // 2, ("half", "d")),
                (size // 2, 2, ("d", "half")),
            ):
                first, second = (outer, inner * stride), (inner, stride)
                interleaved = [run for run in (head, second, first) if run[0] > 1]
                names = {head: "head", first: words[0], second: words[1]}
                yield [*axes[:at], interleaved, *axes[at + 1 :]], names
