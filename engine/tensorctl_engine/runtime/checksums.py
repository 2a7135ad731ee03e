"""Letting checksums ride on the reads that a piece of work makes anyway."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deferred: ContextVar[dict[Callable[[], None], None] | None] = ContextVar("deferred", default=None)


@contextmanager
def checksums_deferred() -> Iterator[None]:
    """Check the checksums of what the block reads as it ends.

    Nothing computed in the block may be shown or kept before then. Outside such a block, a source
    is checked by a pass of its own before its first byte is given out.
    """
    checks: dict[Callable[[], None], None] = {}
    token = _deferred.set(checks)
    try:
        yield
    finally:
        _deferred.reset(token)
    for check in checks:
        check()


def defer(check: Callable[[], None]) -> bool:
    """Whether a `checksums_deferred` block will make this check."""
    if (checks := _deferred.get()) is not None:
        checks[check] = None
    return checks is not None
