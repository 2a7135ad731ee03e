"""From a selection to results: find the frameworks and their places, write the cases, run them."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from tensorctl_engine.check.case import TESTED, Case
from tensorctl_engine.check.cases import FAMILIES, all_cases, configured
from tensorctl_engine.check.framework import Framework, Target
from tensorctl_engine.check.frameworks import FRAMEWORKS
from tensorctl_engine.check.result import Check, Job
from tensorctl_engine.check.runner.interpreter import (
    FrameworkAbsentError,
    FrameworkError,
    Interpreter,
)
from tensorctl_engine.check.runner.isolation import run_isolated
from tensorctl_engine.check.selection import Selection, matches
from tensorctl_engine.core.errors import PlaceUnavailableError, UsageError, suggestion
from tensorctl_engine.core.place import Place
from tensorctl_engine.runtime import progress

Plan = list[tuple[Interpreter, list[Job]]]
FIRST_CARD = Place("gpu")
PROBE_SECONDS = 120


def list_jobs(selection: Selection) -> list[Job]:
    with ExitStack() as workers:
        return [job for _, jobs in _plan(selection, workers) for job in jobs]


def run_checks(selection: Selection) -> list[Check]:
    with ExitStack() as workers:
        plan = _plan(selection, workers)
        with progress.task("check", sum(len(jobs) for _, jobs in plan), " cases") as advance:
            checks = [
                check for worker, jobs in plan for check in run_isolated(worker, jobs, advance)
            ]
    _require_tested(checks, "no case ran")
    for framework in selection.frameworks:
        own = [check for check in checks if check.framework == framework.name]
        _require_tested(own, f"no case ran on {framework.name}")
    if selection.config:
        lines = [check for check in checks if check.family == configured.FAMILY]
        _require_tested(lines, "no line of the --cases file ran")
    return checks


def _require_tested(checks: Sequence[Check], problem: str) -> None:
    if not any(check.status in TESTED for check in checks):
        first = checks[0] if checks else None
        cause = f"{first.id} is {first.status} ({first.reason})" if first else "none was selected"
        raise UsageError(f"{problem}: {cause}; see what there is with --list")


def _plan(selection: Selection, workers: ExitStack) -> Plan:
    plan: Plan = []
    for framework in selection.frameworks or _candidates(selection):
        # Another interpreter would hold another engine, or none.
        python = sys.executable if framework.name == "self" else selection.python or sys.executable
        worker = workers.enter_context(closing(Interpreter(python, framework, selection.timeout)))
        try:
            version = worker.start()
        except FrameworkAbsentError:
            if selection.frameworks or framework.name == "numpy":
                raise
            continue
        plan.append((worker, list(_jobs(selection, framework, version, _places(worker)))))
    ids = {job.case.id: None for _, jobs in plan for job in jobs}
    for glob in selection.only:
        if not any(matches(case_id, glob) for case_id in ids):
            hint = suggestion(glob.partition("/")[0], FAMILIES)
            known = glob.partition("/")[0] in FAMILIES
            raise UsageError(f"--only '{glob}' matches no case; {'see --list' if known else hint}")
    for place in selection.places:
        if not any(job.target.place == place for _, jobs in plan for job in jobs):
            raise PlaceUnavailableError(f"no selected case runs on {place}; see --list")
    return plan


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


def _jobs(
    selection: Selection, framework: Framework, version: str, present: list[Place]
) -> Iterator[Job]:
    wanted = [p for p in selection.places if selection.frameworks or p.kind in framework.places]
    for place in wanted:
        if place not in present:
            has = ", ".join(map(str, present)) or "none"
            raise PlaceUnavailableError(
                f"{framework.name} {version} has no {place} here; its places are: {has}"
            )
    cards = sum(place.kind == "gpu" for place in present)
    missing = [FIRST_CARD] if "gpu" in framework.places and not cards else []
    for place in dict.fromkeys(wanted or [*present, *missing]):
        target = Target(framework, place, present)
        for case in (*all_cases(target), *configured.cases(target, selection.config)):
            if selection.takes_case(case.id) and (place in present or case.cards):
                yield Job(target, version, _with_hardware(case, cards, framework))


def _with_hardware(case: Case, cards: int, framework: Framework) -> Case:
    if case.cards <= cards:
        return case
    needed = "a card" if case.cards == 1 else "two cards"
    return replace(case, skip=f"needs {needed}, and {framework.name} sees {cards or 'none'}")
