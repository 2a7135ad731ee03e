"""Whether two runs part, and where."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from tensorctl_engine.analysis.diff.checkpoints import DiffRow
from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.diff.pairing import Pair
from tensorctl_engine.analysis.diff.sides import checked_options
from tensorctl_engine.analysis.diff.verdict import Comparison, Verdict
from tensorctl_engine.analysis.runs import endings
from tensorctl_engine.analysis.runs.following import Follower
from tensorctl_engine.analysis.runs.gradients import require_gradients_paired
from tensorctl_engine.analysis.runs.kinds import DivergenceKind
from tensorctl_engine.analysis.runs.links import Link, measure
from tensorctl_engine.analysis.runs.names import Names
from tensorctl_engine.analysis.runs.onset import Onset, unexplained_nodes
from tensorctl_engine.analysis.runs.pairing import StepLinks
from tensorctl_engine.analysis.runs.quantizer_faults import quantizer_fault
from tensorctl_engine.analysis.runs.quantizers import quantizer_errors, roundings
from tensorctl_engine.analysis.runs.result import Divergence, RunsDiff, SetupDifference
from tensorctl_engine.analysis.runs.sides import Run
from tensorctl_engine.analysis.runs.steps import paired_steps
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.run_facts import Role
from tensorctl_engine.runtime.checksums import checksums_deferred

Runs = tuple[Run, Run]


@checksums_deferred()
def diff_runs(
    actual: Checkpoint, expected: Checkpoint, options: DiffOptions | None = None
) -> RunsDiff:
    """Follow two runs, each a recording or a dump of its layers, to where they part.

    Of `options`, a tolerance is a further demand on each tensor that is followed, and never
    excuses a jump. Where there can be no verdict, this raises an `IncomparableRunsError`.
    """
    options = checked_options(actual, expected, options or DiffOptions())
    runs = Run(Side.ACTUAL, actual), Run(Side.EXPECTED, expected)
    names = Names(runs, (actual, expected), options)
    marking = _marking_outputs(runs, names)
    guide = _guide(runs, names, marking)
    steps = [
        StepLinks(pair, guide.side, names, marks_outputs=len(marking) == 2)
        for pair in paired_steps(runs, options.skip)
    ]
    measure([link for step in steps for link in step.links if not link.outbid_by], options)
    quantizers = [quantizer_errors(run) for run in runs]
    follower = Follower(guide, list(map(roundings, runs, quantizers)), options)
    followed, divergence = _followed(runs, guide, steps, follower, options)
    if fault := quantizer_fault(quantizers, steps, followed, divergence, names, options):
        divergence = fault
    divergence = divergence or endings.bad_ending(runs, steps, followed, names)
    extra_outputs = []
    if divergence is None:
        extra_outputs = endings.outputs_not_compared(steps, guide.side) if marking else []
        endings.require_half_followed(steps, followed)
        require_gradients_paired(runs, steps, names)
        if not marking:
            endings.require_dumps_followed_to_the_end(runs, followed, names)
    notes = [*actual.notes, *expected.notes, *names.notes, *endings.ending_notes(runs, steps)]
    return RunsDiff(
        runs=runs,
        followed=followed,
        divergence=divergence,
        unfollowed=list(_unfollowed(runs, names, followed)),
        overlaps=[step.overlap for step in steps],
        outputs_not_compared=extra_outputs,
        coarsest_quantizer=max(chain(*quantizers), key=lambda q: q.rounding.l2, default=None),
        setup=_setup_differences(runs),
        notes=list(dict.fromkeys(notes)),
        unread=list(dict.fromkeys([*actual.unread, *expected.unread])),
    )


def _marking_outputs(runs: Runs, names: Names) -> list[Run]:
    """The runs whose outputs must pair. None must, if the user's choice of layers omits them."""
    marking = [run for run in runs if run.having(Role.OUTPUT)]
    chosen = [run for run in marking if names.chosen.intersection(run.having(Role.OUTPUT))]
    narrowed = any(run.facts.narrowed and run not in marking for run in runs)
    return [] if narrowed or chosen != marking else marking


def _guide(runs: Runs, names: Names, marking: Sequence[Run]) -> Run:
    """The run whose tensors are followed in order: the one that says most about layers."""

    def unfitness(run: Run) -> tuple[int, ...]:
        layers = run.having(Role.LAYER, Role.OPERATION)
        return (
            names.chosen.isdisjoint(run.tensors),
            run not in marking,
            not run.recorded,
            run.is_graph,
            0 if names.layers_correspond else len(layers),
            run.side if names.layers_correspond else run.side.other,
        )

    return min(runs, key=unfitness)


def _followed(
    runs: Runs,
    guide: Run,
    steps: Sequence[StepLinks],
    follower: Follower,
    options: DiffOptions,
) -> tuple[list[Link], Divergence | None]:
    parted = follower.follow(steps)
    blamed = None
    if parted:
        onset = Onset(parted.step, guide, follower.noise, options)
        blamed = onset.before(parted.link)
    elif not any(run.facts.failure for run in runs):
        for step in steps:
            if not (blamed or step.has_float_output):
                onset = Onset(step, guide, follower.noise, options)
                blamed = onset.at_the_end()
    links = [link for step in steps for link in step.links]
    links = [link for link in links if link is blamed or not link.is_all_rounding]
    if blamed is None:
        return [link for link in links if link.agrees], None
    at = links.index(blamed)
    agreed = [link for link in links[:at] if link.agrees]
    graph = next((run for run in runs if run.is_graph), None)
    divergence = Divergence(
        blamed.departure or DivergenceKind.JUMP,
        len(agreed),
        blamed.tensors,
        blamed,
        input_agrees=onset.input_agrees(blamed, runs[guide.side.other]),
        nodes=unexplained_nodes(blamed.tensors[graph.side], graph, agreed) if graph else (),
    )
    return [*agreed, *(link for link in links[at:] if not link.outbid_by)], divergence


def _unfollowed(runs: Runs, names: Names, followed: Sequence[Link]) -> Iterator[DiffRow]:
    reached = {each for link in followed for each in (*link.tensors, *link.twins)}
    for run in runs:
        for each in run.tensors:
            if each in names.chosen and each not in reached:
                if run.side == Side.ACTUAL:
                    pair, verdict = Pair(each.saved.name, each.saved, None), Verdict.EXTRA
                else:
                    pair, verdict = Pair(each.saved.name, None, each.saved), Verdict.MISSING
                yield DiffRow(pair, Comparison(verdict, None), passed=True)


def _setup_differences(runs: Runs) -> list[SetupDifference]:
    """Two runtimes have few switches in common, so only what both state is compared."""
    ours, theirs = (run.facts.made_with for run in runs)
    return [
        SetupDifference(name, value, theirs[name])
        for name, value in ours.items()
        if theirs.get(name, value) != value
    ]
