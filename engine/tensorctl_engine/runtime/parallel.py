"""Running blocks of work on all cores, with results in a fixed order."""

from __future__ import annotations

import contextvars
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tensorctl_engine.runtime.machine import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

# NumPy holds the interpreter lock between calls, so more threads than this only queue for it.
MAX_THREADS = 12
# For work that holds some megabytes in each thread, which together must fit the memory budget.
ANALYSIS_THREADS = 4

_inside_worker = contextvars.ContextVar("inside_worker", default=False)


def thread_count() -> int:
    return 1 if _inside_worker.get() else min(usable_cores(), MAX_THREADS)


def imap(
    work: Callable[[Item], Result], items: Iterable[Item], max_threads: int = MAX_THREADS
) -> Iterator[Result]:
    """`map` on threads, with a bounded number of items under way. Nested calls run in line.

    An item should be worth a few milliseconds, since handing one over costs about 50 µs.
    """
    rest = iter(items)
    first = list(itertools.islice(rest, 2))
    threads = min(thread_count(), max_threads)
    if len(first) < 2 or threads < 2:
        yield from map(work, itertools.chain(first, rest))
        return

    from concurrent.futures import Future, ThreadPoolExecutor

    def run(item: Item) -> Result:
        _inside_worker.set(True)
        return work(item)

    # A pool for each call: one that was kept would be dead in a forked child.
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in itertools.chain(first, rest):
            pending.append(pool.submit(contextvars.copy_context().run, run, item))
            if len(pending) > 3 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        interrupted = isinstance(sys.exception(), KeyboardInterrupt | SystemExit)
        pool.shutdown(wait=not interrupted, cancel_futures=True)


def batched(items: Iterable[Item], count: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while batch := list(itertools.islice(rest, count)):
        yield batch
