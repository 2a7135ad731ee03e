"""Timing whole processes and calls, and setting ours beside a peer's."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

Row = dict[str, str]

# A child's peak memory starts at its parent's, so a small process stands in between.
_LAUNCHER = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
seconds = time.perf_counter() - started
print(f"\\n[{seconds}, {usage.ru_maxrss}, {os.waitstatus_to_exitcode(status)}]", file=sys.stderr)
"""
_RSS_PER_MIB = 1 << (20 if sys.platform == "darwin" else 10)
# A job is repeated until this much time is spent. One that takes less than twice that, runs twice.
_MAX_RUNS, _ENOUGH_SECONDS = 15, 1.0


class Timing(NamedTuple):
    seconds: float
    mebibytes: float = 0
    output: str = ""


def tensorctl(*arguments: object) -> list[object]:
    return [sys.executable, "-m", "tensorctl", *arguments]


def peer(name: str, *arguments: object) -> list[object]:
    return [sys.executable, Path(__file__).with_name("peers.py"), name, *arguments]


def _best(attempt: Callable[[], Timing], fewest: int = 1) -> Timing:
    runs = [attempt() for _ in range(fewest)]
    if fewest == 1 and runs[0].seconds < 2 * _ENOUGH_SECONDS:
        runs.append(attempt())
    while len(runs) < _MAX_RUNS and sum(run.seconds for run in runs) < _ENOUGH_SECONDS:
        runs.append(attempt())
    return min(runs)


def time_process(
    command: list[object],
    code: int = 0,
    writes: Path | None = None,
    before: Callable[[], None] | None = None,
    fewest: int = 1,
) -> Timing:
    """The fastest of a few runs, each of which must end with `code`.

    Ask for several where a job fills gigabytes. A virtual machine gives idle memory back to its
    host, and the first job to touch it again pays ten times over.
    """

    def attempt() -> Timing:
        if before:
            before()
        if writes:
            writes.unlink(missing_ok=True)
        launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
        done = subprocess.run(launch, capture_output=True, text=True, check=True)
        seconds, peak, status = json.loads(done.stderr.splitlines()[-1])
        if status != code:
            raise RuntimeError(f"{command} ended with {status}, not {code}: {done.stderr}")
        return Timing(seconds, peak / _RSS_PER_MIB, done.stdout)

    return _best(attempt, fewest)


def time_call(call: Callable[[], object]) -> Timing:
    def attempt() -> Timing:
        started = time.perf_counter()
        call()
        return Timing(time.perf_counter() - started)

    return _best(attempt)


def versus(job: str, ours: Timing, peers: Mapping[str, Timing]) -> Row:
    """Ours against the fastest of the peers whose answers were right."""
    name = min(peers, key=peers.__getitem__)
    row = {"job": job, "ours ms": f"{ours.seconds * 1000:.4g}", "peer": name}
    row["peer ms"] = f"{peers[name].seconds * 1000:.4g}"
    row["ratio"] = f"{peers[name].seconds / ours.seconds:.2f}"
    if ours.mebibytes:
        row["ours MiB"], row["peer MiB"] = f"{ours.mebibytes:.0f}", f"{peers[name].mebibytes:.0f}"
    print(*row.values(), sep="  ", file=sys.stderr, flush=True)
    return row


def with_mean(label: str, rows: Iterable[Row]) -> list[Row]:
    rows = list(rows)
    mean = statistics.geometric_mean(float(row["ratio"]) for row in rows)
    return [*rows, {"job": f"{label}: geometric mean", "ratio": f"{mean:.2f}"}]
