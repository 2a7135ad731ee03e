"""A progress bar on standard error, for work that turns out to be long."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorctl_engine.runtime import progress

_QUIET_SECONDS = 0.5


def show_progress() -> None:
    progress.listener.set(_bar)


@contextmanager
def _bar(label: str, total: int, unit: str) -> Iterator[progress.Advance]:
    started, done = time.monotonic(), 0
    lock = threading.Lock()
    bar: Any = None

    def advance(amount: int) -> None:
        nonlocal bar, done
        with lock:
            done += amount
            if bar is not None:
                bar.update(amount)
            elif time.monotonic() - started > _QUIET_SECONDS:
                # Imported late, because it takes longer than a short command does.
                from tqdm import tqdm

                scaled = unit == "B"
                bar = tqdm(
                    desc=label, total=total, initial=done, unit=unit, unit_scale=scaled, leave=False
                )

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()
