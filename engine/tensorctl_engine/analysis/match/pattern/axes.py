"""One order of axes for all the tensors of a rank, which those that are not square show."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import accumulate, groupby, permutations
from operator import mul
from typing import NamedTuple

from tensorctl_engine.analysis.diff.pairing import sliced
from tensorctl_engine.analysis.match.found import are_identical
from tensorctl_engine.analysis.match.names import indexed
from tensorctl_engine.analysis.match.pattern.links import Link, Linker, Misfit, transform_of
from tensorctl_engine.analysis.match.vocabulary import is_table
from tensorctl_engine.analysis.match.weight_uses import WeightUses
from tensorctl_engine.analysis.rules.views import reshaped
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.side import Side

Order = tuple[int, ...]

_HIGHEST_RANK = 5
_TRANSPOSE = "a b -> b a"
_GROUP = re.compile(r"\([^()]*\)|\w+")


class _Reordering(NamedTuple):
    """What a link does to the axes of its tensor of lower rank, or else of EXPECTED's."""

    side: Side  # of that tensor
    source: Shape
    target: Shape
    found: Order  # of the axes that are longer than 1
    flipped: bool  # whether one side's graph transposes the matrix before it multiplies by it

    @property
    def family(self) -> Hashable:
        """A matrix keeps its convention when it is split into heads, but not as a 1x1 kernel."""
        is_padded = len(self.target) > len(self.source) and 1 in self.target
        return len(self.source), len(self.target) if is_padded else None

    def under(self, convention: Order) -> Order:
        return convention[::-1] if self.flipped else convention

    def allows(self, convention: Order) -> bool:
        """Whether the convention gives its shape."""
        return _gives(self.source, self.under(convention), self.target)

    def follows(self, convention: Order) -> bool:
        return _long_axes(self.source, self.under(convention)) == self.found


def other_axis_order(
    links: Sequence[Link], linker: Linker, uses: Sequence[WeightUses]
) -> Iterator[Misfit]:
    """The links whose axes are in another order than the port's, although their shapes fit it.

    `uses` has what each side's graph says.
    """
    reorderings = {
        link: reordering for link in links if (reordering := _reordering(link, uses)) is not None
    }
    tables = {link for link, each in reorderings.items() if _is_table(link, each)}
    for link in tables:
        if reorderings[link].allows((0, 1)) and not link.shared and "head" not in link.meanings:
            yield from _against(link, reorderings[link], (0, 1), "it is a lookup table", linker)
    others = [link for link in reorderings if link not in tables]
    for family in indexed(others, lambda link: reorderings[link].family).values():
        yield from _against_convention({link: reorderings[link] for link in family}, linker)


def _against_convention(family: dict[Link, _Reordering], linker: Linker) -> Iterator[Misfit]:
    """Shapes vote first, those of a tensor's nearest relatives before the rest, and then values."""
    groups = indexed(family, lambda link: (link[Side.EXPECTED].kind, family[link]))
    voters: dict[str, Counter[_Reordering]] = defaultdict(Counter)
    for (kind, reordering), links in groups.items():
        for scope in _scopes(kind):
            voters[scope][reordering] += len(links)

    @cache
    def by_shapes(scope: str, convention: Order) -> int:
        return sum(count for voter, count in voters[scope].items() if voter.allows(convention))

    @cache
    def by_values(convention: Order) -> int:
        return sum(count for voter, count in voters[""].items() if voter.follows(convention))

    for (kind, reordering), links in groups.items():
        unchanged = tuple(range(len(reordering.source)))
        support = {
            convention: (
                [by_shapes(scope, convention) for scope in _scopes(kind)],
                by_values(convention),
                convention != unchanged,  # a step is more easily left out than added
                reordering.follows(convention),
            )
            for convention in permutations(unchanged)
            if reordering.allows(convention)
        }
        if not support:
            continue
        best = max(support, key=support.__getitem__)
        if not reordering.follows(best):
            examples = [own[0] for (_, each), own in groups.items() if each.follows(best)]
            examples.sort(key=lambda link: link[Side.EXPECTED].kind != links[0][Side.EXPECTED].kind)
            reason = "its shape is that of a transpose"
            if examples:
                reason = f"{examples[0].rule.label} is {transform_of(examples[0].rule)}"
            for link in links:
                yield from _against(link, reordering, best, reason, linker)


