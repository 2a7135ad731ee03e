"""Run cases so that none can spoil another's result."""

import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby
from typing import TypeVar

from tensorctl_engine.check.case import DEFECTS, Status
from tensorctl_engine.check.result import Check, Job
from tensorctl_engine.check.runner.interpreter import Interpreter, Outcome
from tensorctl_engine.runtime import progress
from tensorctl_engine.runtime.machine import usable_cores
from tensorctl_engine.runtime.progress import Advance

MOST_WORKERS = 4
# Each worker pays for an import, which a short run does not win back.
CASES_PER_WORKER = 200
TRIES_ALONE = 3
Item = TypeVar("Item")
Result = TypeVar("Result")


class Workers:
    """Interpreters of one framework, which work side by side. Each starts when it is needed."""

    def __init__(self, first: Interpreter) -> None:
        self.first = first
        self._all = [first]

    def close(self) -> None:
        for interpreter in self._all:
            interpreter.close()

    def check(self, jobs: Sequence[Job], advance: Advance) -> list[Check]:
        """Results in the order of `jobs`."""
        return self._map(run_batch, batches(jobs), len(jobs), advance)

    def ask(self, label: str, scripts: Sequence[str]) -> list[Outcome]:
        """What became of each script, with no judgement."""
        with progress.task(label, len(scripts), " calls") as advance:
            return self._map(ask_batch, _cut(scripts), len(scripts), advance)

    def _map(
        self,
        work: Callable[[Interpreter, Sequence[Item], Advance], list[Result]],
        batches: Iterable[Sequence[Item]],
        total: int,
        advance: Advance,
    ) -> list[Result]:
        first = self.first
        while len(self._all) < min(usable_cores(), MOST_WORKERS, 1 + total // CASES_PER_WORKER):
            self._all.append(Interpreter(first.python, first.framework, first.timeout, first.setup))
        idle: queue.SimpleQueue[Interpreter] = queue.SimpleQueue()
        for interpreter in self._all:
            idle.put(interpreter)

        def run(batch: Sequence[Item]) -> list[Result]:
            interpreter = idle.get()
            try:
                return work(interpreter, batch, advance)
            finally:
                idle.put(interpreter)

        with ThreadPoolExecutor(len(self._all)) as pool:
            try:
                return [result for results in pool.map(run, batches) for result in results]
            except BaseException:
                self.close()  # so that the pool has nothing left to wait for
                raise


def _cut(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    for start in range(0, len(items), CASES_PER_WORKER):
        yield items[start : start + CASES_PER_WORKER]


def ask_batch(interpreter: Interpreter, scripts: Sequence[str], advance: Advance) -> list[Outcome]:
    outcomes: list[Outcome] = []
    while waiting := scripts[len(outcomes) :]:
        for index, outcome in enumerate(interpreter.run(waiting)):
            if not (outcome.died and index):  # or it starts the next process, which is clean
                outcomes.append(outcome)
                advance(1)
    return outcomes


def batches(jobs: Sequence[Job]) -> Iterator[Sequence[Job]]:
    """Neighbours that share a process. They are the same however many workers there are."""

    def key(job: Job) -> tuple[object, ...]:
        return job.target.place, job.case.id.partition("/")[0], job.case.alone and job.case.id

    for _, group in groupby(jobs, key):
        yield from _cut(list(group))


def run_batch(interpreter: Interpreter, batch: Sequence[Job], advance: Advance) -> list[Check]:
    checks = {}
    for job in batch:
        if job.case.skip:
            checks[job.case.id] = job.check(Status.SKIPPED, reason=job.case.skip)
        elif job.case.not_applied:
            checks[job.case.id] = job.check(Status.UNSUPPORTED, reason=job.case.not_applied)
    advance(len(checks))
    while waiting := [job for job in batch if job.case.id not in checks]:
        suspects = []
        for index, outcome in enumerate(interpreter.run([job.script for job in waiting])):
            job = waiting[index]
            check = checks[job.case.id] = job.judge(outcome, interpreter.timeout)
            if check.status in DEFECTS:
                suspects.append(job)
            advance(1)
        for position, job in enumerate(suspects):
            if job is not waiting[0]:  # the first had a clean process already
                checks[job.case.id] = confirm(interpreter, job, checks[job.case.id], position > 0)
    return [second_look(interpreter, job, checks[job.case.id]) for job in batch]


def second_look(interpreter: Interpreter, job: Job, check: Check) -> Check:
    for case in job.case.second_looks if check.status == Status.FAIL else ():
        (outcome,) = interpreter.run([case.script(job.target.header)])
        if not (outcome.died or outcome.error):
            warning = replace(check, status=Status.WARN, repro=None, reason=case.left_open)
            return warning if case.left_open else job.check(Status.PASS)
    return check


def confirm(interpreter: Interpreter, job: Job, first: Check, after_defect: bool) -> Check:
    """Run a failed case in a clean process, whose word stands."""
    for _ in range(TRIES_ALONE):
        (outcome,) = interpreter.run([job.script])
        check = job.judge(outcome, interpreter.timeout)
        if check.status != Status.PASS:
            return check
    if after_defect:  # an earlier defect may have damaged the process, and is reported itself
        return check
    reason = "it failed after other cases had passed in its process, but passes alone"
    return replace(first, status=Status.WARN, repro=None, reason=reason)
