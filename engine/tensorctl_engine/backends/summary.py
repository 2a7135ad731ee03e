"""What one pass over some elements finds, as a record that merges with another's."""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorctl_engine.core.layout import Index, earlier


class Summary(NamedTuple):
    """All but `nan`, `inf` and `first_nonfinite` cover the finite elements, or their moduli.

    A complex element is NaN if either part is, and a modulus too large for float64 counts as the
    largest float64. `total` and `squares` add up, in float64, `x * scale - center * scale` and its
    square. For integers `center` is one too, and is subtracted exactly.
    """

    finite: int = 0
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    low: float = math.inf  # an int where the elements are
    high: float = -math.inf
    total: float = 0.0
    squares: float = 0.0
    first_nonfinite: Index | None = None  # in C order

    def merged(self, other: Summary) -> Summary:
        return Summary(
            self.finite + other.finite,
            self.nan + other.nan,
            self.inf + other.inf,
            self.zeros + other.zeros,
            min(self.low, other.low),
            max(self.high, other.high),
            self.total + other.total,
            self.squares + other.squares,
            earlier(self.first_nonfinite, other.first_nonfinite),
        )
