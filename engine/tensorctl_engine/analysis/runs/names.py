"""What the names of two runs say: which tensors are chosen, and which are meant to be the same."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tensorctl_engine.analysis.diff.choosing import chosen_pairs
from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.diff.pairing import Pair, applied, by_name, pair_up
from tensorctl_engine.analysis.rules.choice import rule_notes
from tensorctl_engine.analysis.rules.rule import Rules
from tensorctl_engine.analysis.runs.sides import Run, RunTensor
from tensorctl_engine.analysis.selection import matches
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.run_facts import Role


class Namesakes(NamedTuple):
    tensors: tuple[RunTensor, RunTensor]  # ACTUAL's and EXPECTED's
    pair: Pair | None = None


class Names:
    def __init__(
        self, runs: tuple[Run, Run], sides: tuple[Checkpoint, Checkpoint], options: DiffOptions
    ) -> None:
        ours, theirs = by_name(sides[0].tensors, options.renames), by_name(sides[1].tensors)
        rules = options.rules or Rules(())
        every_pair = pair_up(ours, theirs, applied(rules, ours, theirs))
        self.pairs, left_out = chosen_pairs(every_pair, rules, options)
        self.notes = list(rule_notes(rules, self.pairs, left_out))
        self._runs, self._skip = runs, [*options.skip, *rules.leave_out]
        self.chosen = {each for pair in self.pairs for each in self._tensors(pair)}
        self._namesakes: dict[RunTensor, list[Namesakes]] = defaultdict(list)
        for pair in self.pairs:
            if len(tensors := self._tensors(pair)) == 2:
                for each in tensors:
                    self._namesakes[each].append(Namesakes((tensors[0], tensors[1]), pair))
        shared = [tensors for pair in every_pair if len(tensors := self._tensors(pair)) == 2]
        self.layers_correspond = _layers_correspond(runs, shared)
        self.shared = {each for tensors in shared for each in tensors}

    def _tensors(self, pair: Pair) -> list[RunTensor]:
        sides = zip(self._runs, (pair.actual, pair.expected), strict=True)
        return [run.named[saved.name or ""] for run, saved in sides if saved]

    def skips(self, tensor: RunTensor) -> bool:
        return any(matches(tensor.name, glob) for glob in self._skip)

    def namesakes(self, step: Sequence[RunTensor]) -> list[Namesakes]:
        """Those of one side's step, in its order."""
        return [found for tensor in step for found in self._namesakes.get(tensor, ())]

    def namesakes_within(self, steps: Sequence[Sequence[RunTensor]]) -> list[Namesakes]:
        """For two steps of different numbers, whose names differ in the `#N` that they end in."""
        ours, theirs = (_by_name_in_step(step) for step in steps)
        found = [Namesakes((ours[key], theirs[key])) for key in ours if key in theirs]
        return [each for each in found if self.chosen.intersection(each.tensors)]


def _by_name_in_step(step: Sequence[RunTensor]) -> dict[tuple[str, int], RunTensor]:
    uses: Counter[str] = Counter()
    found = {}
    for tensor in step:
        if tensor.role != Role.LAYER_INPUT:
            name = re.sub(r"#\d+", "", tensor.name)
            uses[name] += 1
            found[name, uses[name]] = tensor
    return found


def _layers_correspond(runs: tuple[Run, Run], shared: Sequence[Sequence[RunTensor]]) -> bool:
    """Whether two layers of one name are the same layer, and not alike in name by chance."""
    layers = [tensors for tensors in shared if Role.LAYER in (each.role for each in tensors)]
    counts = [len(run.having(Role.LAYER)) for run in runs]
    if len(layers) >= max(counts):
        return runs[Side.ACTUAL].is_graph == runs[Side.EXPECTED].is_graph
    if any(run.is_graph for run in runs):  # one more node renumbers all that follow
        return False
    if all(run.facts.framework for run in runs):
        # One more layer renumbers the members of a Sequential too.
        if any(ours.facts.made_by != theirs.facts.made_by for ours, theirs in layers):
            return False
    elif layers:  # a dump's author chose its names to pair
        return True
    return 2 * len(layers) >= min(counts)
