"""What a right encoder may do to a tensor. Anything more is a fault."""

from __future__ import annotations

from typing import NamedTuple

from tensorctl_engine.core.dtypes import BFLOAT16
from tensorctl_engine.formats.encodings.levels import Levels

# The encoder may have seen the original as bfloat16, or what the original is a bfloat16 of.
BFLOAT16_ROUNDING = 2.0**-BFLOAT16.precision
# What float16 may add to or take from a number that it can hold only as a subnormal.
FLOAT16_UNDERFLOW = 2.0**-25


class Rounding(NamedTuple):
    """Each value is the level nearest to its original."""

    levels: Levels
    # How far past the last level, in units of the scale, an original may lie and be clipped.
    # None where the encoder searches for the best scale, which may clip by any amount.
    overshoot: float | None
    # The error of the encoder's own arithmetic and of the stored scale, relative to the value.
    slack: float
    # The least that the largest original under one scale can be, in units of that scale.
    least_peak: float = 0.0
    # Originals no larger than this would need a scale that underflows, so any scale suits them.
    negligible: float = 0.0
    # The encoder makes no scale smaller, however small the values are.
    smallest_scale: float = 0.0
    # What storing a scale may add to it or take from it, where that is subnormal.
    scale_error: float = 0.0
    # Whether its scales are powers of two, which cannot be fitted to the values.
    binary_scales: bool = False


class Noise(NamedTuple):
    """The most that the encoder loses, as rel_l2."""

    tensor: float
    row: float
    block: float
    # Where it does not round to nearest: the range of the least-squares factor from the originals
    # to their values, less `lean` times the squared sine of the angle between them.
    slope: tuple[float, float] | None = None
    lean: float = 0.0


class ColumnLimits(NamedTuple):
    """Each is a range."""

    gain: tuple[float, float]  # from a column's original magnitudes to those of its values
    median_slope: tuple[float, float]  # of the least-squares factors of all the columns


class Limits(NamedTuple):
    rounding: Rounding | None = None
    noise: Noise | None = None
    # Whether the values of a block keep the order of their originals.
    keeps_order: bool = False
    # The most signs that change among each eight values, where that is bounded.
    sign_changes: int | None = None
    columns: ColumnLimits | None = None
    # The least that a row's magnitudes add up to, as a share of those of its originals.
    least_row_gain: float | None = None
    # An error that any element may have, as scales are stored in a type that underflows.
    floor: float = 0.0
    # The most rel_l2 of the whole, with no allowance for `floor`: an overall scale prevents that.
    most_lost: float | None = None

    @property
    def is_calibrated(self) -> bool:
        """Whether the codes were chosen to suit some inputs, so that nothing bounds their error."""
        return not (self.rounding or self.noise)

    @property
    def tests_each_value(self) -> bool:
        """Without such a test, a fine-tune passes for the original."""
        return bool(self.rounding) or self.keeps_order or self.sign_changes is not None

    @property
    def usual_noise(self) -> float:
        """A generous rel_l2, which guides the search for a cause and decides no verdict."""
        return self.noise.tensor if self.noise else 0.2
