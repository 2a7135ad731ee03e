"""Fitting the pattern to the pairs that were found."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from tensorctl_engine.analysis.match.found import Found
from tensorctl_engine.analysis.match.names import indexed, rank_of, without_rank
from tensorctl_engine.analysis.match.pattern import axes, layers, suitability, templates, transforms
from tensorctl_engine.analysis.match.pattern.links import Link, Linker, Misfit
from tensorctl_engine.analysis.match.pattern.ranks import unlike_other_ranks
from tensorctl_engine.analysis.match.weight_uses import WeightUses
from tensorctl_engine.analysis.rules.rule import Rule
from tensorctl_engine.core.side import Side

Vote = Callable[[Sequence[Link]], Iterable[Misfit]]


def misfits(found: Found, uses: Sequence[WeightUses]) -> dict[Rule, Misfit]:
    """The pairs of `found` that do not fit the rest. `uses` has what each side's graph says."""
    linker = Linker(*found.sides)
    unpaired = [[linker.end(side, name) for name in found.unpaired(side)] for side in Side]
    namesakes = set(map(without_rank, found.sides[Side.EXPECTED]))
    # The votes that point at a fault most exactly come first, and what loses has no more say.
    votes: list[Vote] = [
        partial(suitability.better_partner, unpaired=unpaired, expected=namesakes),
        *(layers.other_order, layers.other_start),
        *(templates.other_module, templates.other_template),
        *(layers.other_layer, layers.other_turn),
        partial(axes.other_axis_order, linker=linker, uses=uses),
        partial(transforms.other_transform, linker=linker),
    ]
    certain = [rule for rule in found.rules if rule not in found.ambiguous]
    by_ranks = indexed(certain, lambda rule: (rank_of(rule.actual), rank_of(rule.expected)))
    links = [linker.links(rules) for rules in by_ranks.values()]
    every_link = [link for of_rank in links for link in of_rank]
    misfit = {
        each.rule: each
        for side in Side
        for each in unlike_other_ranks(every_link, linker, side, found.passed)
    }
    for of_rank in links:
        for vote in votes:
            fitting = [link for link in of_rank if link.rule not in misfit] if misfit else of_rank
            for each in list(vote(fitting)) if fitting else ():
                misfit.setdefault(each.rule, each)
    return misfit
