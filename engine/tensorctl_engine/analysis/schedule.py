"""Sharing many tensors of very different sizes among the cores."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Workspace
from tensorctl_engine.runtime import parallel, progress
from tensorctl_engine.runtime.sweep import Blocks, sweep

Result = TypeVar("Result")

# Each thread holds some megabytes of scratch, and together they must fit the memory budget.
ANALYSIS_THREADS = 4
_BLOCK_BYTES = 2 << 20
_TASK_BYTES = 8 << 20
_LARGEST_FOR_ONE_THREAD = 128 << 20
# Below this size the time goes to Python, where a second thread only queues for the lock.
_SMALLEST_FOR_THREADS = 128 << 10


def run_jobs(
    work: Callable[[int], Result], jobs: Sequence[Sequence[Tensor]], label: str
) -> list[Result]:
    """`work(i)` for each job `i`, which reads the tensors `jobs[i]`.

    Large jobs run one after another, with the threads inside each. The others run side by side.
    """
    sizes = [sum(tensor.nbytes for tensor in job) for job in jobs]
    threads = min(parallel.thread_count(), ANALYSIS_THREADS)
    large = max(_TASK_BYTES, min(sum(sizes) // (4 * threads), _LARGEST_FOR_ONE_THREAD))
    shared = {
        at
        for at, (job, size) in enumerate(zip(jobs, sizes, strict=True))
        if size >= _SMALLEST_FOR_THREADS * len(job)
        and (size < large or any(tensor.storage.sequential for tensor in job))
    }
    results: dict[int, Result] = {}
    with progress.task(label, sum(sizes)) as advance:

        def run(batch: list[int]) -> None:
            for at in batch:
                if sizes[at] < large:
                    results[at] = work(at)
                    advance(sizes[at])
                else:
                    with progress.part_of(advance, sizes[at]):
                        results[at] = work(at)
                for tensor in jobs[at]:
                    tensor.storage.release()

        largest_first = sorted(shared, key=lambda at: -sizes[at])
        deque(parallel.imap(run, _batches(largest_first, sizes), ANALYSIS_THREADS), maxlen=0)
        run([at for at in range(len(jobs)) if at not in shared])
    return [results[at] for at in range(len(jobs))]


def sweep_one(
    tensor: Tensor, work: Callable[[Blocks, Workspace], Result], label: str
) -> Iterator[Result]:
    """`sweep`, with blocks and threads that fit the memory budget once values are widened."""
    elements = _BLOCK_BYTES // max(4, tensor.dtype.itemsize)
    return sweep([tensor], work, label=label, elements=elements, max_threads=ANALYSIS_THREADS)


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
