"""How many cores and how much memory this process may use, container limits included."""

from __future__ import annotations

import math
import os
from functools import cache

from tensorctl_engine.core.errors import UsageError


def _cgroup(name: str) -> list[str]:
    try:
        with open(f"/sys/fs/cgroup/{name}", encoding="ascii") as limits:
            return limits.read().split()
    except OSError:
        return ["max"]


def jobs() -> int:
    """How many workers to use: what TENSORCTL_JOBS says, or else one for each core."""
    text = os.environ.get("TENSORCTL_JOBS", "").strip()
    if not text:
        return usable_cores()
    if not text.isdecimal() or not int(text):
        raise UsageError(f"TENSORCTL_JOBS is a number of workers, such as 8; got '{text}'")
    return int(text)


@cache
def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _cgroup("cpu.max")
    if quota[0] == "max":
        return cores or 1
    return min(cores or 1, math.ceil(int(quota[0]) / int(quota[1])))


def host_memory() -> tuple[int, int]:
    """Free and total bytes."""
    try:
        import psutil
    except ModuleNotFoundError:  # a bare source tree, as on a GPU machine that can install nothing
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return total, total
    memory = psutil.virtual_memory()
    limit = _cgroup("memory.max")[0]
    if limit == "max":
        return memory.available, memory.total
    # A container's own usage figure counts its page cache, which would give way.
    left = int(limit) - psutil.Process().memory_info().rss
    return min(memory.available, left), min(memory.total, int(limit))
