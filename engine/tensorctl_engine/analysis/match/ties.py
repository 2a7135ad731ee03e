"""Choosing among equal tensors, such as zero biases, by what their names say."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import islice

from tensorctl_engine.analysis.match.evidence import Conventions, Evidence, likeness
from tensorctl_engine.analysis.match.found import Found, Part
from tensorctl_engine.analysis.match.names import (
    in_any_layer,
    indexed,
    layer_of,
    module_of,
    rank_of,
    without_rank,
)
from tensorctl_engine.analysis.match.search import Candidates
from tensorctl_engine.analysis.match.vocabulary import Vocabulary
from tensorctl_engine.analysis.rules.rule import Rule

_RIVALS = 4  # that are verified at once for one tensor
_MOST_IN_LAYER = 256
_ATTEMPTS = 4


class Ties:
    """The parts for which several wholes, or several derivations, fit equally well."""

    def __init__(self, found: Found) -> None:
        self.candidates: dict[Part, list[Candidates]] = defaultdict(list)
        self._found = found

    @cached_property
    def _by_module(self) -> list[dict[str, list[str]]]:
        return [indexed(side, module_of) for side in self._found.sides]

    @cached_property
    def _by_layer(self) -> list[dict[str | None, list[str]]]:
        return [indexed(side, layer_of) for side in self._found.sides]

    @cached_property
    def _vocabularies(self) -> list[Vocabulary]:
        return [Vocabulary(map(in_any_layer, side)) for side in self._found.sides]

    def settle(self, *, guessing: bool) -> None:
        """Pair those of which the names leave no doubt and, with `guessing`, the others too."""
        found = self._found
        for _ in range(_ATTEMPTS):
            waiting = [part for part in self.candidates if found.is_unpaired(part)]
            before = len(found.rules) + len(found.failed)
            if waiting:
                self._attempt(waiting, guessing)
            if before == len(found.rules) + len(found.failed):
                return

    def _attempt(self, waiting: Sequence[Part], guessing: bool) -> None:
        found = self._found
        certain = (rule for rule in found.rules if rule not in found.ambiguous)
        conventions = Conventions(certain, self._vocabularies)
        spares = self._spares(waiting) if guessing else {}
        best = {
            part: choice
            for part in waiting
            if (choice := self._best_rules(part, conventions, spares.get(part)))
        }
        found.verify(rule for _, rules in best.values() for rule in rules[:_RIVALS])
        claims: dict[object, list[str]] = defaultdict(list)
        for part, (evidence, rules) in best.items():
            rules[:] = [rule for rule in rules if rule not in found.failed]
            for rule in rules:
                claims[_claim(part, rule, evidence)].append(part.name)
        for part in sorted(best, key=lambda part: best[part][0], reverse=True):
            evidence, rules = best[part]
            if rules and found.is_unpaired(part):
                rivals = [rule.ends[part.side.other][0] for rule in rules[1:]]
                if self.is_constant(part):
                    claimants = claims[_claim(part, rules[0], evidence)]
                    rivals += [name for name in claimants[:2] if name != part.name]
                if guessing or not rivals:
                    self._choose(part, rules, rivals)

    def is_constant(self, part: Part) -> bool:
        """Whether `part` is in a tie because its sample is constant."""
        return part in self.candidates and self.candidates[part][0].constant

    def _spares(self, waiting: Sequence[Part]) -> dict[Part, list[str]]:
        """For each part, a few unpaired candidates. Equal parts get different ones."""
        unused: dict[int, list[str]] = {}
        offered: Counter[int] = Counter()
        spares: dict[Part, list[str]] = defaultdict(list)
        for part in waiting:
            uncovered = self._found.uncovered[part.side.other]
            for candidates in self.candidates[part]:
                if id(candidates) not in unused:
                    unused[id(candidates)] = [
                        name for name in candidates.derivations if name in uncovered
                    ]
                names, at = unused[id(candidates)], offered[id(candidates)]
                first = next(iter(candidates.derivations))
                spares[part] += [*names[at : at + 1], *names[:_RIVALS], first]
                offered[id(candidates)] += 1
        return spares

    def _best_rules(
        self, part: Part, conventions: Conventions, spares: Sequence[str] | None
    ) -> tuple[Evidence, list[Rule]] | None:
        """The best evidence for any of its candidates, and those that have it, the likeliest first.

        Only with `spares` will it settle for weak evidence.
        """
        found, other = self._found, part.side.other
        modules = conventions.partner_modules[part.side].get(module_of(part.name), ())
        related = [
            without_rank(part.name),
            *(name for module in sorted(modules) for name in self._by_module[other][module]),
            *islice(self._by_layer[other][layer_of(part.name)], _MOST_IN_LAYER),
            *(spares or ()),
        ]
        scored: dict[Rule, Evidence] = {}
        for candidates in self.candidates[part]:
            for whole in filter(candidates.derivations.__contains__, dict.fromkeys(related)):
                for derivation in candidates.derivations[whole]:
                    rule = part.rule(whole, derivation)
                    evidence = conventions.evidence(rule, found.has_room(rule, other))
                    # One constant tensor is a slice of any longer one.
                    by_chance = candidates.constant and derivation.cut and not evidence.strong
                    if not by_chance and rule not in found.failed:
                        scored[rule] = evidence
        top = max(scored.values(), default=None)
        # A tensor that was never loaded is all zeros, and belongs with its namesake all the same.
        spoken_for = self.is_constant(part) and without_rank(part.name) in found.uncovered[other]
        if top is None or (not top.strong and (spares is None or spoken_for)):
            return None
        # Of arrangements that give the same values, as of a symmetric matrix, the first will do.
        first: dict[object, Rule] = {}
        for rule, evidence in scored.items():
            if evidence == top:
                first.setdefault(rule.ends[other], rule)
        return top, sorted(first.values(), key=likeness, reverse=True)

    def _choose(self, part: Part, rules: Sequence[Rule], rivals: Sequence[str]) -> None:
        found, other = self._found, part.side.other
        usable = [rule for rule in rules if found.has_room(rule, other)]
        # A second copy of a tensor is a tie, but one constant tensor says nothing of another.
        if not self.is_constant(part) or rules[0].actual == rules[0].expected:
            usable += rules
        found.verify(usable[:1])
        if usable and (rule := usable[0]) in found.passed:
            found.take(rule)
            if rivals:
                found.ambiguous[rule] = rivals[0] if rule == rules[0] else rules[0].ends[other][0]


def _claim(part: Part, rule: Rule, evidence: Evidence) -> object:
    """Equal for the parts that have as good a claim to one tensor. Ranks do not compete."""
    return part.side, rank_of(part.name), rule.ends[part.side.other], evidence
