"""The pairs that `match` has found so far, and what is still to be paired."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from tensorctl_engine.analysis.diff.compare import compare_pairs
from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.diff.pairing import Named, Pair
from tensorctl_engine.analysis.diff.verdict import Comparison, Criteria
from tensorctl_engine.analysis.match.derivations import Derivation
from tensorctl_engine.analysis.match.names import rank_of
from tensorctl_engine.analysis.rules.coverage import first_uncovered, sliced_shape
from tensorctl_engine.analysis.rules.rule import Rule
from tensorctl_engine.core.layout import Shape
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array


class Part(NamedTuple):
    """A tensor that is sought whole, in or among the tensors of the other side."""

    side: Side
    name: str

    def rule(self, whole: str, derivation: Derivation) -> Rule:
        return derivation.rule(self.name, whole, self.side.other)


class _Use(NamedTuple):
    """What one pair takes of a tensor."""

    key: str | None  # its slice
    rank: tuple[int, ...]  # that holds its partner


class Found:
    def __init__(self, actual: Named, expected: Named, options: DiffOptions) -> None:
        self.sides = actual, expected
        self._options = options
        self.rules: list[Rule] = []  # one for each pair
        self.ambiguous: dict[Rule, str] = {}  # with the name of a tensor that has the same values
        self.doubts: dict[Rule, str] = {}  # for arithmetic that holds, but that nothing predicts
        # Pairs that are alike but fail. Each is taken in the end if nothing better is found.
        self.guesses: dict[Part, Rule] = {}
        # Every rule that has been verified, whether or not it was taken.
        self.passed: dict[Rule, Comparison] = {}
        self.failed: set[Rule] = set()
        self.samples: tuple[dict[str, Array], ...] = {}, {}
        self.uncovered = [
            {
                name: entry.content
                for name, entry in side.items()
                if isinstance(entry.content, Tensor) and entry.content.size
            }
            for side in self.sides
        ]
        self._uses: list[dict[str, list[_Use]]] = [defaultdict(list), defaultdict(list)]
        self._elements_taken: Counter[tuple[Side, str]] = Counter()

    def is_unpaired(self, part: Part) -> bool:
        return part.name not in self._uses[part.side]

    def unpaired(self, side: Side) -> dict[str, Tensor]:
        """The tensors of that side of which nothing is in a pair."""
        uses = self._uses[side]
        return {name: tensor for name, tensor in self.uncovered[side].items() if name not in uses}

    def has_room(self, rule: Rule, side: Side) -> bool:
        """Whether what the rule takes of that side is in no pair yet, but with other ranks."""
        name, key = rule.ends[side]
        uses = self._uses[side].get(name, ())
        takers = [use.rank for use in uses if use.key == key]
        if takers:
            return rank_of(rule.ends[side.other][0]) not in takers
        return name in self.uncovered[side] and not (uses and key is None)

    def take(self, rule: Rule) -> None:
        """Make the rule's two ends a pair."""
        self.rules.append(rule)
        for side in Side:
            name, key = rule.ends[side]
            uses = self._uses[side][name]
            uses.append(_Use(key, rank_of(rule.ends[side.other][0])))
            whole = self.uncovered[side].get(name)
            if whole and self._is_covered(side, name, whole.shape):
                del self.uncovered[side][name]
            for operand in rule.operands(side):
                self.uncovered[side].pop(operand, None)

    def _is_covered(self, side: Side, name: str, shape: Shape) -> bool:
        """Once one more use of it has been noted. Too few elements need no search for a gap."""
        uses = self._uses[side][name]
        if uses[-1].key is None:
            return True
        self._elements_taken[side, name] += prod(sliced_shape(shape, uses[-1].key))
        is_enough = self._elements_taken[side, name] >= prod(shape)
        return is_enough and first_uncovered(shape, tuple(use.key for use in uses)) is None

    def verify(self, rules: Iterable[Rule]) -> None:
        """Judge each rule's pair on every element, unless that has been done."""
        new = [r for r in dict.fromkeys(rules) if r not in self.passed and r not in self.failed]
        pairs = [viewed_pair(rule, *self.sides) for rule in new]
        jobs = [(*tensors_of(pair), self._options.criteria(pair)) for pair in pairs]
        comparisons = compare_pairs(jobs, explain=False, distances=self._options.distances)
        for rule, comparison in zip(new, comparisons, strict=True):
            if comparison.passed:
                self.passed[rule] = comparison
            else:
                self.failed.add(rule)

    def first_passing(self, rules: Iterable[Rule]) -> Rule | None:
        """Verify the rules one by one, until one passes."""
        for rule in rules:
            self.verify([rule])
            if rule in self.passed:
                return rule
        return None


def viewed_pair(rule: Rule, actual: Named, expected: Named) -> Pair:
    """The two tensors that `rule` compares, of those of `actual` and `expected`."""
    side = (actual, expected)[rule.computed_side]
    operands = {name: side[name] for name in rule.operands(rule.computed_side)}
    pair = Pair(rule.actual, actual[rule.actual], expected[rule.expected], rule, operands=operands)
    return pair.viewed()


def tensors_of(pair: Pair) -> tuple[Tensor, Tensor]:
    """ACTUAL's and EXPECTED's, of a pair that has both."""
    ours, theirs = (entry.tensor for entry in (pair.actual, pair.expected) if entry)
    return ours, theirs


def are_identical(first: Tensor, second: Tensor) -> bool:
    [comparison] = compare_pairs(
        [(first, second, Criteria(exact=True))], explain=False, distances=False
    )
    return comparison.passed
