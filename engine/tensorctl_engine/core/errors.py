"""The errors that the engine raises on purpose. Each message gives the cause and the fix."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

_spellings: list[Callable[[str], str]] = ["`{}`".format]


def option(name: str) -> str:
    """How a message refers to the parameter `name`."""
    return _spellings[-1](name)


@contextmanager
def options_spelled(spell: Callable[[str], str]) -> Iterator[None]:
    """For a front end whose users know the parameters under other names."""
    _spellings.append(spell)
    try:
        yield
    finally:
        _spellings.pop()


class TensorctlError(Exception):
    """The base of every deliberate error. `kind` names it in JSON output."""

    kind = "error"


class UsageError(TensorctlError, ValueError):
    """An argument that makes no sense, or a request that has no answer."""

    kind = "usage"


class FileError(TensorctlError):
    """A file that is missing, damaged, of no known format, or cannot be written."""

    kind = "file"


class PlaceUnavailableError(TensorctlError):
    """A place that cannot be allocated on."""

    kind = "place"

    def __init__(self, message: str, *, hardware_missing: bool = True) -> None:
        super().__init__(message)
        # False where the machine has a driver and the fault is in the software around it.
        self.hardware_missing = hardware_missing


class LimitError(TensorctlError):
    """Input past one of the documented limits."""

    kind = "limit"


class OutOfMemoryError(TensorctlError, MemoryError):
    """An allocation larger than the memory that is free on its place."""

    kind = "memory"


class WorkerError(TensorctlError):
    """A worker process that was killed from outside."""

    kind = "worker"


class CopyRefusedError(TensorctlError):
    """A strict copy into a destination that it cannot fill correctly."""

    kind = "refused"


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else the choices."""
    import difflib

    choices = list(known)
    if nearest := difflib.get_close_matches(word[:200], choices[:5000], n=1):
        return f"did you mean '{nearest[0]}'?"
    return "choose from " + ", ".join(choices[:20]) + (", ..." if len(choices) > 20 else "")


def choose(word: str, known: Iterable[str], what: str) -> str:
    """The member of `known` that `word` spells, in any letter case."""
    choices = list(known)
    cleaned = word.strip().lower()
    for spelling in (cleaned, cleaned.replace("_", "-")):
        if spelling in choices:
            return spelling
    raise UsageError(f"unknown {what} '{word}'; {suggestion(cleaned, choices)}")
