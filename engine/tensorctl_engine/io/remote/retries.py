"""What a failed request means: try it again, or end with a message that names the cause."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import TypeVar

from tensorctl_engine.core.errors import FileError, UsageError
from tensorctl_engine.io.stores import AccessError, without_secrets

Result = TypeVar("Result")

MAX_ATTEMPTS = 5
MAX_STALLS = 2
FIRST_WAIT_SECONDS = 0.25
LONGEST_WAIT_SECONDS = 120
_STALL_SECONDS = 20.0
_WORTH_RETRYING = {408, 425, 429, 500, 502, 503, 504}


class AbsentError(AccessError):
    """The store has no such file."""


class StatusError(Exception):
    """A reply that is no success. `detail` is the store's own word for it."""

    def __init__(self, status: int, retry_after: str | None = None, detail: str = "") -> None:
        phrase = next((known.phrase for known in HTTPStatus if known == status), "")
        super().__init__(f"HTTP {status} {detail or phrase}".rstrip())
        self.status = status
        self.retry_after = retry_after


class TransferError(Exception):
    """A connection that failed, or a reply that broke off."""


class HopelessError(Exception):
    """A failure that would only come again. Its text says what to do."""


class Pace:
    """How one attempt at a request keeps from counting as stalled."""

    def __init__(self, deadline: asyncio.Timeout, stall: float, room: Future[None] | None) -> None:
        self._deadline = deadline
        self._stall = stall
        self._room = room

    def made_headway(self) -> None:
        self._deadline.reschedule(asyncio.get_running_loop().time() + self._stall)

    async def wait_for_room(self) -> None:
        """Until there is memory for the reply's body, which meanwhile waits at the server."""
        if self._room and not self._room.done():
            self._deadline.reschedule(None)
            await asyncio.shield(asyncio.wrap_future(self._room))
        self.made_headway()


def changed(name: str) -> FileError:
    return FileError(f"{name} changed while it was being read; try again")


def stall_seconds(at_least: float = 0) -> float:
    """How long a request may make no headway. `at_least` is what a store's own client allows."""
    if not (given := os.environ.get("TENSORCTL_STALL_SECONDS")):
        return max(_STALL_SECONDS, at_least)
    with suppress(ValueError):
        if 0 < float(given) < float("inf"):
            return float(given)
    raise UsageError(f"TENSORCTL_STALL_SECONDS is '{given}'; give a number above 0")


async def with_retries(
    request: Callable[[Pace], Awaitable[Result]],
    name: str,
    stall: float,
    advice: str,
    room: Future[None] | None = None,
) -> Result:
    """The result of `request`, for the file `name`. Any failure ends as a `FileError`.

    `stall` is in seconds. `advice` says how to get access. `room` is done once the body may be
    received. A library's own exception is never passed on: its text may have a signed URL in it.
    """
    attempts = stalls = 0
    while True:
        wait = FIRST_WAIT_SECONDS * 2**attempts
        attempts += 1
        try:
            async with asyncio.timeout(stall) as deadline:
                return await request(Pace(deadline, stall, room))
        except TimeoutError:
            stalls += 1
            cause = f"the server stalled for {stall:g} s (TENSORCTL_STALL_SECONDS allows more)"
        except TransferError as error:
            cause = without_secrets(str(error))
        except HopelessError as error:
            raise FileError(f"cannot read {name}: {without_secrets(str(error))}") from None
        except StatusError as error:
            if error.status not in _WORTH_RETRYING:
                raise _refusal(error, name, advice) from None
            cause = str(error)
            wait = max(wait, _seconds_until(error.retry_after))
        if wait > LONGEST_WAIT_SECONDS:
            raise FileError(f"cannot read {name}: {cause}; the server asks to wait {wait:,.0f} s")
        if attempts == MAX_ATTEMPTS or stalls == MAX_STALLS:
            raise FileError(f"cannot read {name}: {cause}; gave up after {attempts} tries")
        await asyncio.sleep(wait)


def _refusal(error: StatusError, name: str, advice: str) -> FileError:
    if error.status in (404, 410):
        return AbsentError(f"cannot read {name}: it is not there ({error}); check the URL")
    if error.status in (401, 403):
        return AccessError(f"cannot read {name}: access is refused ({error}); {advice}")
    return FileError(f"cannot read {name}: the server answers {error}")


def _seconds_until(retry_after: str | None) -> float:
    """Retry-After is a number of seconds or a date."""
    with suppress(ValueError):
        return float(retry_after or 0)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(retry_after or "").timestamp() - time.time()
    return 0
