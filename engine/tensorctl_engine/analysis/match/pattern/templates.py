"""One template of names for each kind of tensor, and one module for each module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache

from tensorctl_engine.analysis.match.names import indexed
from tensorctl_engine.analysis.match.pattern.links import Link, Misfit, extents
from tensorctl_engine.analysis.match.pattern.votes import crossings
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.side import Side


def other_template(links: Sequence[Link]) -> Iterator[Misfit]:
    """The links that are named unlike the same tensor in the other layers."""
    templates = {(link[Side.ACTUAL].template, link[Side.EXPECTED].template) for link in links}
    if all(len(set(own)) == len(templates) for own in zip(*templates, strict=True)):
        return  # each has become one other, as is usual
    for side in (Side.EXPECTED, Side.ACTUAL):
        for depth in range(max(len(link[side].layers) for link in links)):
            deep_enough = [link for link in links if len(link[side].layers) > depth]
            yield from _crossed_kinds(deep_enough, side, depth)
    yield from _lone_names(links)


def other_module(links: Sequence[Link]) -> Iterator[Misfit]:
    """The links that are parted from their module, as a bias from its weight."""
    yield from crossings(
        (link for link in links if not link.shared),
        lambda link: link[Side.ACTUAL].module,
        lambda link: link[Side.EXPECTED].module,
    )


def _crossed_kinds(links: Sequence[Link], side: Side, depth: int) -> Iterator[Misfit]:
    extent_of = extents(link[side].layers[depth] for link in links)
    # A list may be split in two, so only layers that go to the same lists must be named alike.
    lists: dict[Hashable, set[str]] = defaultdict(set)
    for link in links:
        layer, partner = link[side].layers[depth], link[side.other]
        lists[extent_of[layer.list_name], layer.numbers].update(
            x.list_name for x in partner.layers[:1]
        )
    destinations = {layer: frozenset(names) for layer, names in lists.items()}

    def comparable(link: Link) -> Hashable:
        layer = link[side].layers[depth]
        unit_axes = _unit_axes(link.ends[side].shape)
        extent = extent_of[layer.list_name]
        return extent, destinations[extent, layer.numbers], unit_axes

    for alike in indexed(links, comparable).values():
        yield from crossings(
            alike,
            lambda link: link[side].layers[depth].kind,
            lambda link: link[side.other].template,
        )


@lru_cache(1024)
def _unit_axes(shape: Shape) -> tuple[bool, ...]:
    """One list can hold several sorts of module, such as depthwise and pointwise convolutions."""
    return tuple(length == 1 for length in shape)


def _lone_names(links: Sequence[Link]) -> Iterator[Misfit]:
    """A name that only one layer has, although that layer's other modules are named as usual."""
    lone: list[tuple[Link, Link]] = []
    usual_modules: dict[Hashable, set[str]] = defaultdict(set)
    for alike in indexed(links, lambda link: link[Side.EXPECTED].kind).values():
        named = indexed(alike, lambda link: link[Side.ACTUAL].template).values()
        usual = max(named, key=len)
        if 2 * len(usual) > len(alike):
            lone += [(own[0], usual[0]) for own in named if len(own) == 1 and own is not usual]
            for address in (link[Side.EXPECTED] for link in usual):
                usual_modules[address.layer.list_name, address.layer.numbers].add(address.module)
    for link, like in lone:
        address = link[Side.EXPECTED]
        if usual_modules[address.layer.list_name, address.layer.numbers] - {address.module}:
            yield Misfit.beside(link, like)
