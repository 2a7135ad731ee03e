"""What the names of tensors say: their numbers, their words, and which belong together."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import NamedTuple, TypeVar

from tensorctl_engine.analysis.rules.rule import Rule

Item = TypeVar("Item")
Key = TypeVar("Key")

MOST_NUMBERS = 4  # that are looked at in one name
DIGITS = re.compile(r"[0-9]+")
# A number that counts layers most often stands apart, as in `layers.3` or `h_3` but not `fc1`.
COUNTER = re.compile(r"(?<![A-Za-z0-9])[0-9]+(?![A-Za-z0-9])")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")


def indexed(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """The items that have each key. Any other key gives an empty list."""
    index = defaultdict(list)
    for item in items:
        index[key(item)].append(item)
    return index


def last_axis(key: str | None) -> str:
    """A weight and its bias are cut at the same indices, though along different axes."""
    return (key or "").rpartition(" ")[2]


def is_index(key: str | None) -> bool:
    """Whether a slice that `match` wrote takes one index, as of a stack of layers."""
    return key is not None and ":" not in last_axis(key)


def module_of(name: str) -> str:
    return name[: max(name.rfind("."), name.rfind("/"), 0)]


def layer_number(name: str) -> re.Match[str] | None:
    return COUNTER.search(name) or DIGITS.search(name)


def replaced(name: str, number: re.Match[str], text: str = "#") -> str:
    return name[: number.start()] + text + name[number.end() :]


def layer_of(name: str) -> str | None:
    number = layer_number(name)
    return number and number[0]


def in_any_layer(name: str) -> str:
    return replaced(name, number) if (number := layer_number(name)) else name


def counted_from_0(names: Collection[str]) -> dict[str, str]:
    """Each name with `dense_0/` for `dense/` where there is a `dense_1/`, as Keras counts."""
    groups = {group for name in names for group in name.split("/")[:-1]}
    return {
        name: "/".join(part + "_0" * (f"{part}_1" in groups) for part in name.split("/"))
        for name in names
    }


@lru_cache(1 << 14)
def words_of(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD.findall(name))


def _without_numbers(rule: Rule) -> Rule:
    """What a rule has in common with its like in the other layers."""
    return Rule(in_any_layer(rule.actual), in_any_layer(rule.expected), *rule[2:])


class Evidence(NamedTuple):
    """Reasons to think that two equal tensors belong together, the weightiest first."""

    same_name: bool
    has_room: bool  # the one that is offered is in no other pair
    as_in_other_layers: bool
    as_its_neighbour: bool  # as a bias goes with its weight
    same_module_words: bool  # but for the words that the port renames
    same_layer: bool
    same_last_word: bool
    whole: bool

    @property
    def strong(self) -> bool:
        by_pattern = self.as_in_other_layers or self.as_its_neighbour or self.same_module_words
        return self.same_name or (self.has_room and by_pattern)


class Conventions:
    """How the names of the certain pairs correspond, by which equal tensors are told apart."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._likes: set[Rule] = set()
        # For two modules with a pair between them, the last axis of each of their slices.
        self._modules: dict[tuple[str, str], set[tuple[str, ...]]] = defaultdict(set)
        self.partner_modules: tuple[dict[str, set[str]], ...] = defaultdict(set), defaultdict(set)
        seen: set[str] = set()
        kept: set[str] = set()
        agreement = 0
        for rule in rules:
            ours, theirs = module_of(rule.actual), module_of(rule.expected)
            if ours and theirs:
                self._modules[ours, theirs].add(_bounds(rule))
                self.partner_modules[0][ours].add(theirs)
                self.partner_modules[1][theirs].add(ours)
            self._likes.add(_without_numbers(rule))
            agreement += 1 if layer_of(rule.actual) == layer_of(rule.expected) else -1
            seen.update(words_of(rule.actual), words_of(rule.expected))
            kept |= set(words_of(rule.actual)).intersection(words_of(rule.expected))
        self._shares_layer_numbers = agreement >= 0
        self._renamed = {word for word in seen - kept if not word.isdigit()}

    def evidence(self, rule: Rule, has_room: bool) -> Evidence:
        modules = module_of(rule.actual), module_of(rule.expected)
        ours, theirs = ([w for w in words_of(m) if w not in self._renamed] for m in modules)
        same_layer = layer_of(rule.actual) == layer_of(rule.expected)
        whole = not (rule.actual_slice or rule.expected_slice)
        return Evidence(
            rule.actual == rule.expected and whole,
            has_room,
            same_layer and _without_numbers(rule) in self._likes,
            _bounds(rule) in self._modules.get(modules, ()),
            whole and bool(ours) and ours == theirs,
            same_layer and self._shares_layer_numbers,
            words_of(rule.actual[len(modules[0]) :]) == words_of(rule.expected[len(modules[1]) :]),
            whole,
        )


def likeness(rule: Rule) -> float:
    """The share of their words that the two names have in common, for where nothing else tells."""
    ours, theirs = set(words_of(rule.actual)), set(words_of(rule.expected))
    return len(ours & theirs) / max(1, len(ours | theirs))


def _bounds(rule: Rule) -> tuple[str, ...]:
    return last_axis(rule.actual_slice), last_axis(rule.expected_slice)
