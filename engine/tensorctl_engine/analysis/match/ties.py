"""Choosing among equal tensors, such as zero biases, by what their names say."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice

from tensorctl_engine.analysis.match.found import Found, Part
from tensorctl_engine.analysis.match.names import (
    Conventions,
    Evidence,
    indexed,
    layer_of,
    likeness,
    module_of,
)
from tensorctl_engine.analysis.match.search import Leads
from tensorctl_engine.analysis.rules.rule import Rule

_RIVALS = 4  # that are verified at once for one tensor
_MOST_IN_LAYER = 256
_ATTEMPTS = 4


class Ties:
    """The parts for which several wholes, or several ways, fit equally well."""

    def __init__(self, found: Found) -> None:
        self.leads: dict[Part, list[Leads]] = defaultdict(list)
        self._found = found
        self._by_module = [indexed(side, module_of) for side in found.sides]
        self._by_layer = [indexed(side, layer_of) for side in found.sides]

    def settle(self, *, guessing: bool) -> None:
        """Pair those of which the names leave no doubt and, with `guessing`, the others too."""
        found = self._found
        for _ in range(_ATTEMPTS):
            waiting = [part for part in self.leads if found.is_unpaired(part)]
            before = len(found.rules) + len(found.failed)
            if waiting:
                self._attempt(waiting, guessing)
            if before == len(found.rules) + len(found.failed):
                return

    def _attempt(self, waiting: Sequence[Part], guessing: bool) -> None:
        found = self._found
        conventions = Conventions(rule for rule in found.rules if rule not in found.ambiguous)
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
                claims[part.side, rule.ends[part.other_side], evidence].append(part.name)
        for part in sorted(best, key=lambda part: best[part][0], reverse=True):
            evidence, rules = best[part]
            if rules and found.is_unpaired(part):
                ends = [rule.ends[part.other_side] for rule in rules]
                rivals = [name for name, _ in ends[1:]]
                if self._is_constant(part):
                    claimants = claims[part.side, ends[0], evidence]
                    rivals += [name for name in claimants[:2] if name != part.name]
                if guessing or not rivals:
                    self._choose(part, rules, rivals)

    def _is_constant(self, part: Part) -> bool:
        return self.leads[part][0].constant

    def _spares(self, waiting: Sequence[Part]) -> dict[Part, list[str]]:
        """For each part, a few of its leads that are unpaired. Equal parts take turns."""
        unused: dict[int, list[str]] = {}
        turns: Counter[int] = Counter()
        spares: dict[Part, list[str]] = defaultdict(list)
        for part in waiting:
            uncovered = self._found.uncovered[part.other_side]
            for leads in self.leads[part]:
                if id(leads) not in unused:
                    unused[id(leads)] = [name for name in leads.ways if name in uncovered]
                names, turn = unused[id(leads)], turns[id(leads)]
                spares[part] += [*names[turn : turn + 1], *names[:_RIVALS], next(iter(leads.ways))]
                turns[id(leads)] += 1
        return spares

    def _best_rules(
        self, part: Part, conventions: Conventions, spares: Sequence[str] | None
    ) -> tuple[Evidence, list[Rule]] | None:
        """The best evidence for any of its leads, and the leads that have it, the likeliest first.

        Only with `spares` will it settle for weak evidence.
        """
        found, other = self._found, part.other_side
        modules = conventions.partner_modules[part.side].get(module_of(part.name), ())
        related = [
            part.name,
            *(name for module in sorted(modules) for name in self._by_module[other][module]),
            *islice(self._by_layer[other][layer_of(part.name)], _MOST_IN_LAYER),
            *(spares or ()),
        ]
        scored: dict[Rule, Evidence] = {}
        for leads in self.leads[part]:
            for whole in filter(leads.ways.__contains__, dict.fromkeys(related)):
                for way in leads.ways[whole]:
                    rule = part.rule(whole, way)
                    evidence = conventions.evidence(rule, found.has_room(rule, other))
                    # One constant tensor is a slice of any longer one.
                    by_chance = leads.constant and way.cut and not evidence.strong
                    if not by_chance and rule not in found.failed:
                        scored[rule] = evidence
        top = max(scored.values(), default=None)
        # A tensor that was never loaded is all zeros, and belongs with its namesake all the same.
        spoken_for = self._is_constant(part) and part.name in found.uncovered[other]
        if top is None or (not top.strong and (spares is None or spoken_for)):
            return None
        # Of arrangements that give the same values, as of a symmetric matrix, the first will do.
        first: dict[object, Rule] = {}
        for rule, evidence in scored.items():
            if evidence == top:
                first.setdefault(rule.ends[other], rule)
        return top, sorted(first.values(), key=likeness, reverse=True)

    def _choose(self, part: Part, rules: Sequence[Rule], rivals: Sequence[str]) -> None:
        found, other = self._found, part.other_side
        usable = [rule for rule in rules if found.has_room(rule, other)]
        # A second copy of a tensor is a tie, but one constant tensor says nothing of another.
        if not self._is_constant(part) or rules[0].actual == rules[0].expected:
            usable += rules
        found.verify(usable[:1])
        if usable and (rule := usable[0]) in found.passed:
            found.take(rule)
            if rivals:
                found.ambiguous[rule] = rivals[0] if rule == rules[0] else rules[0].ends[other][0]
