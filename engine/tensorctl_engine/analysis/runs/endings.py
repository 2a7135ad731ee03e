"""What two runs that agree as far as they were followed may still have to answer for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorctl_engine.analysis.runs.kinds import DivergenceKind
from tensorctl_engine.analysis.runs.late import unshared_nonfinite
from tensorctl_engine.analysis.runs.links import Link
from tensorctl_engine.analysis.runs.names import Names
from tensorctl_engine.analysis.runs.pairing import StepLinks
from tensorctl_engine.analysis.runs.result import Divergence
from tensorctl_engine.analysis.runs.sides import Run, RunTensor
from tensorctl_engine.analysis.runs.steps import IncomparableRunsError
from tensorctl_engine.core.errors import option
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.run_facts import Role

Runs = tuple[Run, Run]

_COUNTED = (Role.LAYER, Role.OUTPUT)


def bad_ending(
    runs: Runs, steps: Sequence[StepLinks], followed: Sequence[Link], names: Names
) -> Divergence | None:
    """A run that failed, that made fewer calls, or whose later output alone was not finite."""
    for run in runs:
        other = runs[run.side.other]
        beyond = len(other.steps()) > max(len(run.steps()), len(steps))
        stopped = beyond and run.facts.calls_left_out == 0 and not steps[-1].overlap.sliced
        if late := unshared_nonfinite(run, other, names):
            tensors = _on(run.side, late)
            return Divergence(DivergenceKind.NONFINITE, len(followed), tensors, side=run.side)
        if run.facts.failure or stopped:
            tensors = _first_lacking(run, other, followed)
            return Divergence(DivergenceKind.ENDED, len(followed), tensors, side=run.side)
    return None


def _first_lacking(
    run: Run, other: Run, followed: Sequence[Link]
) -> tuple[RunTensor | None, RunTensor | None]:
    """The other run's next tensor; or, if it has none, the last of the run that ended."""
    reached = max((link.tensors[other.side].position for link in followed), default=-1)
    later = [each for each in other.tensors[reached + 1 :] if each.role != Role.LAYER_INPUT]
    if later:
        return _on(other.side, later[0])
    return _on(run.side, [each for each in run.tensors if each.role != Role.LAYER_INPUT][-1])


def _on(side: Side, tensor: RunTensor) -> tuple[RunTensor | None, RunTensor | None]:
    return (tensor, None) if side == Side.ACTUAL else (None, tensor)


def outputs_not_compared(steps: Sequence[StepLinks], guide: Side) -> list[RunTensor]:
    """Those that one side gives beyond the other's. It is an error if the outputs do not pair."""
    extra = []
    for step in steps:
        paired = {each for link in step.links if link.agrees for each in link.tensors}
        sides = {guide: step.sought, guide.other: step.candidates}
        outputs = [[each for each in sides[side] if each.role == Role.OUTPUT] for side in Side]
        left = [[each for each in side if each not in paired] for side in outputs]
        mains = [[each for each in side if each.facts.of_main_model] or side for side in outputs]
        if all(left) or any(side and not paired.intersection(side) for side in mains):
            ours, theirs = (listed(side) for side in left)
            raise IncomparableRunsError(
                f"the runs do not part as far as they could be followed, but their outputs do not "
                f"pair: ACTUAL has {ours}, and EXPECTED {theirs}; pair them with "
                f"{option('rules')}, or choose the layers that both have with {option('only')}"
            )
        extra += [*left[0], *left[1]]
    return extra


def listed(tensors: Sequence[RunTensor]) -> str:
    return some([f"{each.name} {list(each.values.shape)}" for each in tensors], 3) or "no other"


def require_half_followed(steps: Sequence[StepLinks], followed: Sequence[Link]) -> None:
    """Of the smaller run. A graph's integers, which mostly compute shapes, do not count."""
    reached = {each for link in followed for each in (link.guide.of, *link.twins)}
    sides = [
        {each for step in steps for each in step.sought},
        {each for step in steps for each in step.candidates},
    ]
    counted = [
        {each for each in side if _counts(each, reached)}
        or (side & reached) - _inputs(side)
        or side
        for side in sides
    ]
    smaller = min(counted, key=lambda side: (len(side), -len(side & reached)))
    if not smaller or 2 * len(smaller & reached) < len(smaller):
        few = f"only {len(smaller & reached):,} of the smaller run's {len(smaller):,} tensors have"
        raise IncomparableRunsError(
            f"{few if followed else 'no tensor has'} a counterpart, by name or by value, so there "
            f"is no run to follow; pair them with {option('rules')}, or choose the layers that "
            f"both have with {option('only')}"
        )


def require_dumps_followed_to_the_end(runs: Runs, followed: Sequence[Link], names: Names) -> None:
    """A dump cannot say that it is complete, so one that stops early shows only by the other."""
    reached = {each for link in followed for each in (*link.tensors, *link.twins)}
    for run in runs:
        is_last_known = run.ordered or names.layers_correspond
        if runs[run.side.other].facts.narrowed or not is_last_known:
            continue
        layers = [each for each in run.having(Role.LAYER) if each in names.chosen]
        last = max((each.position for each in layers if each in reached), default=-1)
        if beyond := [each for each in layers if each.position > last]:
            raise IncomparableRunsError(
                f"the runs do not part as far as they could be followed, but {run.side.name} "
                f"goes on with {listed(beyond)}, which {run.side.other.name} lacks, so that run "
                f"may have stopped early; pair them with {option('rules')}, or leave them out "
                f"with {option('skip')}"
            )


def _inputs(tensors: set[RunTensor]) -> set[RunTensor]:
    return {each for each in tensors if each.role == Role.INPUT}


def _counts(tensor: RunTensor, reached: set[RunTensor]) -> bool:
    computes_shapes = tensor.facts.node is not None and not tensor.inexact
    return tensor.role in _COUNTED and (tensor in reached or not computes_shapes)


def ending_notes(runs: Runs, steps: Sequence[StepLinks]) -> Iterator[str]:
    """What was computed, and not compared."""
    for run in runs:
        if (more := len(run.steps()) - len(steps)) > 0 and all(r.knows_steps for r in runs):
            yield f"not compared: {run.side.name}'s last {more:,} of {more + len(steps):,} steps"
    if all(run.having(Role.LATE_NAN) for run in runs):
        yield "both runs gave a NaN or an infinity after their last saved steps"
    if len({run.facts.rank for run in runs} - {None}) > 1:
        yield f"ACTUAL is of rank {runs[0].facts.rank}, and EXPECTED of rank {runs[1].facts.rank}"
