"""The pairs where another tensor's name suits clearly better than the partner's."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from tensorctl_engine.analysis.match.names import DIGITS, indexed
from tensorctl_engine.analysis.match.pattern.links import Link, LinkEnd, Misfit
from tensorctl_engine.analysis.match.vocabulary import ROLES
from tensorctl_engine.analysis.rules.operations import FoldBias
from tensorctl_engine.core.side import Side

# Words that an exchange of partners must gain. One is enough if it is a telling word, and the
# tensors are of one size, so that they could have been loaded in each other's place.
CLEAR_GAIN = 2
_MOST_RIVALS = 256  # for one word


class _Naming(NamedTuple):
    """What the two names of some links mean. An unpaired tensor has one name."""

    ours: frozenset[str]
    theirs: frozenset[str]
    size: int


def better_partner(
    links: Sequence[Link], unpaired: Sequence[Sequence[LinkEnd]], expected: set[str]
) -> Iterator[Misfit]:
    """`unpaired` has each side's tensors that are in no link; `expected` all EXPECTED's names."""
    yield from _better_exchanged(links)
    yield from _not_the_namesake(links, expected)
    for side in Side:
        yield from _better_unpaired(links, side, unpaired[side])


def _not_the_namesake(links: Sequence[Link], expected: set[str]) -> Iterator[Misfit]:
    settled = {x[Side.ACTUAL].name for x in links if x[Side.ACTUAL].name == x[Side.EXPECTED].name}
    paired = {link[Side.EXPECTED].name for link in links}
    for link in links:
        ours, theirs = link[Side.ACTUAL], link[Side.EXPECTED]
        # Where stages are cut anew, a name passes to another layer, and only their order tells.
        is_staged = max(len(ours.layers), len(theirs.layers)) > 1
        if ours.name in expected and ours.name not in settled:
            is_alike = DIGITS.sub("#", ours.name) == DIGITS.sub("#", theirs.name)
            is_restaged = is_staged and is_alike and ours.name in paired
            if not (is_restaged or isinstance(link.rule.operation, FoldBias)):
                yield Misfit(link.rule, f"it is {link.rule.source}, and not its namesake")
        elif ours.layer.numbers != theirs.layer.numbers and not (is_staged or link.shared):
            short, long = sorted((ours.kind, theirs.kind), key=len)
            if f".{long}".endswith(f".{short}") and not ours.counts_modules:
                yield Misfit(link.rule, f"it is {link.rule.source}, and not that of its own layer")


def _better_exchanged(links: Sequence[Link]) -> Iterator[Misfit]:
    """The links whose names would have more in common if they exchanged partners with another."""
    namings = indexed(links, _naming)
    ours = Counter(word for naming in namings for word in naming.ours)
    theirs = Counter(word for naming in namings for word in naming.theirs)
    # A word that both sides use as often has been kept, whatever it means.
    telling = ROLES | {word for word in ours if ours[word] == theirs[word]}
    offering: dict[str, list[_Naming]] = defaultdict(list)
    for naming in namings:
        for word in naming.theirs - naming.ours:
            offering[word].append(naming)
    for naming, own in namings.items():
        wanted = sorted(naming.ours - naming.theirs)
        rivals = [rival for word in wanted for rival in offering[word][:_MOST_RIVALS]]
        better = [rival for rival in rivals if _suits_clearly_better(naming, rival, telling)]
        if better:
            others = namings[max(better, key=lambda rival: _gain(naming, rival))]
            yield from _crossed(own, others)
            yield from _crossed(others, own)


def _better_unpaired(
    links: Sequence[Link], side: Side, unpaired: Sequence[LinkEnd]
) -> Iterator[Misfit]:
    """The links that one of the `unpaired` tensors of `side` would suit better."""
    in_layer = indexed(unpaired, lambda end: (end.address.layer.numbers, prod(end.shape)))
    for link in links if unpaired else ():
        partner, seeker = link.ends[side], link.ends[side.other]
        shared = seeker.meanings & partner.meanings
        better = [
            end
            for end in in_layer[partner.address.layer.numbers, link.size][:_MOST_RIVALS]
            if end.address.layer.list_name == partner.address.layer.list_name
            and shared <= end.meanings
            and (seeker.meanings & end.meanings & ROLES) - shared
        ]
        if link.shared and seeker.address.layer.numbers != partner.address.layer.numbers:
            own_layer = in_layer[seeker.address.layer.numbers, link.size][:_MOST_RIVALS]
            better += [end for end in own_layer if end.address.kind == partner.address.kind]
        if better:
            text = f"it is {link.rule.source}, while {better[0].address.name} is in no pair"
            yield Misfit(link.rule, text)


def _naming(link: Link) -> _Naming:
    ours, theirs = link.ends
    return _Naming(ours.meanings, theirs.meanings, link.size)


def _gain(one: _Naming, other: _Naming) -> int:
    """How many more words the names would share if the two exchanged their partners."""
    exchanged = len(one.ours & other.theirs) + len(other.ours & one.theirs)
    return exchanged - len(one.ours & one.theirs) - len(other.ours & other.theirs)


def _suits_clearly_better(one: _Naming, other: _Naming, telling: frozenset[str]) -> bool:
    gain = _gain(one, other)
    if gain >= CLEAR_GAIN:
        return True
    one, other = (x._replace(ours=x.ours & telling) for x in (one, other))
    return gain > 0 and _gain(one, other) > 0 and one.size == other.size


def _crossed(links: Sequence[Link], others: Sequence[Link]) -> Iterator[Misfit]:
    in_layer = {other[Side.EXPECTED].layer.numbers: other for other in others}
    for link in links:
        other = in_layer.get(link[Side.EXPECTED].layer.numbers, others[0]).rule
        yield Misfit(link.rule, f"it is {link.rule.source}, and {other.label} is {other.source}")
