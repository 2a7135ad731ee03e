"""A progress bar on standard error, for work that turns out to be long."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tensorctl_engine.runtime import progress


def show_progress() -> None:
    progress.listener.set(_bar)


@contextmanager
def _bar(label: str, total: int, unit: str) -> Iterator[progress.Advance]:
    from tqdm import tqdm  # only a terminal has a use for it

    tqdm.monitor_interval = 0  # its thread would keep the engine from forking
    lock = threading.Lock()
    scaled = unit == "B"
    with tqdm(desc=label, total=total, unit=unit, unit_scale=scaled, leave=False, delay=0.5) as bar:

        def advance(amount: int) -> None:
            with lock:
                bar.update(amount)

        yield advance
