"""What the user chose to record."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple


class Choices(NamedTuple):
    steps: int = 1  # how many calls of each outermost module
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    gradients: bool = False
    ops: Sequence[str] = ()  # the modules whose operations are saved too
    first_step: int = 0
    rank: int | None = None  # None for the first on this machine

    def wants(self, *names: str) -> bool:
        """For one thing that goes by all of these names."""
        return (not self.only or matched(self.only, names)) and not matched(self.skip, names)


def matched(globs: Sequence[str], names: Sequence[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for glob in globs for name in names)
