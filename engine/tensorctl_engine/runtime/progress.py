"""How long work tells a listener, such as a progress bar, how far it has come."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]
Listener = Callable[[str, int, str], AbstractContextManager[Advance]]

listener: ContextVar[Listener | None] = ContextVar("progress_listener", default=None)


@contextmanager
def task(label: str, total: int, unit: str = "B") -> Iterator[Advance]:
    """Yield a function to call, from any thread, with each amount done. Inner tasks are silent."""
    start = listener.get()
    if start is None:
        yield lambda amount: None
        return
    token = listener.set(None)
    try:
        with start(label, total, unit) as advance:
            yield advance
    finally:
        listener.reset(token)


@contextmanager
def part_of(advance: Advance, amount: int) -> Iterator[None]:
    """Let the tasks in the block move an outer task on, by `amount` in all."""
    left = amount

    def forward(done: int) -> None:
        nonlocal left
        step = min(done, left)
        left -= step
        advance(step)

    token = listener.set(lambda label, total, unit: nullcontext(forward))
    try:
        yield
    finally:
        listener.reset(token)
    forward(amount)
