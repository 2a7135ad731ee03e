"""Keeping the disk busy while other threads compute.

The thread that hands out tasks is otherwise idle, and stays several tasks ahead. It fetches each
task's bytes first, so that the disk sees long runs in order and no worker waits for it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from tensorctl_engine.core.layout import Box
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.runtime import parallel

Task = TypeVar("Task")

# Enough to hide the latency of a remote store.
_TASKS_AHEAD = 12
_SHORTEST_RUN_BYTES = 64 << 10
# Several tasks are fetched ahead, and must still be in the cache when their turn comes.
_LONGEST_RUN_BYTES = 256 << 20


def fetched(tasks: Iterable[Task], fetch_for: Callable[[Task], None]) -> Iterator[Task]:
    """`tasks`, each of which was given to `fetch_for` some time before."""
    if parallel.is_worker():  # all of its own task was fetched before it was handed over
        yield from tasks
        return
    waiting: deque[Task] = deque()
    for task in tasks:
        fetch_for(task)
        waiting.append(task)
        if len(waiting) > _TASKS_AHEAD:
            yield waiting.popleft()
    yield from waiting


def fetch(tensors: Iterable[Tensor], boxes: Sequence[Box] = ()) -> None:
    """The whole of each tensor, or a run of its boxes; but not the gaps of a slice."""
    for tensor in tensors:
        if tensor.storage.address is None:
            ends = [tensor.layout.window(box) for box in (*boxes[:1], *boxes[-1:])] or [
                tensor.layout
            ]
            start, stop = min(end.span.start for end in ends), max(end.span.stop for end in ends)
            size = tensor.dtype.itemsize
            if _SHORTEST_RUN_BYTES // size <= stop - start <= 2 * (len(boxes) or 1) * ends[0].size:
                tensor.storage.prefetch(
                    start * size, min(stop * size, start * size + _LONGEST_RUN_BYTES)
                )
