"""A record of each allocation and each transfer between places."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tensorctl_engine.core.place import Place

Event = dict[str, Any]

_events: ContextVar[list[Event] | None] = ContextVar("trace_events", default=None)
_lock = threading.Lock()


@contextmanager
def recording() -> Iterator[list[Event]]:
    """Collect the events of the block. An inner recording hides its events from an outer one."""
    events: list[Event] = []
    token = _events.set(events)
    try:
        yield events
    finally:
        _events.reset(token)


def allocated(place: Place, nbytes: int) -> None:
    if (events := _events.get()) is not None:
        events.append({"event": "alloc", "place": place, "bytes": nbytes})


def transferred(source: Place, destination: Place, nbytes: int) -> None:
    """The chunks of one transfer add up to one event."""
    if (events := _events.get()) is None:
        return
    with _lock:
        if events and (events[-1].get("from"), events[-1].get("to")) == (source, destination):
            events[-1]["bytes"] += nbytes
        else:
            events.append({"event": "transfer", "from": source, "to": destination, "bytes": nbytes})
