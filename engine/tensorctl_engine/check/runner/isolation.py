"""Run cases so that none can spoil another's result."""

import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import groupby

from tensorctl_engine.check.case import DEFECTS, Status
from tensorctl_engine.check.result import Check, Job
from tensorctl_engine.check.runner.interpreter import Interpreter
from tensorctl_engine.runtime.machine import usable_cores
from tensorctl_engine.runtime.progress import Advance

MOST_WORKERS = 4
# Each worker pays for an import, which a short run does not win back.
CASES_PER_WORKER = 200
TRIES_ALONE = 3


def run_isolated(first: Interpreter, jobs: Sequence[Job], advance: Advance) -> list[Check]:
    """Results in the order of `jobs`, which all belong to the framework that `first` holds."""
    count = min(usable_cores(), MOST_WORKERS, 1 + len(jobs) // CASES_PER_WORKER)
    idle: queue.SimpleQueue[Interpreter] = queue.SimpleQueue()

    def run(batch: list[Job]) -> list[Check]:
        interpreter = idle.get()
        try:
            return run_batch(interpreter, batch, advance)
        finally:
            idle.put(interpreter)

    # Unwinding closes the workers first, so that the pool has nothing left to wait for.
    with ThreadPoolExecutor(count) as pool, ExitStack() as stack:
        others = [
            Interpreter(first.python, first.framework, first.timeout) for _ in range(1, count)
        ]
        for interpreter in (first, *others):
            idle.put(stack.enter_context(closing(interpreter)))
        return [check for checks in pool.map(run, batches(jobs)) for check in checks]


def batches(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Neighbours that share a process. They are the same however many workers there are."""

    def key(job: Job) -> tuple[object, ...]:
        return job.target.place, job.case.id.partition("/")[0], job.case.alone and job.case.id

    for _, group in groupby(jobs, key):
        members = list(group)
        for start in range(0, len(members), CASES_PER_WORKER):
            yield members[start : start + CASES_PER_WORKER]


def run_batch(interpreter: Interpreter, batch: Sequence[Job], advance: Advance) -> list[Check]:
    checks = {
        job.case.id: job.check(Status.SKIPPED, reason=job.case.skip)
        for job in batch
        if job.case.skip
    }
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
    return [checks[job.case.id] for job in batch]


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
