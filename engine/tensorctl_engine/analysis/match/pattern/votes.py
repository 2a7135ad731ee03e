"""The two ways in which links can disagree: in how they are grouped, and in their order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from tensorctl_engine.analysis.match.names import indexed
from tensorctl_engine.analysis.match.pattern.links import Link, Misfit

Grouping = Callable[[Link], Hashable]
Position = Callable[[Link], tuple[int, ...]]


def weight(links: Sequence[Link]) -> tuple[int, int]:
    """How much the links count for in a vote: their number, and then their elements."""
    return len(links), sum(link.size for link in links)


def crossings(links: Iterable[Link], first: Grouping, second: Grouping) -> Iterator[Misfit]:
    """The links that keep two groupings of them from nesting.

    A port may split a group, or join several. But if a part of one group joins a part of another,
    something has moved, and the lighter part misfits.
    """
    parts = indexed(links, lambda link: (first(link), second(link)))
    if any(len(set(groups)) == len(parts) for groups in zip(*parts, strict=True)):
        return  # one grouping only divides the other
    parts_of: dict[tuple[int, Hashable], list[tuple[Hashable, Hashable]]] = defaultdict(list)
    for part in parts:
        for group in enumerate(part):
            parts_of[group].append(part)
    tangled = {part for part in parts if all(len(parts_of[x]) > 1 for x in enumerate(part))}
    for own in parts_of.values():
        if tangled.isdisjoint(own):
            continue
        weights = {part: weight(parts[part]) for part in own}
        heaviest, runner_up, *_ = sorted(own, key=weights.__getitem__, reverse=True)
        for part in own:
            rival = runner_up if part == heaviest else heaviest
            tied = weights[part] == weights[rival]
            if weights[part] < weights[rival] or (tied and part in tangled):
                yield from (Misfit.beside(link, parts[rival][0]) for link in parts[part])


def inversions(links: Iterable[Link], first: Position, second: Position) -> list[Misfit]:
    """The links that are not where they would be if `second` rose with `first`."""
    in_order = sorted(links, key=lambda link: (first(link), second(link)))
    holders = sorted(in_order, key=second)
    return [
        Misfit(
            link.rule,
            f"it is {link.rule.source}, out of order with {holder.rule.label}, "
            f"which is {holder.rule.source}",
        )
        for link, holder in zip(in_order, holders, strict=True)
        if second(link) != second(holder)
    ]
