"""The error that each quantising node makes, measured within its own run."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.runs.noise import Error, Quantizing
from tensorctl_engine.analysis.runs.sides import Run, RunTensor
from tensorctl_engine.analysis.runs.values import flat_blocks, plain
from tensorctl_engine.core.tensor import Tensor

# The share of a tensor's norm that a sound quantiser may lose to clipping, and to rounding.
MOST_CLIPPED = 0.15
MOST_ROUNDED = 0.4
# Outliers excuse that much rounding. A range that is this many times too wide excuses less.
WASTED_RANGE = 16
MOST_ROUNDED_IN_VAIN = 0.1


class QuantizerError(NamedTuple):
    codes: RunTensor
    rounding: Error
    clipping: float  # the rel_l2 of cutting the values down to the range
    clipped_share: float  # of the elements
    highest: float  # the largest magnitude that the codes can stand for
    reached: float  # the largest magnitude of the values
    measured: bool  # False where the values before rounding are not known

    @property
    def too_coarse(self) -> bool:
        wasted = self.highest > WASTED_RANGE * self.reached
        return self.rounding.l2 > (MOST_ROUNDED_IN_VAIN if wasted else MOST_ROUNDED)

    @property
    def unsound(self) -> bool:
        return self.clipping > MOST_CLIPPED or self.too_coarse


def quantizer_errors(run: Run) -> list[QuantizerError]:
    """In order of execution. A node that computes on codes shows its rounding, but no clipping."""
    found = []
    for each in run.tensors:
        if each.facts.quantizer and each.values.size:
            source = run.source_of(each)
            quantizes = source and "QuantizeLinear" in (each.facts.made_by or "")
            found.append(error_of(each, source.values if source and quantizes else each.values))
    return found


def error_of(codes: RunTensor, real: Tensor) -> QuantizerError:
    """What the quantiser of `codes` does to the values `real`, whose order does not matter."""
    assert codes.facts.quantizer
    scale, zero_point = codes.facts.quantizer
    span = codes.saved.tensor.dtype.integer_range
    low, high = sorted(((span[0] - zero_point) * scale, (span[-1] - zero_point) * scale))
    totals, clipped, reached = np.zeros(5), 0, 0.0
    for block in flat_blocks(real):
        values = plain(block)
        if low == 0:  # quantising tools drop a ReLU, and let the range do its work
            values = np.maximum(values, 0)
        kept = np.clip(values, low, high)
        if real is codes.values:  # already rounded, so the error is taken to be uniform
            rounding = np.where(kept == 0, 0, abs(scale) / 12**0.5)
        else:
            rounding = np.abs(kept - np.round(kept / scale) * scale) if scale else kept
        cut = values - kept
        totals += (
            values @ values,
            np.abs(values).sum(),
            rounding @ rounding,
            rounding.sum(),
            cut @ cut,
        )
        clipped += int(np.count_nonzero(np.abs(cut) > abs(scale)))
        reached = max(reached, float(np.abs(values).max()))
    squares, magnitudes, rounding_squares, rounding_sum, cut_squares = totals.tolist()
    return QuantizerError(
        codes,
        rounding=Error(
            (rounding_squares / (squares or 1)) ** 0.5, rounding_sum / (magnitudes or 1)
        ),
        clipping=(cut_squares / (squares or 1)) ** 0.5,
        clipped_share=clipped / real.size,
        highest=max(-low, high),
        reached=reached,
        measured=real is not codes.values,
    )


def roundings(run: Run, errors: list[QuantizerError]) -> list[Quantizing]:
    """For each position in `run`, the rounding up to there of the sound ones among `errors`."""
    own = {each.codes: each.rounding for each in errors if not each.too_coarse}
    found, so_far = [], Quantizing()
    for each in run.tensors:
        if weights := each.facts.weight_rounding:
            so_far = so_far.plus(Error(weights, weights))
        if each.facts.input_levels and (source := run.source_of(each)) and source.inexact:
            so_far = so_far.plus(_dynamic_rounding(source.values, each.facts.input_levels))
        if each in own:
            so_far = so_far.plus(own[each])
        found.append(so_far)
    return found


def _dynamic_rounding(real: Tensor, levels: int) -> Error:
    """The error of a module's own quantiser, whose codes are never seen."""
    ends = [(each.min(), each.max()) for each in map(plain, flat_blocks(real)) if each.size]
    scale = float(np.ptp([(0.0, 0.0), *ends])) / (levels - 1)
    totals = np.zeros(4)
    for values in map(plain, flat_blocks(real)) if scale else ():
        rounding = np.abs(values - np.round(values / scale) * scale)
        totals += values @ values, np.abs(values).sum(), rounding @ rounding, rounding.sum()
    squares, magnitudes, rounding_squares, rounding_sum = totals.tolist()
    return Error((rounding_squares / (squares or 1)) ** 0.5, rounding_sum / (magnitudes or 1))
