"""From a selection to results: find the frameworks and their places, write the cases, run them."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain

from tensorctl_engine.check.calls.families import CALL_FAMILIES
from tensorctl_engine.check.calls.plan import CallPlan
from tensorctl_engine.check.case import TESTED, Case
from tensorctl_engine.check.cases import FAMILIES, all_cases, configured
from tensorctl_engine.check.framework import Framework, Target
from tensorctl_engine.check.frameworks import FRAMEWORKS
from tensorctl_engine.check.globs import matches, may_match
from tensorctl_engine.check.result import Check, Job
from tensorctl_engine.check.runner.interpreter import (
    FrameworkAbsentError,
    FrameworkError,
    Interpreter,
)
from tensorctl_engine.check.runner.isolation import Workers
from tensorctl_engine.check.selection import Selection
from tensorctl_engine.core.errors import PlaceUnavailableError, UsageError, option, suggestion
from tensorctl_engine.core.place import Place
from tensorctl_engine.runtime import progress

Plan = list[tuple[Workers, list[Job]]]
FIRST_CARD = Place("gpu")
PROBE_SECONDS = 120


def list_jobs(selection: Selection) -> list[Job]:
    """The cases that `selection` covers, with none of them run."""
    with ExitStack() as stack:
        return [job for _, jobs in _plan(selection, stack) for job in jobs]


def run_checks(selection: Selection) -> list[Check]:
    """The result of each case that `selection` covers. It is an error if none was tested."""
    checks: list[Check] = []
    with ExitStack() as stack:
        plan = _plan(selection, stack)
        with progress.task("check", sum(len(jobs) for _, jobs in plan), " cases") as advance:
            for workers, jobs in plan:
                with closing(workers):
                    checks += workers.check(jobs, advance)
    _require_tested(checks, "no case ran")
    for framework in selection.frameworks:
        own = [check for check in checks if check.framework == framework.name]
        _require_tested(own, f"no case ran on {framework.name}")
    if selection.config:
        lines = [check for check in checks if check.family == configured.FAMILY]
        _require_tested(lines, f"no line of the {option('cases')} file ran")
    return checks


def _require_tested(checks: Sequence[Check], problem: str) -> None:
    if not any(check.status in TESTED for check in checks):
        first = checks[0] if checks else None
        cause = f"{first.id} is {first.status} ({first.reason})" if first else "none was selected"
        raise UsageError(f"{problem}: {cause}; see what there is with {option('list')}")


def _plan(selection: Selection, stack: ExitStack) -> Plan:
    if selection.calls and len(selection.frameworks) != 1:
        raise UsageError(f"{option('calls')} needs the name of the one framework that they use")
    plan: Plan = []
    for framework in selection.frameworks or _candidates(selection):
        try:
            if not selection.calls:
                plan.append(_plan_one(selection, framework, None, stack))
            if selection.calls or (selection.shipped_calls and framework.dialect):
                calls = CallPlan.of(framework, selection.calls)
                plan.append(_plan_one(selection, calls.framework, calls, stack))
        except FrameworkAbsentError:
            if selection.frameworks or framework.name == "numpy":
                raise
    ids = {job.case.id: None for _, jobs in plan for job in jobs}
    for glob in selection.only:
        if not any(matches(case_id, glob) for case_id in ids):
            raise UsageError(f"{option('only')} '{glob}' matches no case; {_hint(selection, glob)}")
    for place in selection.places:
        if not any(job.target.place == place for _, jobs in plan for job in jobs):
            raise PlaceUnavailableError(f"no selected case runs on {place}; see {option('list')}")
    return plan


def _hint(selection: Selection, glob: str) -> str:
    family = glob.partition("/")[0]
    if family in CALL_FAMILIES and not (selection.shipped_calls or selection.calls):
        return f"that family runs with {option('sweep')}"
    known = [*FAMILIES, *CALL_FAMILIES]
    return f"see {option('list')}" if family in known else suggestion(family, known)


def _plan_one(
    selection: Selection, framework: Framework, calls: CallPlan | None, stack: ExitStack
) -> tuple[Workers, list[Job]]:
    """The framework's own families, or else its `calls`, which need workers set up for them."""
    # Another interpreter would hold another engine, or none.
    python = sys.executable if framework.name == "self" else selection.python or sys.executable
    setup = calls.setup if calls else framework.imports  # or each fork would import it again
    first = Interpreter(python, framework, selection.timeout, setup)
    workers = stack.enter_context(closing(Workers(first)))
    version = first.start()
    targets = _targets(selection, first, version)
    if calls:
        cases = calls.cases(targets, workers, selection.only)
    else:
        families = [family for family in FAMILIES if may_match(selection.only, family)]
        cases = [
            chain(all_cases(t, families), configured.cases(t, selection.config)) for t in targets
        ]
    pairs = zip(targets, cases, strict=True)
    return workers, [
        job for target, each in pairs for job in _jobs(selection, target, version, each)
    ]


def _candidates(selection: Selection) -> Iterator[Framework]:
    """With no names given: all but those that could never have the places asked for."""
    for framework in FRAMEWORKS.values():
        if not selection.places or any(p.kind in framework.places for p in selection.places):
            yield framework


def _places(worker: Interpreter) -> list[Place]:
    """Asked in a fork, since counting cards starts CUDA."""
    framework = worker.framework
    host = ["cpu"] if "cpu" in framework.places else []
    usual = f"places = {host} + [f'gpu:{{i}}' for i in range({framework.calls.get('cards', 0)})]"
    script = f"{framework.imports}\n{framework.calls.get('places', usual)}\ngot = ' '.join(places)"
    (outcome,) = worker.run([script], PROBE_SECONDS)
    if problem := outcome.died or outcome.error:
        raise FrameworkError(f"{framework.name} cannot list its places: {problem[:300]}")
    return [Place.parse(word) for word in (outcome.got or "").split()]


def _targets(selection: Selection, worker: Interpreter, version: str) -> list[Target]:
    framework, present = worker.framework, _places(worker)
    wanted = [p for p in selection.places if selection.frameworks or p.kind in framework.places]
    for place in wanted:
        if place not in present:
            has = ", ".join(map(str, present)) or "none"
            raise PlaceUnavailableError(
                f"{framework.name} {version} has no {place} here; its places are: {has}"
            )
    has_card = any(place.kind == "gpu" for place in present)
    missing = [FIRST_CARD] if "gpu" in framework.places and not has_card else []
    places = dict.fromkeys(wanted or [*present, *missing])
    return [Target(framework, place, present) for place in places]


def _jobs(
    selection: Selection, target: Target, version: str, cases: Iterable[Case]
) -> Iterator[Job]:
    cards = sum(place.kind == "gpu" for place in target.present)
    for case in cases:
        if selection.takes_case(case.id) and (target.place in target.present or case.cards):
            yield Job(target, version, _with_hardware(case, cards, target.framework))


def _with_hardware(case: Case, cards: int, framework: Framework) -> Case:
    if case.cards <= cards:
        return case
    needed = "a GPU" if case.cards == 1 else "two GPUs"
    return replace(case, skip=f"needs {needed}, and {framework.name} sees {cards or 'none'}")
