"""Running blocks of work on all cores, with results in a fixed order."""

from __future__ import annotations

import contextvars
import itertools
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any, TypeVar

from tensorctl_engine.core.errors import WorkerError
from tensorctl_engine.runtime import progress
from tensorctl_engine.runtime.machine import jobs

Item = TypeVar("Item")
Result = TypeVar("Result")

# NumPy holds the interpreter lock between calls, so more threads than this only queue for it.
MAX_THREADS = 12
# For work that holds some megabytes in each thread, which together must fit the memory budget.
ANALYSIS_THREADS = 3
# Each holds up to 150 MiB, and more than this only queue for the memory bus or the disk.
MAX_PROCESSES = 32

# Set by a program in which no other code could mind a fork, or a change of the current card.
owns_process = contextvars.ContextVar("owns_process", default=False)
_forked_work = contextvars.ContextVar[Callable[[Any], Any]]("forked_work")
_inside_worker = contextvars.ContextVar("inside_worker", default=False)


def is_worker() -> bool:
    return _inside_worker.get()


def owns_thread() -> bool:
    return owns_process.get() or _inside_worker.get()


def worker_count(most: int = MAX_THREADS) -> int:
    """How many threads or processes to start, up to `most`. A worker starts none of its own."""
    return 1 if _inside_worker.get() else min(jobs(), most)


def imap(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    max_threads: int = MAX_THREADS,
    *,
    forked: bool = False,
) -> Iterator[Result]:
    """`map` on threads, with a bounded number of items under way. Nested calls run in line.

    An item should be worth a few milliseconds, since handing one over costs about 50 µs. With
    `forked` the workers are processes, so items and results are pickled and all else is lost.
    """
    rest = iter(items)
    first = list(itertools.islice(rest, 2))
    threads = worker_count(max_threads)
    if len(first) < 2 or threads < 2:
        yield from map(work, itertools.chain(first, rest))
        return

    def run(item: Item) -> Result:
        _inside_worker.set(True)
        return work(item)

    # A pool for each call: one that was kept would be dead in a forked child.
    pool = _forked_pool(threads, run) if forked else futures.ThreadPoolExecutor(threads)
    pending: deque[futures.Future[Result]] = deque()
    try:
        for item in itertools.chain(first, rest):
            call: Any = [_run_forked] if forked else [contextvars.copy_context().run, run]
            pending.append(pool.submit(*call, item))
            if len(pending) > 3 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except futures.BrokenExecutor:
        raise WorkerError(
            "a worker process was killed, as happens when memory runs out; "
            "run again, with fewer workers if need be, as in TENSORCTL_JOBS=1"
        ) from None
    finally:
        interrupted = isinstance(sys.exception(), KeyboardInterrupt | SystemExit)
        pool.shutdown(wait=not interrupted, cancel_futures=True)


def can_fork() -> bool:
    """Work that takes many short calls to NumPy is a third faster in processes, which do not queue
    for the interpreter lock. But another thread might hold a lock that a child would wait on.
    """
    return owns_process.get() and sys.platform == "linux" and threading.active_count() == 1


def _forked_pool(count: int, work: Callable[[Any], Any]) -> futures.Executor:
    import multiprocessing  # only long work gains what this takes to import

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    def start() -> None:
        _forked_work.set(work)
        progress.listener.set(None)
        # A terminal signals every process. The parent alone answers.
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        threading.Thread(target=end_with_parent, daemon=True).start()

    pool = futures.ProcessPoolExecutor(count, multiprocessing.get_context("fork"), start)
    # Signals wait until the pool has started. Half of one would be waited for at exit, for ever.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGHUP, signal.SIGTERM))
    try:
        pool.submit(int)  # the first task starts every worker
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pool


def _run_forked(item: Any) -> Any:
    return _forked_work.get()(item)


def batched(items: Iterable[Item], count: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while batch := list(itertools.islice(rest, count)):
        yield batch
