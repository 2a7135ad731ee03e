"""Holding one decoded patch to the limits of its encoder."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.diff.quantized.columns import column_sums
from tensorctl_engine.analysis.diff.quantized.compared import Compared
from tensorctl_engine.analysis.diff.quantized.limits import (
    BFLOAT16_ROUNDING,
    FLOAT16_UNDERFLOW,
    Limits,
)
from tensorctl_engine.analysis.diff.quantized.nearest import misrounded
from tensorctl_engine.analysis.diff.quantized.noise import too_faint, too_noisy
from tensorctl_engine.analysis.diff.quantized.order import out_of_order, wrong_signs
from tensorctl_engine.analysis.diff.quantized.peaks import are_too_low, peaks_of
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.formats.encodings.encoding import Encoding


class Judged(NamedTuple):
    flags: Array | None  # for the values that are at fault, or None if none is
    # What no one patch can decide: the peaks of wide groups, and the sums of columns.
    peaks: Array | None = None
    column_sums: Array | None = None


def judge_patch(pair: Compared, encoding: Encoding, limits: Limits, workspace: Workspace) -> Judged:
    """The values that `pair` knows must be finite on both sides."""
    flags: Array = np.zeros(pair.error.shape, np.bool_)

    def flag_blocks(blocks: Array) -> None:
        if blocks.any():
            spread = blocks.repeat(encoding.alignment, axis=1)[:, : pair.error.shape[1]]
            np.logical_or(flags, spread & (pair.error != 0), out=flags)

    if limits.is_calibrated:  # only its own decoding passes, rounded to bfloat16 or float16
        rounding_error = 1.01 * BFLOAT16_ROUNDING * np.abs(pair.original) + 2 * FLOAT16_UNDERFLOW
        flags |= np.abs(pair.error) > rounding_error
    for positions in _wrong_values(pair, encoding, limits, workspace):
        flags.put(positions, True)
    if limits.noise:
        flag_blocks(too_noisy(pair, limits.noise, limits.floor, encoding.alignment))
    if limits.least_row_gain:
        # As in `too_noisy`, a row whose fault has been placed is not blamed as a whole.
        rows = too_faint(pair, limits.least_row_gain, limits.floor) & ~flags.any(axis=1)
        flags[rows] = pair.error[rows] != 0
    peaks = None
    if limits.rounding and limits.rounding.least_peak:
        peaks = peaks_of(pair, encoding.group, limits.rounding, workspace)
        if not encoding.has_wide_groups:
            flag_blocks(are_too_low(peaks, limits.rounding))
            peaks = None
    columns = column_sums(pair, limits.floor) if limits.columns else None
    return Judged(flags if flags.any() else None, peaks, columns)


def _wrong_values(
    pair: Compared, encoding: Encoding, limits: Limits, workspace: Workspace
) -> Iterator[Array]:
    if limits.rounding:
        yield from misrounded(pair, limits.rounding, limits.floor, encoding.alignment, workspace)
    if limits.keeps_order:
        yield from out_of_order(pair, workspace)
    if limits.sign_changes is not None:
        yield wrong_signs(pair, limits.sign_changes, workspace)


class Faults(NamedTuple):
    """The rectangle of the encoding's matrix that holds every fault, and sums over the faults."""

    rows: range
    columns: range
    decoded_squares: float
    original_squares: float
    products: float

    @classmethod
    def of(cls, pair: Compared, flags: Array) -> Faults:
        rows = np.flatnonzero(flags.any(axis=1)) + pair.patch.rows.start
        columns = np.flatnonzero(flags.any(axis=0)) + pair.patch.columns.start
        decoded, original = pair.patch.values[flags], pair.original[flags]
        return cls(
            range(rows[0], rows[-1] + 1),
            range(columns[0], columns[-1] + 1),
            float(decoded @ decoded),
            float(original @ original),
            float(decoded @ original),
        )

    def merged(self, other: Faults) -> Faults:
        return Faults(
            _spanning(self.rows, other.rows),
            _spanning(self.columns, other.columns),
            self.decoded_squares + other.decoded_squares,
            self.original_squares + other.original_squares,
            self.products + other.products,
        )


def _spanning(one: range, other: range) -> range:
    return range(min(one.start, other.start), max(one.stop, other.stop))
