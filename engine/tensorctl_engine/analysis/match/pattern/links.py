"""A pair as the pattern sees it, and what is said of one that does not fit."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from tensorctl_engine.analysis.diff.pairing import Named
from tensorctl_engine.analysis.match.names import slice_start
from tensorctl_engine.analysis.match.pattern.addresses import Address, Addresses, Layer
from tensorctl_engine.analysis.rules.coverage import sliced_shape
from tensorctl_engine.analysis.rules.rule import End, Rule
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.side import Side

_MOST_FUSED = 3  # q, k and v


class LinkEnd(NamedTuple):
    """One side of a pair."""

    address: Address
    shape: Shape  # after its slice
    meanings: frozenset[str]


@dataclass(frozen=True, eq=False)
class Link:
    rule: Rule
    ends: tuple[LinkEnd, LinkEnd]
    shared: bool  # whether one of its tensors is in another pair too, and so has no one place

    def __getitem__(self, side: Side) -> Address:
        return self.ends[side].address

    @property
    def size(self) -> int:
        return prod(self.ends[Side.ACTUAL].shape)

    @property
    def meanings(self) -> frozenset[str]:
        """What either of its names says."""
        return self.ends[Side.ACTUAL].meanings | self.ends[Side.EXPECTED].meanings


class Misfit(NamedTuple):
    rule: Rule
    text: str
    intended: Rule | None = None  # what the pattern gives it, where only its transform differs

    @classmethod
    def beside(cls, link: Link, other: Link) -> Misfit:
        """For a `link` that is out of place, as the pair `other` shows."""
        text = f"it is {link.rule.source}, whereas {other.rule.source} became {other.rule.label}"
        return cls(link.rule, text)

    @classmethod
    def out_of_order(cls, link: Link, other: Link) -> Misfit:
        rival = f"{other.rule.label}, which is {other.rule.source}"
        return cls(link.rule, f"it is {link.rule.source}, out of order with {rival}")


class Linker:
    """Makes links between the tensors of `actual` and those of `expected`."""

    def __init__(self, actual: Named, expected: Named) -> None:
        self.tensors = actual, expected
        self.addresses = Addresses(actual), Addresses(expected)

    def end(
        self, side: Side, name: str, key: str | None = None, keys: Sequence[str] = ()
    ) -> LinkEnd:
        """For the tensor `name`, or for the slice `key` among all its slices, `keys`, in order."""
        addresses = self.addresses[side]
        address = addresses.of(name, key)
        part = keys.index(key) if key and len(keys) <= _MOST_FUSED else 0
        meanings = addresses.vocabulary.meanings(address.name_kind, part, len(keys))
        if purpose := "norm" in meanings and addresses.purpose(address):
            meanings |= purpose
        return LinkEnd(address, sliced_shape(self.tensors[side][name].tensor.shape, key), meanings)

    def links(self, rules: Sequence[Rule]) -> list[Link]:
        """A link for each of `rules`, which have their numbers filled in."""
        ours, theirs = (self._ends(side, [rule.ends[side] for rule in rules]) for side in Side)
        return [
            Link(rule, (our_end, their_end), shared=our_uses > 1 or their_uses > 1)
            for rule, (our_end, our_uses), (their_end, their_uses) in zip(
                rules, ours, theirs, strict=True
            )
        ]

    def _ends(self, side: Side, ends: Sequence[End]) -> list[tuple[LinkEnd, int]]:
        """Each with the number of pairs that it is in."""
        uses = Counter(ends)
        slices: dict[str, list[str]] = defaultdict(list)
        for name, key in sorted(uses, key=lambda end: slice_start(end[1]) if end[1] else 0):
            if key:
                slices[name].append(key)
        return [
            (self.end(side, name, key, slices.get(name, ())), uses[name, key]) for name, key in ends
        ]


def extents(layers: Iterable[Layer]) -> dict[str, str]:
    """For each list, the first that has the same numbers.

    Such lists, as `attns` and `norms`, hold the parts of the same layers.
    """
    numbers: dict[str, set[tuple[int, ...]]] = defaultdict(set)
    for layer in layers:
        numbers[layer.list_name].add(layer.numbers)
    first: dict[frozenset[tuple[int, ...]], str] = {}
    return {name: first.setdefault(frozenset(own), name) for name, own in numbers.items()}


def transform_of(rule: Rule) -> str:
    """What the rule does, in words that can follow "it is"."""
    steps = [f"the values {rule.operation.wording}"] if rule.operation else []
    if rule.rearrange:
        steps.append(f"rearranged as {rule.rearrangement}")
    return ", ".join(steps) or "not rearranged"
