"""Gradients that only one of two runs has.

A weight that is frozen or cut off in one run leaves all the other gradients right.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorctl_engine.analysis.runs.endings import listed
from tensorctl_engine.analysis.runs.names import Names
from tensorctl_engine.analysis.runs.pairing import StepLinks
from tensorctl_engine.analysis.runs.sides import Run, RunTensor
from tensorctl_engine.analysis.runs.steps import IncomparableRunsError
from tensorctl_engine.core.errors import option
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.run_facts import Role

_RECORD_GRADIENTS = ("torch", "paddle")


def require_gradients_paired(
    runs: tuple[Run, Run], steps: Sequence[StepLinks], names: Names
) -> None:
    for step in steps:
        for side in Side:
            if lacking := _only_in(side, runs, step, names):
                raise IncomparableRunsError(
                    f"the runs do not part as far as they could be followed, but only {side.name} "
                    f"has {listed(lacking)}; in {side.other.name}, look for a frozen weight, a "
                    f"detach or no backward pass, or record it with {option('gradients')}; or "
                    f"leave them out with {option('skip')} '*.grad*'"
                )


def _only_in(side: Side, runs: tuple[Run, Run], step: StepLinks, names: Names) -> list[RunTensor]:
    ours, theirs = (
        [each for each in step.tensors_of(own) if each.role == Role.GRADIENT]
        for own in (side, side.other)
    )
    modules = {each.facts.module for each in step.tensors_of(side.other)} | {""}
    is_whole = not any(run.facts.narrowed for run in runs)
    ours = [each for each in ours if each in names.chosen]
    if not any(each.is_of_a_parameter for each in theirs):
        could_have = runs[side.other].facts.framework in _RECORD_GRADIENTS
        ours = [each for each in ours if each.is_of_a_parameter or not theirs]
        return [each for each in ours if could_have and (is_whole or each.facts.module in modules)]
    paired = {each for link in step.links for each in link.tensors}
    ours, theirs = (
        [each for each in gradients if each.is_of_a_parameter and each not in paired]
        for gradients in (ours, theirs)
    )
    if names.layers_correspond:
        return [
            each
            for each in ours
            if each.facts.module in modules
            if not any(_lies_in(other, each.facts.module) for other in theirs)
        ]
    # A port may keep three weights as one.
    return ours if is_whole and _size(ours) > _size(theirs) else []


def _lies_in(gradient: RunTensor, module: str | None) -> bool:
    """The other run may name a module's parameters otherwise, or keep them in its children."""
    return not module or f"{gradient.facts.module}.".startswith(f"{module}.")


def _size(tensors: Sequence[RunTensor]) -> int:
    return sum(each.values.size for each in tensors)