def _against(
    link: Link, reordering: _Reordering, convention: Order, reason: str, linker: Linker
) -> Iterator[Misfit]:
    """The misfit, unless the convention gives the same values, as for a symmetric matrix."""
    if reordering.follows(convention):
        return
    name, key = link.rule.ends[reordering.side]
    source = sliced(linker.tensors[reordering.side][name], key).tensor
    units = [axis for axis, length in enumerate(source.shape) if length == 1]
    order = reordering.under(convention)
    found = reshaped(source.permuted([*reordering.found, *units]), reordering.target)
    if are_identical(found, reshaped(source.permuted(order), reordering.target)):
        return
    intended = None
    if len(reordering.source) == len(reordering.target) == 2 and not is_rotary(link):
        intended = link.rule._replace(rearrange=_TRANSPOSE if order == (1, 0) else None, sizes=())
    yield Misfit(link.rule, f"it is {transform_of(link.rule)}, whereas {reason}", intended)


def is_rotary(link: Link) -> bool:
    return "half" in (link.rule.rearrange or "")


def pattern_axes(pattern: str) -> list[list[list[str]]]:
    """For each side of an einops pattern, the names in each of its axes."""
    return [
        [group.strip("()").split() for group in _GROUP.findall(side)]
        for side in pattern.split("->")
    ]


def _reordering(link: Link, uses: Sequence[WeightUses]) -> _Reordering | None:
    ours, theirs = (end.shape for end in link.ends)
    side = Side.ACTUAL if len(ours) < len(theirs) else Side.EXPECTED
    source, target = link.ends[side].shape, link.ends[side.other].shape
    if not 2 <= len(source) <= _HIGHEST_RANK:
        return None
    found = _found_order(link.rule.rearrange, side, source)
    if found is None or len(found) < 2:
        return None
    is_flipped = [name in uses[x].transposed for x, (name, _) in enumerate(link.rule.ends)]
    return _Reordering(side, source, target, found, len(source) == 2 and sum(is_flipped) == 1)


@lru_cache(1024)
def _found_order(pattern: str | None, side: Side, source: Shape) -> Order | None:
    """The order in which the pattern has the axes of `source`. None if it takes any apart."""
    if pattern is None:
        return _long_axes(source, tuple(range(len(source))))
    before, after = pattern_axes(pattern)
    own, other = (before, after) if side is Side.EXPECTED else (after, before)
    axis_of = {name: axis for axis, names in enumerate(own) for name in names}
    pieces = [name for names in other for name in names if name != "1"]
    runs = [(axis, list(names)) for axis, names in groupby(pieces, axis_of.__getitem__)]
    for axis, names in runs:
        is_interleaved = "half" in names and sorted(names) == sorted(own[axis])
        if names != own[axis] and not is_interleaved:
            return None
    return tuple(axis for axis, _ in runs)


def _long_axes(shape: Shape, order: Order) -> Order:
    return tuple(axis for axis in order if shape[axis] > 1)


@lru_cache(1 << 12)
def _gives(source: Shape, order: Order, target: Shape) -> bool:
    """Whether `target` is `source` in this order, with some axes split if its rank is higher."""
    moved = tuple(source[axis] for axis in order)
    if len(source) == len(target):
        return moved == target
    return set(accumulate(moved, mul)) <= {1, *accumulate(target, mul)}


def _scopes(kind: str) -> list[str]:
    """The modules that a kind of tensor is in, from the innermost to the whole model."""
    ends = [0, *(found.start() for found in re.finditer(r"[./]", kind))]
    return [kind[:end] for end in reversed(ends)]


def _is_table(link: Link, reordering: _Reordering) -> bool:
    is_matrix = len(reordering.source) == len(reordering.target) == 2
    return is_matrix and any(is_table(end.meanings) for end in link.ends)
