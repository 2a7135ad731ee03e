"""Pairing tensors by their values: samples suggest, names break ties, and every element decides."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache, partial
from itertools import product

from tensorctl_engine.analysis.diff.checkpoints import DiffOptions
from tensorctl_engine.analysis.diff.pairing import Named
from tensorctl_engine.analysis.match.found import Found, Part
from tensorctl_engine.analysis.match.names import in_any_layer
from tensorctl_engine.analysis.match.search import Leads, WaysBetween, search
from tensorctl_engine.analysis.match.ties import Ties
from tensorctl_engine.analysis.match.ways import Way, sliced_ways, whole_ways
from tensorctl_engine.analysis.rules.rule import Rule
from tensorctl_engine.backends.host.judge import ACTUAL, EXPECTED
from tensorctl_engine.core.workspace import Array

# A likeness that fails on some element is taken at once for a tensor this large. A smaller one,
# such as a norm's weight, may only resemble its like in another layer.
_LARGE = 1 << 14
_SMALLEST_GUESS = 32
_WORTH_SCOUTING = 4  # layers


def find_pairs(actual: Named, expected: Named, options: DiffOptions) -> Found:
    """The plainest ways are tried first, and each later search has only what they left."""
    found = Found(actual, expected, options)
    finder = _Finder(found)
    finder.look(ACTUAL)
    for scouting in (True, False):
        finder.look(ACTUAL, rotary=True, scouting=scouting)
        for rotary, side in product((False, True), (ACTUAL, EXPECTED)):
            # Parts of unequal sizes are found from the edges of their whole inwards.
            known = None
            while known != len(finder.edges):
                known = len(finder.edges)
                finder.look(side, sliced=True, rotary=rotary, scouting=scouting)
    finder.ties.settle(guessing=True)
    finder.take_guesses()
    return found


class _Finder:
    def __init__(self, found: Found) -> None:
        self.ties = Ties(found)
        self.edges: set[int] = set()  # where the slices that have been found start and stop
        self._found = found
        self._samples: list[dict[str, Array]] = [{}, {}]
        self._guesses: dict[Part, Rule] = {}

    def look(
        self, side: int, *, sliced: bool = False, rotary: bool = False, scouting: bool = False
    ) -> None:
        """Seek the unpaired tensors of one side in the uncovered ones of the other.

        With `scouting`, only the ways that are found in one layer are tried on all the others.
        """
        found, samples = self._found, self._samples[side]
        ways: WaysBetween = partial(whole_ways, rotary=rotary)
        if sliced:
            ways = partial(sliced_ways, edges=set(self.edges), rotary=rotary)
        parts = {
            name: tensor
            for name, tensor in found.uncovered[side].items()
            if found.is_unpaired(Part(side, name))
            and not (rotary and (side, name) in self.ties.leads)
        }
        wholes = found.uncovered[1 - side]
        if scouting:
            scouts = {name: wholes[name] for name in {in_any_layer(n): n for n in wholes}.values()}
            if len(wholes) < _WORTH_SCOUTING * len(scouts):
                return
            ways = cache(ways)
            ways = _only(ways, search(parts, scouts, ways, samples, sliced=sliced).values())
        if leads := search(parts, wholes, ways, samples, sliced=sliced):
            self._follow({Part(side, name): each for name, each in leads.items()})
            self.ties.settle(guessing=False)

    def _follow(self, leads_of: Mapping[Part, Leads]) -> None:
        found = self._found
        sure: dict[Part, tuple[Rule, Way]] = {}
        for part, leads in leads_of.items():
            whole, ways = next(iter(leads.ways.items()))
            if len(leads.ways) == len(ways) == 1 and not leads.constant:
                sure[part] = part.rule(whole, ways[0]), ways[0]
            else:
                self.ties.leads[part].append(leads)
        found.verify(rule for rule, _ in sure.values())
        for part, (rule, way) in sure.items():
            size, striking = found.sides[part.side][part.name].tensor.size, leads_of[part].striking
            if rule in found.passed or (striking and size >= _LARGE):
                found.take(rule)
                self.edges |= {way.cut.taken.start, way.cut.taken.stop} if way.cut else set()
            elif striking and size >= _SMALLEST_GUESS:
                self._guesses.setdefault(part, rule)

    def take_guesses(self) -> None:
        """Pair what is left with what it resembles, so that the report says how they differ."""
        found = self._found
        for rule in self._guesses.values():
            namesake = rule.actual != rule.expected and rule.actual in found.uncovered[EXPECTED]
            if not namesake and all(found.has_room(rule, side) for side in (ACTUAL, EXPECTED)):
                found.take(rule)


def _only(ways: WaysBetween, leads: Iterable[Leads]) -> WaysBetween:
    used = {way for each in leads for own in each.ways.values() for way in own}
    return lambda whole, part: [way for way in ways(whole, part) if way in used]
