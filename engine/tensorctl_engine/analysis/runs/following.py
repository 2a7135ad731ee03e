"""Following two runs link by link, to the first at which they have surely parted."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.runs.kinds import DivergenceKind
from tensorctl_engine.analysis.runs.links import Link
from tensorctl_engine.analysis.runs.noise import Noise, Quantizing
from tensorctl_engine.analysis.runs.pairing import StepLinks
from tensorctl_engine.analysis.runs.sides import Run, RunTensor

# In how many layers a kind of tensor must have had its counterpart, to be sure of one in the next.
HABIT = 2
# Modules whose result at a position depends on nothing but their input there.
_OF_ONE_POSITION = re.compile(r"Linear$|^Conv1D$|(Layer|RMS)Norm$")


class Parted(NamedTuple):
    step: StepLinks
    link: Link


class Habits:
    """Which kinds of the guide's tensors have had a counterpart so far."""

    def __init__(self, links: Sequence[Link] = ()) -> None:
        self._agreed: Counter[Hashable] = Counter()
        self._lacked: Counter[Hashable] = Counter()
        self._partners: dict[Hashable, Counter[Hashable]] = defaultdict(Counter)
        for link in links:
            self.add(link)

    def add(self, link: Link) -> None:
        kind = link.guide.of.kind
        if link.agrees:
            self._agreed[kind] += 1
            self._partners[kind][link.partner.of.kind] += 1
        else:
            self._lacked[kind] += 1

    def usually_pairs(self, link: Link) -> bool | None:
        """None for the first of its kind."""
        agreed, lacked = self._agreed[link.guide.of.kind], self._lacked[link.guide.of.kind]
        return agreed > lacked if agreed or lacked else None

    def partner_kinds(self, link: Link) -> Collection[Hashable]:
        return self._partners[link.guide.of.kind].keys()

    def always_pairs(self, link: Link, *, counted: bool = False) -> bool:
        """Whether both of its tensors are of kinds that have been each other's counterpart.

        `counted` says that `link` itself is among the links that were added.
        """
        kind = link.guide.of.kind
        return self._lacked[kind] == counted and self._partners[kind][link.partner.of.kind] >= HABIT


class Follower:
    """`roundings` has, for each side and each position in it, the error of its quantisers."""

    def __init__(
        self, guide: Run, roundings: Sequence[Sequence[Quantizing]], options: DiffOptions
    ) -> None:
        self.noise, self.habits = Noise(), Habits()
        self._agreed: set[RunTensor] = set()
        self._guide, self._roundings, self._options = guide, roundings, options
        self._quantized = any(side and side[-1].total for side in roundings)

    def follow(self, steps: Sequence[StepLinks]) -> Parted | None:
        """Set each link's `departure`, up to the first that cannot be for want of a counterpart."""
        for step in steps:
            for link in step.links:
                if not link.outbid_by and self._parts(link):
                    return Parted(step, link)
                self.habits.add(link)
            if odd_one := self._odd_one_out(step.links):
                return Parted(step, odd_one)
        return None

    def _odd_one_out(self, links: Sequence[Link]) -> Link | None:
        """An early layer's fault may fade into the noise, and only later layers show it up."""
        habits = Habits(links)
        departed = [link for link in links if link.departure and link.plausible]
        odd = (link for link in departed if habits.always_pairs(link, counted=True))
        return None if self._quantized else next(odd, None)

    def _parts(self, link: Link) -> bool:
        if link.plausible:
            for rounding, tensor in zip(self._roundings, link.tensors, strict=True):
                self.noise.allow(rounding[tensor.position])
        link.is_all_rounding = self.noise.is_all_rounding(link)
        link.departure = None if link.is_all_rounding else self.noise.departure(link)
        if link.departure:
            return link.certain or self._is_counterpart(link)
        if link.fails_what_was_asked(self._options):
            link.departure = DivergenceKind.TOLERANCE
            return True
        self._agreed.add(link.guide.of)
        if not link.is_all_rounding:
            self.noise.absorb(link)
        return False

    def _is_counterpart(self, link: Link) -> bool:
        """For a link that departs, and that the rest of the run might have excused."""
        if not self._guide.ordered:  # there is no telling what comes after it
            return link.related
        # Padding may rightly change some of a row's tensors, but not one of these.
        is_pointwise = _OF_ONE_POSITION.search(link.guide.of.facts.made_by or "")
        if link.named and is_pointwise and self._guide.source_of(link.guide.of) in self._agreed:
            return True
        return link.plausible and not self._quantized and self.habits.always_pairs(link)
