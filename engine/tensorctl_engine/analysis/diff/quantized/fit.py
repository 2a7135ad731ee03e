"""The least-squares fit of a quantised tensor to its original, as sums that merge."""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorctl_engine.backends.host.norms import row_sums
from tensorctl_engine.core.workspace import Array


class Fit(NamedTuple):
    pairs: int = 0
    lost: float = 0.0  # the sum of the squared errors
    held: float = 0.0  # the sum of the squared originals
    gained: float = 0.0  # the sum of the errors times the originals

    @classmethod
    def of(cls, error: Array, original: Array) -> Fit:
        """For two C-ordered arrays of floats."""
        error, original = error.reshape(1, -1), original.reshape(1, -1)
        factors = (error, error), (original, original), (error, original)
        lost, held, gained = (float(row_sums(one, other)[0]) for one, other in factors)
        return cls(error.size, lost, held, gained)

    def merged(self, other: Fit) -> Fit:
        return Fit(
            self.pairs + other.pairs,
            self.lost + other.lost,
            self.held + other.held,
            self.gained + other.gained,
        )

    @property
    def distance(self) -> float:
        """The root mean square of the errors."""
        return math.sqrt(self.lost / (self.pairs or 1))

    @property
    def length(self) -> float:
        """The root mean square of the originals."""
        return math.sqrt(self.held / (self.pairs or 1))

    @property
    def slope(self) -> float:
        """The factor that takes the originals nearest to the values."""
        return 1 + self.gained / self.held if self.held else 0.0

    @property
    def squared_sine(self) -> float:
        """Of the angle between the two: the share of the values that no factor explains."""
        decoded = self.held + 2 * self.gained + self.lost
        if not (self.held and decoded > 0):
            return 1.0
        return min(max(self.lost - self.gained * self.gained / self.held, 0) / decoded, 1.0)
