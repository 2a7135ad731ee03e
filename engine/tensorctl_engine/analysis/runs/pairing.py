"""Giving each tensor of a step its partner: by name where names can be trusted, else by value."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product

from tensorctl_engine.analysis.runs.axes import axis_orders, unmoved
from tensorctl_engine.analysis.runs.inputs import is_auxiliary
from tensorctl_engine.analysis.runs.links import Link
from tensorctl_engine.analysis.runs.names import Names, Namesakes
from tensorctl_engine.analysis.runs.nearest import Match, nearest
from tensorctl_engine.analysis.runs.sides import RunTensor
from tensorctl_engine.analysis.runs.slices import Part
from tensorctl_engine.analysis.runs.steps import StepPair
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.run_facts import Role

# A tensor is not its nearest one's counterpart if another is this many times nearer to that.
OUTBID = 1.5
# Two tensors that are further apart than this, in rel_l2, may have nothing to do with each other.
UNRELATED = 0.7

_FINEST_DISTANCE = 1e-6  # that a sample can show
_SURE_DISTANCE = 0.05  # within which two tensors are counterparts, even in bfloat16
_BACKWARD = (Role.LOSS, Role.GRADIENT)


class StepLinks:
    """The links of one pair of steps, in the order of the guide.

    Without `marks_outputs`, an output is paired as any layer is.
    """

    def __init__(self, steps: StepPair, guide: Side, names: Names, *, marks_outputs: bool) -> None:
        self.steps, self.overlap = steps, steps.overlap
        self._guide, self._names, self._marks_outputs = guide, names, marks_outputs
        self.sought = [each for each in self._comparable(guide) if each in names.chosen]
        self.candidates = [each for each in self._comparable(guide.other) if not names.skips(each)]
        self.links: list[Link] = []
        self._linked: set[RunTensor] = set()
        self._add(self._by_name())
        self._add(self._one_to_one(Role.INPUT))
        if marks_outputs:
            self._add(self._one_to_one(Role.OUTPUT))
        self._drop_counterparts_of_the_unchosen()
        self._add(self._by_value())
        self._add(self._gradients())
        self._add(self._parameters_of_other_names())
        self.links.sort(key=lambda link: link.guide.of.position)
        if marks_outputs and not self._has_other_order():
            self.links = list(filter(None, map(_unless_turned_output, self.links)))

    @property
    def has_float_output(self) -> bool:
        """Whether one agrees. Two runs may have parted, and still choose the same label."""
        outputs = (link for link in self.links if link.guide.of.role == Role.OUTPUT)
        return any(link.inexact and link.agrees for link in outputs)

    def tensors_of(self, side: Side) -> list[RunTensor]:
        return self.sought if side == self._guide else self.candidates

    def parts(self, side: Side, tensors: Iterable[RunTensor]) -> list[Part]:
        return [part for each in tensors for part in self.overlap.windows[side].parts(each)]

    def link(self, match: Match, *, certain: bool = False) -> Link:
        visible = self.overlap.visible
        return Link(
            match.sought, match.found, self._guide, certain, match.way, visible, twins=match.twins
        )

    def nearest_links(
        self, sought: Sequence[RunTensor], candidates: Sequence[RunTensor]
    ) -> list[Link]:
        """For tensors of the guide, among some of the other run. They are not measured yet."""
        return [self.link(match) for match in self._nearest(sought, candidates)]

    def _nearest(
        self, sought: Sequence[RunTensor], among: Sequence[RunTensor], *, turn_squares: bool = True
    ) -> list[Match]:
        parts = self.parts(self._guide, sought), self.parts(self._guide.other, among)
        return list(nearest(*parts, self.overlap.visible, turn_squares=turn_squares).values())

    def _has_other_order(self) -> bool:
        """Whether one run keeps its axes in another order from the start, as a convention."""
        layers = (
            link for link in self.links if link.guide.of.role == Role.LAYER and link.plausible
        )
        first = next(layers, None)
        return self.overlap.reordered or bool(first and first.way and first.way.moves)

    def _add(self, links: Iterable[Link]) -> None:
        for link in list(links):
            self.links.append(link)
            self._linked.update(link.tensors)

    def _unlinked(self, tensors: Iterable[RunTensor], *roles: Role) -> list[RunTensor]:
        return [each for each in tensors if each.role in roles and each not in self._linked]

    def _comparable(self, side: Side) -> list[RunTensor]:
        """What sums over a batch or a sequence says nothing of a slice."""
        tensors = self.steps.tensors[side]
        if not self.overlap.sliced:
            return list(tensors)
        return [
            each
            for each in tensors
            if each.role not in _BACKWARD
            and each.values.shape
            and not (each.role == Role.INPUT and is_auxiliary(each))
        ]

    def _by_name(self) -> Iterable[Link]:
        if self.steps.repeats:
            found = self._names.namesakes_within(self.steps.tensors)
        else:
            found = self._names.namesakes(self.sought)
        sought = set(self.sought)
        operations = [
            [each.facts.made_by for each in step if each.role == Role.OPERATION]
            for step in self.steps.tensors
        ]
        same_operations = operations[0] == operations[1]
        found = [
            each
            for each in found
            if each.tensors[self._guide] in sought and self._is_meant(each, same_operations)
        ]
        # One layer whose axes are in another order is a fault. Several are a port's convention.
        turned = [each for each in found if _is_turned(each)]
        turns = self.overlap.reordered or len(turned) > 1 or not self._names.layers_correspond
        return filter(None, (self._named_link(each, turns) for each in found))

    def _is_meant(self, namesakes: Namesakes, same_operations: bool) -> bool:
        if namesakes.pair and namesakes.pair.rule:
            return True
        ours, theirs = namesakes.tensors
        if Role.OPERATION in (ours.role, theirs.role):
            return self._names.layers_correspond and same_operations
        if self._names.layers_correspond:
            return True
        # An output that both sides call `logits` is the same one, but not so one called `0`.
        has_own_name = not ours.name.rpartition(".")[2].partition("#")[0].isdigit()
        is_result = ours.role == theirs.role and ours.role in (Role.OUTPUT, Role.LOSS)
        return is_result and has_own_name and ours.values.size == theirs.values.size

    def _named_link(self, namesakes: Namesakes, turns: bool) -> Link | None:
        pair, tensors, guide = namesakes.pair, namesakes.tensors, self._guide
        ruled = [saved.tensor for saved in pair[1:3] if saved] if pair and pair.rule else []
        ours, theirs = (
            self.overlap.windows[side].parts(tensors[side], ruled[side] if ruled else None)
            for side in (guide, guide.other)
        )
        is_inner = tensors[guide].role not in (Role.INPUT, Role.OUTPUT)
        # A row's tensors may depend on its padding, as rotary angles do, and still give its result.
        certain = not (is_inner and self.overlap.batched)
        turns = turns and not ruled
        alike = [(a, b) for a, b in product(ours, theirs) if a.values.shape == b.values.shape]
        if len(alike) == 1 and not turns:
            parts, way = alike[0], unmoved(alike[0][0].values.shape)
        elif (alike or turns or self.overlap.sliced) and (
            match := self._aligned(ours, theirs, turn_squares=turns and self._may_turn(is_inner))
        ):
            parts, way = (match.sought, match.found), match.way
        elif self.overlap.sliced:  # such as the tokens that one expert was given
            return None
        else:
            parts, way = (ours[0], theirs[0]), None
        twins = [parts[1].of]
        return Link(*parts, guide, certain, way, self.overlap.visible, pair, twins)

    def _may_turn(self, is_inner: bool) -> bool:
        return is_inner or self.overlap.reordered

    def _aligned(self, ours: list[Part], theirs: list[Part], *, turn_squares: bool) -> Match | None:
        found = nearest(ours, theirs, self.overlap.visible, turn_squares=turn_squares)
        return next(iter(found.values()), None)

    def _one_to_one(self, role: Role) -> Iterable[Link]:
        """The inputs or the outputs that no name has paired, the nearest first."""
        for inexact in (True, False):
            ours, theirs = (
                [
                    each
                    for each in self._unlinked(tensors, role)
                    if each.inexact == inexact
                    and not (
                        role == Role.INPUT and (is_auxiliary(each) or not each.facts.of_main_model)
                    )
                ]
                for tensors in (self.sought, self.candidates)
            )
            yield from self._nearest_first(ours, theirs, turn_squares=self.overlap.reordered)

    def _nearest_first(
        self, ours: list[RunTensor], theirs: list[RunTensor], *, turn_squares: bool
    ) -> Iterable[Link]:
        while found := self._nearest(ours, theirs, turn_squares=turn_squares):
            for match in sorted(found, key=lambda match: match.distance):
                if match.found.of in theirs:
                    ours.remove(match.sought.of)
                    theirs.remove(match.found.of)
                    yield self.link(match, certain=True)

    def _drop_counterparts_of_the_unchosen(self) -> None:
        """A chosen layer that the other run lacks would take the layer before for its own."""
        guide, names, roles = self._guide, self._names, (Role.LAYER, Role.OUTPUT)
        ours = [each for each in self._comparable(guide) if each.role in roles and each.inexact]
        if names.chosen.issuperset(ours):
            return
        among = [each for each in self.candidates if each.inexact]
        found = self._nearest(ours, among)
        # For each candidate, the distance to the nearest tensor that is chosen, and that is not.
        distances: dict[RunTensor, list[float]] = defaultdict(lambda: [math.inf, math.inf])
        for match in found:
            for twin in match.twins:
                is_left_out = match.sought.of not in names.chosen
                distances[twin][is_left_out] = min(distances[twin][is_left_out], match.distance)
        taken = {
            each
            for each, (chosen, left_out) in distances.items()
            if left_out < _SURE_DISTANCE and chosen > OUTBID * left_out + _FINEST_DISTANCE
        }
        if names.layers_correspond:
            taken |= names.shared.intersection(among) - names.chosen
        taken -= self._linked
        self.candidates = [each for each in self.candidates if each not in taken]

    def _by_value(self) -> Iterable[Link]:
        roles = [Role.LAYER, Role.OPERATION, *([] if self._marks_outputs else [Role.OUTPUT])]
        sought = [each for each in self._unlinked(self.sought, *roles) if each.inexact]
        if not self._names.layers_correspond:
            roles.append(Role.LAYER_INPUT)
        among = [each for each in self._unlinked(self.candidates, *roles) if each.inexact]
        rivals = []
        if self.links and any(each.role == Role.OUTPUT for each in sought):
            # A dump may hold the output under the name of the layer that gave it.
            last = max(self.links, key=lambda link: link.guide.of.position)
            among.append(last.partner.of)
            rivals = self._nearest([last.guide.of], [last.partner.of])
        matches = [
            match
            for match in self._nearest(sought, among)
            if match.varied or match.sought.of is sought[-1]
        ]
        best: dict[RunTensor, Match] = {}
        for match in sorted([*matches, *rivals], key=lambda match: match.distance):
            best.setdefault(match.found.of, match)
        for match in matches:
            link, rival = self.link(match), best[match.found.of]
            link.related = match.distance < UNRELATED
            if match.distance > OUTBID * rival.distance + _FINEST_DISTANCE:
                link.outbid_by = rival.sought.of
            link.certain = link.plausible and match.sought.of.role == Role.OUTPUT
            yield link

    def _gradients(self) -> Iterable[Link]:
        """Of two layers that were paired by value, and of their parameters."""
        partners = {
            link.guide.of.name: link.partner.of.name
            for link in self.links
            if link.related and not link.outbid_by
        }
        theirs = {each.name: each for each in self._unlinked(self.candidates, Role.GRADIENT)}
        for ours in self._unlinked(self.sought, Role.GRADIENT):
            layer = ours.facts.module or ours.name.removesuffix(".grad")
            if layer in partners and (
                partner := theirs.get(partners[layer] + ours.name.removeprefix(layer))
            ):
                yield from (self.link(m, certain=True) for m in self._nearest([ours], [partner]))

    def _parameters_of_other_names(self) -> Iterable[Link]:
        """Where each run is left with as many gradients of one size, those are each other's."""
        by_size: dict[int, tuple[list[RunTensor], ...]] = defaultdict(lambda: ([], []))
        for at, tensors in enumerate((self.sought, self.candidates)):
            for each in self._unlinked(tensors, Role.GRADIENT):
                if each.is_of_a_parameter and not self._names.layers_correspond:
                    by_size[each.values.size][at].append(each)
        for ours, theirs in by_size.values():
            if len(ours) == len(theirs):
                yield from self._nearest_first(ours, theirs, turn_squares=True)


def _unless_turned_output(link: Link) -> Link | None:
    """Its caller would read the wrong elements. A namesake then differs in shape."""
    is_output = link.guide.of.role == Role.OUTPUT
    if not (is_output and link.way and link.way.moves):
        return link
    return replace(link, way=None) if link.named else None


def _is_turned(namesakes: Namesakes) -> bool:
    ours, theirs = (each.values.shape for each in namesakes.tensors)
    is_output = any(each.role == Role.OUTPUT for each in namesakes.tensors)
    return ours != theirs and not is_output and bool(axis_orders(ours, theirs))
