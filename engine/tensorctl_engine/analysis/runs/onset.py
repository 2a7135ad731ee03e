"""Going back from where two runs have surely parted, to where that began.

A tensor that was paired by value may differ only because the other run never computes it, as with
a convolution whose batch norm was folded in. The error then comes back down. So the onset is where
the error rises and never comes back.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.runs.following import Habits
from tensorctl_engine.analysis.runs.kinds import DivergenceKind
from tensorctl_engine.analysis.runs.links import Link, measure
from tensorctl_engine.analysis.runs.noise import Noise
from tensorctl_engine.analysis.runs.pairing import OUTBID, StepLinks
from tensorctl_engine.analysis.runs.sides import Run, RunTensor
from tensorctl_engine.formats.run_facts import Role

_ENDS = (Role.INPUT, Role.OUTPUT)
_LINKS_IN_A_BLOCK = 64


class Onset:
    """A search among the links of one step, which have been followed."""

    def __init__(self, step: StepLinks, guide: Run, noise: Noise, options: DiffOptions) -> None:
        self._step, self._links = step, step.links
        self._guide, self._noise, self._options = guide, noise, options
        self._index: dict[RunTensor | None, int] = {
            link.guide.of: at for at, link in enumerate(step.links)
        }

    def before(self, parted: Link) -> Link:
        """The link to blame for `parted`. It may have taken the place of one in the step."""
        at = self._links.index(parted)
        if parted.departure != DivergenceKind.TOLERANCE:
            while (earlier := self._one_back(at)) < at:
                at = earlier
        return self._settled(at)

    def at_the_end(self) -> Link | None:
        """For a step that no float output vouches for: a departure that no later float excuses."""
        floats = [at for at, link in enumerate(self._links) if link.inexact]
        start = 1 + max((at for at in floats if self._links[at].agrees), default=-1)
        habits = Habits(self._links[:start])
        for at in floats:
            link = self._links[at]
            if at < start or not (at == floats[-1] or self._is_suspect(at, habits)):
                continue
            if not link.outbid_by or self._first_link(link, self._free_candidates(at)):
                return self.before(link)
        return None

    def _one_back(self, at: int) -> int:
        start = self._rise(at)
        habits = Habits(self._links[:start])
        at = next((each for each in range(start, at) if self._is_suspect(each, habits)), at)
        return min(self._wrong_source(at), self._side_branch(at))

    def _wrong_source(self, at: int) -> int:
        """A norm can undo the error of a block's input for all but the block's own output."""
        for link in self._links[at : at + _LINKS_IN_A_BLOCK]:
            taken = self._index.get(self._guide.source_of(link.guide.of), at)
            if taken < at and not link.agrees and self._stands_out(taken):
                return taken
        return at

    def _stands_out(self, at: int) -> bool:
        """Whether a link is to blame for its departure, although some later ones agree."""
        link = self._links[at]
        if link.agrees or link.guide.of.role in _ENDS:
            return False
        usually = Habits(self._links[:at]).usually_pairs(link)
        return link.plausible if usually is None else usually

    def _rise(self, end: int) -> int:
        """The place that has the most agreement before it, and the most departures after it."""
        best, score = end, 0
        for at in reversed(range(end)):
            link = self._links[at]
            if link.guide.of.role in _ENDS or link.outbid_by:
                pass
            elif link.departure:
                score += 1
            elif link.certain:
                break
            else:
                score -= 1
            if score > 0:
                best, score = at, 0
        while best and not self._is_witness(self._links[best - 1]):
            best -= 1
        return best

    @staticmethod
    def _is_witness(link: Link) -> bool:
        return link.agrees and link.guide.of.role != Role.OUTPUT

    def _is_suspect(self, at: int, habits: Habits) -> bool:
        link = self._links[at]
        if link.agrees or link.guide.of.role in _ENDS:
            return False
        if (usually := habits.usually_pairs(link)) is not None:
            return usually
        # The next module may have been folded into this one.
        next_ones = [each.guide.of for each in self._links[at + 1 : at + 3]]
        return link.outbid_by not in next_ones

    def _side_branch(self, at: int) -> int:
        """A wrong query is followed by a right key and value, which do not excuse it."""
        latest_taken = -1  # by the links that agree
        for earlier in reversed(range(at)):
            link = self._links[earlier]
            if link.guide.of.position <= latest_taken:
                break
            if link.agrees:
                source = self._guide.source_of(link.guide.of)
                latest_taken = max(latest_taken, (source or link.guide.of).position)
            elif self._stands_out(earlier):
                return earlier
        return at

    def _settled(self, at: int) -> Link:
        """Once the values have parted, the order may know the partner better than they do."""
        link = self._links[at]
        if not (link.certain or link.named):
            usual = Habits(self._links[:at]).partner_kinds(link)
            free = self._free_candidates(at)
            as_usual = [each for each in free if each.kind in usual]
            repeats_earlier = link.outbid_by and link.outbid_by.position < link.guide.of.position
            if repeats_earlier or not link.related:
                link = self._first_link(link, as_usual) or self._first_link(link, free) or link
            elif link.partner.of.kind not in usual:
                link = self._of_the_usual_kind(link, as_usual) or link
        self._links[at], link.outbid_by = link, None
        measure([link], self._options, explain=True)
        link.departure = link.departure or self._noise.departure(link) or DivergenceKind.JUMP
        return link

    def _of_the_usual_kind(self, link: Link, as_usual: Sequence[RunTensor]) -> Link | None:
        """The partner may be a transpose of that, or a product that still lacks its bias."""
        alike = self._step.nearest_links([link.guide.of], as_usual)
        measure(alike, self._options)
        if alike and (alike[0].rel_l2 or 0) <= OUTBID * (link.rel_l2 or 0):
            return alike[0]
        later = [each for each in as_usual if each.position > link.partner.of.position]
        return self._first_link(link, later)

    def _free_candidates(self, at: int) -> list[RunTensor]:
        """What the other run computed after the last tensor that agreed, any namesake first."""
        agreed = [link for link in self._links[:at] if self._is_witness(link)]
        taken = {twin for link in agreed for twin in link.twins}
        since = agreed[-1].partner.of.position if agreed else -1
        free = [
            each
            for each in self._step.candidates
            if each.position > since and each.inexact and each not in taken
            if each.role not in (Role.INPUT, Role.GRADIENT)
        ]
        return sorted(free, key=lambda each: each.name != self._links[at].guide.of.name)

    def _first_link(self, link: Link, candidates: Sequence[RunTensor]) -> Link | None:
        """The guide's tensor of `link` with the first of `candidates` that has its size."""
        links = (self._step.nearest_links([link.guide.of], [each]) for each in candidates)
        return next((found[0] for found in links if found), None)

    def input_agrees(self, link: Link, other: Run) -> bool | None:
        """Whether the module of `link` was still given the right values, if that can be told."""
        source = self._guide.source_of(link.guide.of)
        if source is None or not source.inexact:
            return None
        if source in self._index and self._links[self._index[source]].agrees:
            return True
        theirs = other.source_of(link.partner.of) if link.named else None
        floats = [each for each in self._step.candidates if each.inexact]
        earlier = [each for each in floats if each.position < link.partner.of.position]
        for found in self._step.nearest_links([source], [theirs] if theirs else earlier):
            measure([found], self._options)
            if not self._noise.departure(found):
                return True
            is_theirs = theirs or found.partner.of is other.source_of(link.partner.of)
            return False if is_theirs or (found.rel_l2 or 0) < 1 else None
        return None


def unexplained_nodes(tensor: RunTensor, run: Run, agreed: Sequence[Link]) -> list[RunTensor]:
    """What a graph computed on the way to `tensor`, since the tensors that are known to agree."""
    known = {twin for link in agreed for twin in (*link.twins, *link.tensors)}
    found, waiting = {tensor} if tensor.role == Role.LAYER else set(), [tensor]
    while waiting:
        for name in waiting.pop().facts.sources:
            source = run.named.get(name)
            is_new = source not in found and source not in known
            if source and is_new and source.role == Role.LAYER and source.inexact:
                found.add(source)
                waiting.append(source)
    return sorted(found, key=lambda each: each.position)
