"""Tensors that a port has parted from their layer or their module, perhaps in every layer."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product

from tensorctl_engine.analysis.diff.pairing import Named
from tensorctl_engine.analysis.match.names import DIGITS, MOST_NUMBERS, indexed, is_index, last_axis
from tensorctl_engine.analysis.rules.rule import Rule, sliced_name

_MODULE = re.compile(r".*(?:[./]|_(?=(?:weight|kernel|bias)$))|")

# From a name and its slice to each place that the tensor is in, with the role that it has there.
Places = Callable[[str, str | None], Iterator[tuple[str, str]]]


def layers_of(name: str, key: str | None) -> Iterator[tuple[str, str]]:
    for number in islice(DIGITS.finditer(name), MOST_NUMBERS):
        yield name[: number.end()], sliced_name(name[number.end() :], key)
    if is_index(key):
        yield f"[{last_axis(key)}]", name


def modules_of(name: str, key: str | None) -> Iterator[tuple[str, str]]:
    role = _MODULE.sub("", name, count=1)
    yield sliced_name(name.removesuffix(role), last_axis(key)), role


def strays(rules: Sequence[Rule], expected: Named, places: Places) -> Iterator[tuple[Rule, Rule]]:
    """Each pair that is in the wrong place, with one of those that it has been parted from.

    A port may split a place in two, but then neither takes from elsewhere what the other got.
    """
    uses = Counter(rule.source for rule in rules)
    destinations: dict[tuple[int, str], list[tuple[str, tuple[str, str], Rule]]] = defaultdict(list)
    places_with: dict[tuple[str, str], set[str]] = defaultdict(set)
    for rule in rules:
        if uses[rule.source] == 1:  # a shared tensor belongs to no one place
            ours = enumerate(places(rule.actual, rule.actual_slice))
            theirs = places(rule.expected, rule.expected_slice)
            for (depth, (place, role)), (origin, old_role) in product(ours, theirs):
                destinations[depth, origin].append((place, (role, old_role), rule))
                places_with[role, old_role].add(place)
    for moved in destinations.values():
        parts = indexed(moved, lambda move: move[0])
        clashes = {
            (place, other)
            for place, roles, _ in moved
            for other in parts.keys() & places_with[roles]
            if other != place
        }
        for clash in sorted(clashes):
            both = [[rule for *_, rule in parts[place]] for place in clash]
            for part, rest in (both, both[::-1]):
                if _bulk(part, expected) <= _bulk(rest, expected):
                    yield from ((rule, rest[0]) for rule in part)


def _bulk(rules: Sequence[Rule], expected: Named) -> tuple[int, int]:
    return len(rules), sum(expected[rule.expected].tensor.size for rule in rules)
