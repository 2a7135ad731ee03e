"""The two sides of a comparison."""

from __future__ import annotations

from enum import IntEnum
from typing import TypeVar

Item = TypeVar("Item")


class Side(IntEnum):
    """Each is also the position of that side in a pair."""

    ACTUAL = 0
    EXPECTED = 1

    @property
    def other(self) -> Side:
        return Side.EXPECTED if self is Side.ACTUAL else Side.ACTUAL

    def paired(self, own: Item, other: Item) -> tuple[Item, Item]:
        """This side's item and the other's, as (ACTUAL's, EXPECTED's)."""
        return (own, other) if self is Side.ACTUAL else (other, own)


ACTUAL, EXPECTED = Side.ACTUAL, Side.EXPECTED
