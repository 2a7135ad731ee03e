"""The two sides of a comparison."""

from __future__ import annotations

from enum import IntEnum


class Side(IntEnum):
    """Each is also the position of that side in a pair."""

    ACTUAL = 0
    EXPECTED = 1

    @property
    def other(self) -> Side:
        return Side.EXPECTED if self is Side.ACTUAL else Side.ACTUAL
