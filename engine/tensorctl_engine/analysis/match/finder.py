"""Pairing tensors by their values: samples suggest, names break ties, and every element decides."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product

from tensorctl_engine.analysis.match.batch_norms import find_folded_norms
from tensorctl_engine.analysis.match.constants import find_constants
from tensorctl_engine.analysis.match.derivations import (
    Derivation,
    sliced_derivations,
    whole_derivations,
)
from tensorctl_engine.analysis.match.found import Found, Part
from tensorctl_engine.analysis.match.names import in_any_layer, rank_of, without_rank
from tensorctl_engine.analysis.match.overlaps import find_fused_layers, find_fused_shards
from tensorctl_engine.analysis.match.search import Candidates, Deriver, search
from tensorctl_engine.analysis.match.ties import Ties
from tensorctl_engine.analysis.match.weight_uses import WeightUses
from tensorctl_engine.analysis.rules.computed import computed
from tensorctl_engine.analysis.rules.operations import NegativeExp
from tensorctl_engine.analysis.rules.rule import Rule
from tensorctl_engine.core.side import Side

# A likeness that fails on some element is taken at once for a tensor this large. A smaller one,
# such as a norm's weight, may only resemble its like in another layer.
_LARGE = 1 << 14
_SMALLEST_GUESS = 32
_WORTH_SCOUTING = 4  # layers


def find_pairs(found: Found, uses: Sequence[WeightUses]) -> None:
    """Add to `found` all the pairs that there are. `uses` has what each side says of its weights.

    The plainest derivations are tried first, and each later search has only what they left.
    """
    ranks = [len(set(map(rank_of, side))) for side in found.sides]
    # The side that may repeat a tensor is the one whose tensors are sought.
    first = Side.EXPECTED if ranks[Side.EXPECTED] > ranks[Side.ACTUAL] else Side.ACTUAL
    finder = _Finder(found, has_ranks=ranks[first] > 1)
    # A norm may change its layer so little that the plain search would take the layer as it is.
    for side in Side:
        find_folded_norms(found, side, uses)
    finder.look(first)
    for scouting in (True, False):
        finder.look(first, rotary=True, scouting=scouting)
        for rotary, side in product((False, True), (first, first.other)):
            # Parts of unequal sizes are found from the edges of their whole inwards.
            known = None
            while known != len(finder.edges):
                known = len(finder.edges)
                finder.look(side, sliced=True, rotary=rotary, scouting=scouting)
    if ranks[first] > 1:
        find_fused_shards(found, first, ranks[first])
    for side in Side:
        find_fused_layers(found, side)
        finder.look_for_exponentials(side)
    finder.ties.settle(guessing=True)
    _take_copies(found, first)
    find_constants(found)
    finder.take_guesses()


class _Finder:
    def __init__(self, found: Found, *, has_ranks: bool) -> None:
        self.ties = Ties(found)
        self.edges: set[int] = set()  # where the slices that have been found start and stop
        self._found = found
        self._has_ranks = has_ranks

    def look(
        self, side: Side, *, sliced: bool = False, rotary: bool = False, scouting: bool = False
    ) -> None:
        """Seek the unpaired tensors of one side in the uncovered ones of the other.

        With `scouting`, only the derivations that are found in one layer are tried on the others.
        """
        found, samples = self._found, self._found.samples[side]
        derive: Deriver = partial(whole_derivations, rotary=rotary)
        if sliced:
            derive = partial(sliced_derivations, edges=set(self.edges), rotary=rotary)
        parts = found.unpaired(side)
        if rotary:
            parts = {x: parts[x] for x in parts if not self.ties.is_constant(Part(side, x))}
        wholes = found.uncovered[side.other]
        if scouting:
            one_of_each_kind = {in_any_layer(name): name for name in wholes}.values()
            scouts = {name: wholes[name] for name in one_of_each_kind}
            if len(wholes) < _WORTH_SCOUTING * len(scouts):
                return
            derive = cache(derive)
            derive = _only(derive, search(parts, scouts, derive, samples, sliced=sliced).values())
        self._follow(side, search(parts, wholes, derive, samples, sliced=sliced))

    def look_for_exponentials(self, side: Side) -> None:
        """Seek the negative tensors of one side as minus the exponential of the other's."""
        found, samples = self._found, self._found.samples[side]
        parts = {
            name: tensor
            for name, tensor in found.unpaired(side).items()
            if name not in samples or (samples[name] <= 0).all()
        }
        operation = NegativeExp()
        wholes = {
            name: computed(tensor, operation)
            for name, tensor in found.unpaired(side.other).items()
            if parts and tensor.dtype.kind == "float"
        }

        def derive(whole: tuple[int, ...], part: tuple[int, ...]) -> list[Derivation]:
            plain = whole_derivations(whole, part, rotary=False)
            return [replace(derivation, operation=operation) for derivation in plain]

        self._follow(side, search(parts, wholes, derive, samples, sliced=False))

    def _follow(self, side: Side, candidates_of: Mapping[str, Candidates]) -> None:
        found = self._found
        sure: dict[Part, tuple[Rule, Derivation]] = {}
        for name, candidates in candidates_of.items():
            part = Part(side, name)
            whole, derivations = next(iter(candidates.derivations.items()))
            if len(candidates.derivations) == len(derivations) == 1 and not candidates.constant:
                sure[part] = part.rule(whole, derivations[0]), derivations[0]
            else:
                self.ties.candidates[part].append(candidates)
        found.verify(rule for rule, _ in sure.values())
        for part, (rule, derivation) in sure.items():
            size = found.sides[side][part.name].tensor.size
            striking = candidates_of[part.name].striking
            # A rank's share of a fused tensor is mostly like a plain slice, but is not one.
            if rule in found.passed or (striking and size >= _LARGE and not self._has_ranks):
                found.take(rule)
                if derivation.cut:
                    self.edges |= {derivation.cut.taken.start, derivation.cut.taken.stop}
            elif striking and size >= _SMALLEST_GUESS:
                found.guesses.setdefault(part, rule)
        if candidates_of:
            self.ties.settle(guessing=False)

    def take_guesses(self) -> None:
        """Pair what is left with what it resembles, so that the report says how they differ."""
        found = self._found
        for rule in found.guesses.values():
            has_namesake = rule.actual in found.uncovered[Side.EXPECTED]
            if has_namesake and rule.actual != rule.expected:
                continue
            if all(found.has_room(rule, side) for side in Side):
                found.take(rule)


def _take_copies(found: Found, side: Side) -> None:
    """Pair each unpaired tensor of `side` as the other ranks' are, if those are not shares."""
    repeated = {
        without_rank(rule.ends[side][0]): rule
        for rule in found.rules
        if not (rule.actual_slice or rule.expected_slice)
    }
    for name in found.unpaired(side):
        if rule := repeated.get(without_rank(name)):
            is_actual = side is Side.ACTUAL
            found.take(rule._replace(actual=name) if is_actual else rule._replace(expected=name))


def _only(derive: Deriver, scouted: Iterable[Candidates]) -> Deriver:
    used = {each for found in scouted for own in found.derivations.values() for each in own}
    return lambda whole, part: [each for each in derive(whole, part) if each in used]
