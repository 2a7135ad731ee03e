"""How links outvote others: on a value, on how they are grouped, and on their order."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, TypeVar

from tensorctl_engine.analysis.match.names import indexed
from tensorctl_engine.analysis.match.pattern.links import Link, Misfit

Value = TypeVar("Value", bound=Hashable)
Grouping = Callable[[Link], Hashable]
Position = Callable[[Link], tuple[int, ...]]


def _weight(links: Sequence[Link]) -> tuple[int, int]:
    """How much the links count for in a vote: their number, and then their elements."""
    return len(links), sum(link.size for link in links)


def outvoted(
    links: Iterable[Link],
    scope: Grouping,
    value_of: Callable[[Link], Value | None],
    merit: Callable[[Value, Sequence[Link]], Any] = lambda _, voters: _weight(voters),
) -> Iterator[tuple[Link, Link]]:
    """Each link that lacks the value that wins in its scope, with one that voted for that.

    value_of: a link's vote, where None cannot win
    merit: by which a value wins, given its voters
    """
    for alike in indexed(links, scope).values():
        voters: dict[Value, list[Link]] = defaultdict(list)
        for link in alike:
            if (value := value_of(link)) is not None:
                voters[value].append(link)
        if voters and all(len(own) < len(alike) for own in voters.values()):
            usual = max(voters, key=lambda value: merit(value, voters[value]))
            yield from ((link, voters[usual][0]) for link in alike if value_of(link) != usual)


def crossings(links: Iterable[Link], first: Grouping, second: Grouping) -> Iterator[Misfit]:
    """The links that keep two groupings of them from nesting.

    A port may split a group, or join several. But if a part of one group joins a part of another,
    something has moved, and the lighter part misfits.
    """
    parts = indexed(links, lambda link: (first(link), second(link)))
    sizes = [Counter(groups) for groups in zip(*parts, strict=True)]
    tangled = {part for part in parts if sizes[0][part[0]] > 1 and sizes[1][part[1]] > 1}
    if not tangled:
        return
    for at in (1, 0):
        for own in indexed(parts, itemgetter(at)).values():
            if tangled.isdisjoint(own):
                continue
            heaviest, runner_up, *_ = sorted(own, key=lambda x: _weight(parts[x]), reverse=True)
            for part in own:
                ours, rivals = parts[part], parts[runner_up if part == heaviest else heaviest]
                is_tied = _weight(ours) == _weight(rivals)
                if _weight(ours) < _weight(rivals) or (is_tied and part in tangled):
                    yield from (Misfit.beside(link, rivals[0]) for link in ours)


def inversions(links: Iterable[Link], first: Position, second: Position) -> list[Misfit]:
    """The links that are not where they would be if `second` rose with `first`."""
    in_order = sorted(links, key=lambda link: (first(link), second(link)))
    holders = sorted(in_order, key=second)
    return [
        Misfit.out_of_order(link, holder)
        for link, holder in zip(in_order, holders, strict=True)
        if second(link) != second(holder)
    ]
