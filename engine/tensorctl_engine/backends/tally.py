"""Where and how far two tensors differ, as records that merge from block to block."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tensorctl_engine.core.layout import Index, earlier
from tensorctl_engine.core.side import Side

WORST_KEPT = 3


class Mismatch(NamedTuple):
    at: Index
    actual: Any
    expected: Any
    distance: float  # infinite where NaN or infinity differ

    def value_on(self, side: Side) -> Any:
        return self.actual if side is Side.ACTUAL else self.expected


class Norms(NamedTuple):
    """Averages over the finite pairs. Unlike sums, they neither overflow nor underflow."""

    pairs: int = 0
    # These four are root mean squares. `flushed` is of the values that were rounded to zero.
    distance: float = 0.0
    actual: float = 0.0
    expected: float = 0.0
    flushed: float = 0.0
    cosine: float = 0.0
    mean_distance: float = 0.0
    mean_magnitude: float = 0.0  # of EXPECTED

    def merged(self, other: Norms) -> Norms:
        if not (self.pairs and other.pairs):
            return self if self.pairs else other
        pairs = self.pairs + other.pairs
        mine, theirs = self.pairs / pairs, other.pairs / pairs

        def root_mean_square(first: float, second: float) -> float:
            return math.hypot(first * mine**0.5, second * theirs**0.5)

        distance = root_mean_square(self.distance, other.distance)
        actual = root_mean_square(self.actual, other.actual)
        expected = root_mean_square(self.expected, other.expected)
        cosine = cosine_of_near(distance, actual, expected)
        if cosine is None:
            cosine = sum(
                share * part.cosine * (part.actual / actual) * (part.expected / expected)
                for share, part in ((mine, self), (theirs, other))
            )
        return Norms(
            pairs=pairs,
            distance=distance,
            actual=actual,
            expected=expected,
            flushed=root_mean_square(self.flushed, other.flushed),
            cosine=cosine,
            mean_distance=self.mean_distance * mine + other.mean_distance * theirs,
            mean_magnitude=self.mean_magnitude * mine + other.mean_magnitude * theirs,
        )


def cosine_of_near(distance: float, actual: float, expected: float) -> float | None:
    """From three norms, which is more precise than a dot product. None if they are far apart."""
    if not (actual and expected):
        return 0.0
    if not distance < expected / 2:
        return None
    apart, longer = distance / expected, actual / expected
    return 1 - max(0.0, apart**2 - (longer - 1) ** 2) / (2 * longer)


class Tally(NamedTuple):
    """The maxima cover the pairs in which both are finite. Positions are the first in C order."""

    identical: bool = True
    actual_finite: bool = True
    mismatches: int = 0
    clashes: int = 0  # the mismatches that involve NaN or infinity
    matched_nonfinite: int = 0
    rounded_to_zero: int = 0
    max_abs: float = 0
    max_abs_at: Index | None = None
    max_rel: float = 0.0
    max_ulp: int = 0
    norms: Norms = Norms()
    first_at: Index | None = None
    # For each axis, the one index that holds every mismatch, or None.
    confined_to: tuple[int | None, ...] = ()
    worst: tuple[Mismatch, ...] = ()

    @property
    def rel_l2(self) -> float | None:
        """‖actual - expected‖ / ‖expected‖, or None where no pair is finite."""
        norms = self.norms
        if not (norms.pairs and self.max_abs):
            return 0.0 if norms.pairs else None
        if not norms.expected:
            return math.inf
        if norms.distance == math.inf:
            longer = norms.actual / norms.expected
            return math.hypot(longer - 1, math.sqrt(2 * longer * max(0.0, 1 - norms.cosine)))
        return max(norms.distance / norms.expected, math.ulp(0))

    @property
    def cosine(self) -> float | None:
        """None where either side is all zeros."""
        norms = self.norms
        return min(max(norms.cosine, -1.0), 1.0) if norms.actual and norms.expected else None

    @property
    def mean_abs(self) -> float | None:
        return self.norms.mean_distance if self.norms.pairs else None

    def merged(self, other: Tally) -> Tally:
        farther = self if self.max_abs > other.max_abs else other
        max_abs_at = farther.max_abs_at
        if self.max_abs == other.max_abs:
            max_abs_at = earlier(self.max_abs_at, other.max_abs_at)
        confined_to = self.confined_to or other.confined_to
        if self.confined_to and other.confined_to:
            both = zip(self.confined_to, other.confined_to, strict=True)
            confined_to = tuple([mine if mine == theirs else None for mine, theirs in both])
        worst = sorted(self.worst + other.worst, key=lambda each: (-each.distance, each.at))
        return Tally(
            identical=self.identical and other.identical,
            actual_finite=self.actual_finite and other.actual_finite,
            mismatches=self.mismatches + other.mismatches,
            clashes=self.clashes + other.clashes,
            matched_nonfinite=self.matched_nonfinite + other.matched_nonfinite,
            rounded_to_zero=self.rounded_to_zero + other.rounded_to_zero,
            max_abs=farther.max_abs,
            max_abs_at=max_abs_at,
            max_rel=max(self.max_rel, other.max_rel),
            max_ulp=max(self.max_ulp, other.max_ulp),
            norms=self.norms.merged(other.norms),
            first_at=earlier(self.first_at, other.first_at),
            confined_to=confined_to,
            worst=tuple(worst[:WORST_KEPT]),
        )
