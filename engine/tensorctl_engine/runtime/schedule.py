"""Sharing many tensors of very different sizes among the cores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from typing import TypeVar

from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.runtime import parallel, progress
from tensorctl_engine.runtime.checksums import checksums_deferred
from tensorctl_engine.runtime.read_ahead import fetch, fetched

Result = TypeVar("Result")

_TASK_BYTES = 8 << 20
# Handling a tensor takes as long as this many of its bytes do.
_TENSOR_COST = 32 << 10
_WORTH_FORKING = 256 << 20
_LARGEST_FOR_ONE_THREAD = 128 << 20
# Below this size the time goes to Python, where a second thread only queues for the lock.
_SMALLEST_FOR_THREADS = 128 << 10
LARGEST_STACKED = 1 << 14
_STACK_ELEMENTS = 1 << 17


@checksums_deferred()
def run_jobs(
    work: Callable[[int], Result],
    jobs: Sequence[Sequence[Tensor]],
    label: str,
    *,
    reads_all: bool = True,
) -> list[Result]:
    """`work(i)` for each job `i`, which reads the tensors `jobs[i]` and changes nothing.

    Large jobs run one after another, with the threads inside each. The others run side by side.
    """
    sizes = [sum(tensor.nbytes for tensor in job) for job in jobs]
    costs = [size + _TENSOR_COST * len(job) for job, size in zip(jobs, sizes, strict=True)]
    in_files = all(tensor.storage.address is None for job in jobs for tensor in job)
    forked = reads_all and in_files and sum(costs) >= _WORTH_FORKING and parallel.can_fork()
    workers = parallel.worker_count(parallel.MAX_PROCESSES if forked else parallel.ANALYSIS_THREADS)
    # Inside a job only a few threads help, so one process takes it unless that is slower still.
    large = sum(costs) // (2 * min(workers, parallel.ANALYSIS_THREADS))
    if not forked:
        large = max(_TASK_BYTES, min(large // 2, _LARGEST_FOR_ONE_THREAD))
    shared = {
        at
        for at, (job, size) in enumerate(zip(jobs, sizes, strict=True))
        if (forked or size >= _SMALLEST_FOR_THREADS * len(job))
        and (size < large or any(tensor.storage.sequential for tensor in job))
    }

    def run(at: int) -> Result:
        result = work(at)
        for tensor in jobs[at]:
            tensor.storage.release()
        return result

    def run_batch(batch: list[int]) -> dict[int, Result]:
        with checksums_deferred() if forked else nullcontext():
            return {at: run(at) for at in batch}

    batches = _batches(sorted(shared, key=lambda at: -costs[at]), costs)
    if reads_all:
        batches = fetched(batches, lambda batch: fetch(t for at in batch for t in jobs[at]))
    results: dict[int, Result] = {}
    with progress.task(label, sum(sizes)) as advance:
        for done in parallel.imap(run_batch, batches, workers, forked=forked):
            results |= done
            advance(sum(sizes[at] for at in done))
        for at in sorted(set(range(len(jobs))) - shared):
            with progress.part_of(advance, sizes[at]):
                results[at] = run(at)
    return [results[at] for at in range(len(jobs))]


def _batches(jobs: list[int], sizes: list[int]) -> Iterator[list[int]]:
    batch, total = [], 0
    for at in jobs:
        batch.append(at)
        total += sizes[at]
        if total >= _TASK_BYTES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def run_stacked(
    work: Callable[[list[int]], Sequence[Result]],
    jobs: Sequence[Sequence[Tensor]],
    kind_of: Callable[[int], Hashable],
    label: str,
) -> list[Result]:
    """`run_jobs`, with `work` given a list of jobs: one, or several small ones that are alike.

    Jobs are alike when their tensors have the same dtypes and shapes, and `kind_of` agrees.
    """
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for at, job in enumerate(jobs):
        alike[kind_of(at), *[(tensor.dtype.name, tensor.layout.shape) for tensor in job]].append(at)
    groups: list[list[int]] = []
    for members in alike.values():
        size = max((tensor.size for tensor in jobs[members[0]]), default=0)
        groups += parallel.batched(
            members, _STACK_ELEMENTS // size if 0 < size <= LARGEST_STACKED else 1
        )
    tensors = [[tensor for at in group for tensor in jobs[at]] for group in groups]
    results: dict[int, Result] = {}
    outcomes = run_jobs(lambda at: work(groups[at]), tensors, label)
    for group, found in zip(groups, outcomes, strict=True):
        results.update(zip(group, found, strict=True))
    return [results[at] for at in range(len(jobs))]


def read_stack(tensors: Sequence[Tensor], workspace: Workspace) -> Array:
    """The tensors along a new first axis, as bits of the first one's dtype."""
    stack = workspace.take((len(tensors), *tensors[0].shape), tensors[0].dtype.numpy)
    for at, tensor in enumerate(tensors):
        with workspace:
            stack[at] = tensor.read(None, workspace).view(stack.dtype)
    return stack
