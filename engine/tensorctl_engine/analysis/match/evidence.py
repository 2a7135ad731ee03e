"""What speaks for a pair of tensors when their values cannot: the names of the certain pairs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorctl_engine.analysis.match.names import (
    in_any_layer,
    last_axis,
    layer_of,
    module_of,
    without_rank,
    words_of,
)
from tensorctl_engine.analysis.match.vocabulary import Vocabulary
from tensorctl_engine.analysis.rules.rule import Rule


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
    shared_meanings: int

    @property
    def strong(self) -> bool:
        by_pattern = self.as_in_other_layers or self.as_its_neighbour or self.same_module_words
        return self.same_name or (self.has_room and by_pattern)


class Conventions:
    """How the names in `rules` correspond. `vocabularies` has one for each side."""

    def __init__(self, rules: Iterable[Rule], vocabularies: Sequence[Vocabulary]) -> None:
        self._vocabularies = vocabularies
        self._likes: set[Rule] = set()
        # For two modules with a pair between them, the last axis of each of their slices.
        self._bounds: dict[tuple[str, str], set[tuple[str, str]]] = defaultdict(set)
        self.partner_modules: tuple[dict[str, set[str]], ...] = defaultdict(set), defaultdict(set)
        seen: set[str] = set()
        kept: set[str] = set()
        agreement = 0
        for rule in rules:
            ours, theirs = module_of(rule.actual), module_of(rule.expected)
            if ours and theirs:
                self._bounds[ours, theirs].add(_bounds(rule))
                self.partner_modules[0][ours].add(theirs)
                self.partner_modules[1][theirs].add(ours)
            self._likes.add(_in_any_layer(rule))
            agreement += 1 if layer_of(rule.actual) == layer_of(rule.expected) else -1
            seen.update(words_of(rule.actual), words_of(rule.expected))
            kept |= set(words_of(rule.actual)).intersection(words_of(rule.expected))
        self._shares_layer_numbers = agreement >= 0
        self._renamed = {word for word in seen - kept if not word.isdigit()}

    def evidence(self, rule: Rule, has_room: bool) -> Evidence:
        """For the pair that `rule` makes. `has_room` is the field of that name."""
        names = rule.actual, rule.expected
        modules = module_of(rule.actual), module_of(rule.expected)
        ours, theirs = map(self._kept_words, modules)
        our_last, their_last = (words_of(name[len(module_of(name)) :]) for name in names)
        our_meanings, their_meanings = (
            vocabulary.meanings(in_any_layer(name))
            for vocabulary, name in zip(self._vocabularies, names, strict=True)
        )
        same_layer = layer_of(rule.actual) == layer_of(rule.expected)
        whole = not (rule.actual_slice or rule.expected_slice)
        return Evidence(
            same_name=whole and without_rank(rule.actual) == without_rank(rule.expected),
            has_room=has_room,
            as_in_other_layers=same_layer and _in_any_layer(rule) in self._likes,
            as_its_neighbour=_bounds(rule) in self._bounds.get(modules, ()),
            same_module_words=whole and bool(ours) and ours == theirs,
            same_layer=same_layer and self._shares_layer_numbers,
            same_last_word=our_last == their_last,
            whole=whole,
            shared_meanings=len(our_meanings & their_meanings),
        )

    def _kept_words(self, module: str) -> list[str]:
        return [word for word in words_of(without_rank(module)) if word not in self._renamed]


def likeness(rule: Rule) -> float:
    """The share of their words that the two names have in common, for where nothing else tells."""
    ours, theirs = set(words_of(rule.actual)), set(words_of(rule.expected))
    return len(ours & theirs) / max(1, len(ours | theirs))


def _in_any_layer(rule: Rule) -> Rule:
    """What a rule has in common with its like in the other layers."""
    return rule._replace(actual=in_any_layer(rule.actual), expected=in_any_layer(rule.expected))


def _bounds(rule: Rule) -> tuple[str, str]:
    return last_axis(rule.actual_slice), last_axis(rule.expected_slice)
