"""The pairs that `match` has found so far, and what is still to be paired."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tensorctl_engine.analysis.diff.checkpoints import DiffOptions
from tensorctl_engine.analysis.diff.compare import compare_pairs
from tensorctl_engine.analysis.diff.pairing import Named, Pair
from tensorctl_engine.analysis.diff.verdict import Comparison
from tensorctl_engine.analysis.match.ways import Way
from tensorctl_engine.analysis.rules.coverage import first_uncovered
from tensorctl_engine.analysis.rules.rule import Rule
from tensorctl_engine.backends.host.judge import EXPECTED
from tensorctl_engine.core.tensor import Tensor


class Part(NamedTuple):
    """A tensor that is sought whole, in or among the tensors of the other side."""

    side: int
    name: str

    @property
    def other_side(self) -> int:
        return 1 - self.side

    def rule(self, whole: str, way: Way) -> Rule:
        return way.rule(self.name, whole, whole_is_actual=self.side == EXPECTED)


class Found:
    def __init__(self, actual: Named, expected: Named, options: DiffOptions) -> None:
        self.sides, self._options = (actual, expected), options
        self.rules: list[Rule] = []  # one for each pair
        self.ambiguous: dict[Rule, str] = {}  # with the name of a tensor that has the same values
        # Every rule that has been verified, whether or not it was taken.
        self.passed: dict[Rule, Comparison] = {}
        self.failed: set[Rule] = set()
        self.uncovered = [
            {
                name: entry.content
                for name, entry in side.items()
                if isinstance(entry.content, Tensor) and entry.content.size
            }
            for side in self.sides
        ]
        self._slices: list[dict[str, list[str | None]]] = [defaultdict(list), defaultdict(list)]

    def is_unpaired(self, part: Part) -> bool:
        return part.name not in self._slices[part.side]

    def has_room(self, rule: Rule, side: int) -> bool:
        """Whether what the rule takes of that side is in no pair yet."""
        name, key = rule.ends[side]
        taken = self._slices[side].get(name, ())
        return name in self.uncovered[side] and key not in taken and not (taken and key is None)

    def take(self, rule: Rule) -> None:
        self.rules.append(rule)
        for side, (name, key) in enumerate(rule.ends):
            taken = self._slices[side][name]
            taken.append(key)
            whole = self.uncovered[side].get(name)
            if whole and first_uncovered(whole.shape, tuple(taken)) is None:
                del self.uncovered[side][name]

    def verify(self, rules: Iterable[Rule]) -> None:
        """Judge each pair on every element."""
        actual, expected = self.sides
        new = [r for r in dict.fromkeys(rules) if r not in self.passed and r not in self.failed]
        pairs = [Pair(r.actual, actual[r.actual], expected[r.expected], r).viewed() for r in new]
        jobs = [
            (pair.actual.tensor, pair.expected.tensor, self._options.criteria(pair))
            for pair in pairs
            if pair.actual and pair.expected
        ]
        for rule, found in zip(new, compare_pairs(jobs, explain=False), strict=True):
            if found.passed:
                self.passed[rule] = found
            else:
                self.failed.add(rule)
