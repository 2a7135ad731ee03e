"""Pairing tensors by their values: samples suggest, names break ties, and every element decides."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import islice, product
from typing import NamedTuple

from tensorctl_engine.analysis.diff.compare import compare_pairs
from tensorctl_engine.analysis.diff.pairing import Named, Pair
from tensorctl_engine.analysis.diff.run import DiffOptions
from tensorctl_engine.analysis.diff.verdict import Comparison
from tensorctl_engine.analysis.match.names import (
    STRONG_EVIDENCE,
    Conventions,
    in_any_layer,
    layer_of,
    module_of,
)
from tensorctl_engine.analysis.match.search import Leads, WaysBetween, search
from tensorctl_engine.analysis.match.ways import Way, sliced_ways, whole_ways
from tensorctl_engine.analysis.rules.coverage import first_uncovered
from tensorctl_engine.analysis.rules.rule import Rule
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array

ACTUAL, EXPECTED = 0, 1  # also the positions of the two names in a rule

# A likeness that fails on some element is taken at once for a tensor this large. A smaller one,
# such as a norm's weight, may only resemble its like in another layer.
_LARGE = 1 << 14
_SMALLEST_GUESS = 32
_RIVALS_VERIFIED = 4
_SHORTLIST = 32
_ATTEMPTS = 4
_WORTH_SCOUTING = 4  # layers


class Found(NamedTuple):
    rules: list[Rule]  # one for each pair
    passed: dict[Rule, Comparison]  # the others are alike, but not on every element
    ambiguous: dict[Rule, str]  # with the name of a tensor that has the same values


class _Part(NamedTuple):
    """A tensor that is sought whole, in or among the tensors of the other side."""

    side: int
    name: str

    def rule(self, whole: str, way: Way) -> Rule:
        return way.rule(self.name, whole, whole_is_actual=self.side == EXPECTED)


def find_pairs(actual: Named, expected: Named, options: DiffOptions) -> Found:
    finder = _Finder(actual, expected, options)
    finder.look(ACTUAL)
    for scouting in (True, False):
        finder.look(ACTUAL, rotary=True, scouting=scouting)
        for rotary, side in product((False, True), (ACTUAL, EXPECTED)):
            # Parts of unequal sizes are found from the edges of their whole inwards.
            known = None
            while known != len(finder.edges):
                known = len(finder.edges)
                finder.look(side, sliced=True, rotary=rotary, scouting=scouting)
    finder.settle(finally_=True)
    finder.take_guesses()
    return Found(list(finder.rules), finder.passed, finder.ambiguous)


class _Finder:
    def __init__(self, actual: Named, expected: Named, options: DiffOptions) -> None:
        self._sides, self._options = (actual, expected), options
        # What is not yet covered, and the slices of it that are.
        self._open = [
            {
                name: entry.content
                for name, entry in side.items()
                if isinstance(entry.content, Tensor) and entry.content.size
            }
            for side in self._sides
        ]
        self._slices: list[dict[str, list[str | None]]] = [defaultdict(list), defaultdict(list)]
        self._samples: list[dict[str, Array]] = [{}, {}]
        self._tied: dict[_Part, list[Leads]] = defaultdict(list)
        self._guesses: dict[_Part, Rule] = {}
        self._failed: set[Rule] = set()
        self._by_module = [_indexed(side, module_of) for side in self._sides]
        self._by_layer = [_indexed(side, layer_of) for side in self._sides]
        self.edges: set[int] = set()
        self.rules: dict[Rule, None] = {}
        self.passed: dict[Rule, Comparison] = {}
        self.ambiguous: dict[Rule, str] = {}

    def look(
        self, side: int, *, sliced: bool = False, rotary: bool = False, scouting: bool = False
    ) -> None:
        """Seek the unpaired tensors of one side in the uncovered ones of the other.

        With `scouting`, only the ways that are found in one layer are tried on all the others.
        """
        ways: WaysBetween = partial(whole_ways, rotary=rotary)
        if sliced:
            ways = partial(sliced_ways, edges=set(self.edges), rotary=rotary)
        parts = {
            name: tensor
            for name, tensor in self._open[side].items()
            if self._is_free(side, name) and not (rotary and (side, name) in self._tied)
        }
        wholes, samples = self._open[1 - side], self._samples[side]
        if scouting:
            scouts = {in_any_layer(name): name for name in wholes}.values()
            if len(wholes) < _WORTH_SCOUTING * len(scouts):
                return
            ways = cache(ways)
            scouted = search(
                parts, {name: wholes[name] for name in scouts}, ways, samples, sliced=sliced
            )
            ways = _only(ways, scouted.values())
        found = search(parts, wholes, ways, samples, sliced=sliced)
        sure: dict[_Part, tuple[Rule, Way, bool]] = {}
        for name, leads in found.items():
            part, (whole, own) = _Part(side, name), next(iter(leads.ways.items()))
            if len(leads.ways) == len(own) == 1 and not leads.constant:
                sure[part] = part.rule(whole, own[0]), own[0], leads.striking
            else:
                self._tied[part].append(leads)
        self._verify(rule for rule, _, _ in sure.values())
        for part, (rule, way, striking) in sure.items():
            size = parts[part.name].size
            if rule in self.passed or (striking and size >= _LARGE):
                self._take(rule)
                self.edges |= {way.cut.taken.start, way.cut.taken.stop} if way.cut else set()
            elif striking and size >= _SMALLEST_GUESS:
                self._guesses.setdefault(part, rule)
        if found:
            self.settle(finally_=False)

    def settle(self, *, finally_: bool) -> None:
        """Choose among equal tensors where the names leave no doubt, or finally as best one can."""
        for _ in range(_ATTEMPTS):
            waiting = [part for part in self._tied if self._is_free(*part)]
            if not waiting:
                return
            conventions = Conventions(rule for rule in self.rules if rule not in self.ambiguous)
            best = {part: self._best_rules(part, conventions, finally_) for part in waiting}
            before = len(self.rules) + len(self._failed)
            self._verify(rule for rules, _ in best.values() for rule in rules[:_RIVALS_VERIFIED])
            claims: dict[object, list[str]] = defaultdict(list)
            for part, (rules, evidence) in best.items():
                rules[:] = [rule for rule in rules if rule not in self._failed]
                for rule in rules:
                    claims[part.side, _end(rule, 1 - part.side), evidence].append(part.name)
            for part in sorted(waiting, key=lambda part: best[part][1], reverse=True):
                rules, evidence = best[part]
                if rules and self._is_free(*part):
                    ends = [_end(rule, 1 - part.side) for rule in rules]
                    rivals = [name for name, _ in ends[1:]]
                    if self._tied[part][0].constant:
                        others = claims[part.side, ends[0], evidence]
                        rivals += [name for name in others[:2] if name != part.name]
                    if finally_ or not rivals:
                        self._choose(part, rules, rivals)
            if before == len(self.rules) + len(self._failed):
                return

    def _best_rules(
        self, part: _Part, conventions: Conventions, finally_: bool
    ) -> tuple[list[Rule], tuple[bool, ...]]:
        """Its leads that have the best evidence, the likeliest first, and that evidence."""
        other = 1 - part.side
        modules = conventions.partner_modules[part.side].get(module_of(part.name), ())
        related = [
            part.name,
            *(name for module in sorted(modules) for name in self._by_module[other][module]),
            *islice(self._by_layer[other][layer_of(part.name)], 8 * _SHORTLIST),
        ]
        scored: dict[Rule, tuple[bool, ...]] = {}
        for leads in self._tied[part]:
            wholes = [name for name in related if name in leads.ways]
            if finally_:
                unused = (name for name in leads.ways if name in self._open[other])
                wholes += [*islice(unused, _SHORTLIST), next(iter(leads.ways))]
            for whole in dict.fromkeys(wholes):
                for rule in (part.rule(whole, way) for way in leads.ways[whole]):
                    if rule not in self._failed:
                        evidence = conventions.evidence(rule)
                        scored[rule] = (evidence[0], self._has_room(rule, other), *evidence[1:])
        top = max(scored.values(), default=())
        strong = bool(top) and (top[0] or (top[1] and any(top[2 : STRONG_EVIDENCE + 1])))
        # A tensor that was never loaded is all zeros, and belongs with its namesake all the same.
        spoken_for = self._tied[part][0].constant and part.name in self._open[other]
        if not strong and (spoken_for or not finally_):
            return [], top
        rules = [rule for rule, evidence in scored.items() if evidence == top]
        # Of arrangements that give the same values, as of a symmetric matrix, the first will do.
        first: dict[tuple[object, ...], Rule] = {}
        for rule in rules:
            first.setdefault(rule[:4], rule)
        return sorted(first.values(), key=conventions.likeness, reverse=True), top

    def _choose(self, part: _Part, rules: Sequence[Rule], rivals: Sequence[str]) -> None:
        other = 1 - part.side
        # A second copy of a tensor is a tie, but one constant tensor says nothing of another.
        usable = [rule for rule in rules if self._has_room(rule, other)]
        if not self._tied[part][0].constant or rules[0].actual == rules[0].expected:
            usable += rules
        for rule in usable[:1]:
            self._verify([rule])
            if rule in self.passed:
                self._take(rule)
                if rivals:
                    self.ambiguous[rule] = (
                        rivals[0] if rule == rules[0] else _end(rules[0], other)[0]
                    )

    def take_guesses(self) -> None:
        for rule in self._guesses.values():
            namesake = rule.actual != rule.expected and rule.actual in self._open[EXPECTED]
            if not namesake and all(self._has_room(rule, side) for side in (ACTUAL, EXPECTED)):
                self._take(rule)

    def _is_free(self, side: int, name: str) -> bool:
        return name not in self._slices[side]

    def _has_room(self, rule: Rule, side: int) -> bool:
        name, key = _end(rule, side)
        taken = self._slices[side].get(name, ())
        return name in self._open[side] and key not in taken and not (taken and key is None)

    def _take(self, rule: Rule) -> None:
        self.rules[rule] = None
        for side in (ACTUAL, EXPECTED):
            name, key = _end(rule, side)
            taken = self._slices[side][name]
            taken.append(key)
            whole = self._open[side].get(name)
            if whole and first_uncovered(whole.shape, tuple(taken)) is None:
                del self._open[side][name]

    def _verify(self, rules: Iterable[Rule]) -> None:
        actual, expected = self._sides
        new = [r for r in dict.fromkeys(rules) if r not in self.passed and r not in self._failed]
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
                self._failed.add(rule)


def _only(ways: WaysBetween, leads: Iterable[Leads]) -> WaysBetween:
    used = {way for each in leads for own in each.ways.values() for way in own}
    return lambda whole, part: [way for way in ways(whole, part) if way in used]


def _end(rule: Rule, side: int) -> tuple[str, str | None]:
    return (rule.expected, rule.expected_slice) if side else (rule.actual, rule.actual_slice)


def _indexed(
    names: Iterable[str], key: Callable[[str], str | None]
) -> Mapping[str | None, list[str]]:
    index: dict[str | None, list[str]] = defaultdict(list)
    for name in names:
        index[key(name)].append(name)
    return index
