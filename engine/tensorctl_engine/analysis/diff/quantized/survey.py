"""One pass over a quantised tensor and its original, in which each block is decoded once.

The pair is judged in the rows and blocks of the encoding, whatever view of it is compared.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.diff.quantized.compared import Compared, flagged
from tensorctl_engine.analysis.diff.quantized.faults import Faults, Judged, judge_patch
from tensorctl_engine.analysis.diff.quantized.fit import Fit
from tensorctl_engine.analysis.diff.quantized.limits import Limits
from tensorctl_engine.backends.host.distances import same_bits
from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.host.numerics import for_widening, widen
from tensorctl_engine.backends.host.rearrange import packed
from tensorctl_engine.backends.host.rows import Region
from tensorctl_engine.backends.host.tally import tally_rows
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.dtypes import FLOAT32, FLOAT64
from tensorctl_engine.core.layout import Box, Layout
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.storage import view_of
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.formats.encodings.encoding import Patch
from tensorctl_engine.formats.encodings.storage import patch_around, patch_boxes
from tensorctl_engine.runtime.parallel import ANALYSIS_THREADS
from tensorctl_engine.runtime.sweep import Blocks, sweep

# A block needs about ten arrays of its size, and four threads must fit the memory budget.
_BLOCK_ELEMENTS = 1 << 18
# For blocks that are widened already. With two dtypes it counts no ulps, which mean nothing here.
_MEASURE = Judge((FLOAT32, FLOAT64))

# Is given, on any thread, the positions in C order of some elements that are at fault.
Watch = Callable[[Array], None]


class Found(NamedTuple):
    fit: Fit = Fit()  # of the pairs that are finite
    faults: Faults | None = None
    all_finite: bool = True
    # These two only where the survey measures.
    tally: Tally = Tally()
    largest_scale: float = 0.0

    def merged(self, other: Found) -> Found:
        faults = self.faults or other.faults
        if self.faults and other.faults:
            faults = self.faults.merged(other.faults)
        return Found(
            self.fit.merged(other.fit),
            faults,
            self.all_finite and other.all_finite,
            self.tally.merged(other.tally),
            max(self.largest_scale, other.largest_scale),
        )


class _Undecided(NamedTuple):
    """What a patch adds to the tests that span patches."""

    rows: slice
    columns: slice
    peaks: Array | None
    column_sums: Array | None


class Survey:
    def __init__(
        self,
        quantized: Tensor,
        original: Tensor,
        side: Side,
        limits: Limits | None,
        *,
        measures: bool = True,
        watch: Watch | None = None,
    ) -> None:
        """`side` is that of `quantized`. Without `limits`, only equal values pass.

        One that `measures` tallies the distances. Any other stops at the first fault.
        """
        self._quantized, self._original, self._side = quantized, original, side
        self._encoding = quantized.storage.encoding
        self._limits, self._measures, self._watch = limits, measures, watch
        # Of each wide group, and of each column, where the limits test them.
        self.peaks: Array | None = None
        self.column_sums: Array | None = None

    def run(self) -> Found:
        total = Found()
        for found, undecided in sweep(
            [for_widening(self._original)],
            self._visit_blocks,
            label="comparing",
            elements=_BLOCK_ELEMENTS,
            max_threads=ANALYSIS_THREADS,
            guides=[self._quantized],
        ):
            total = total.merged(found)
            if total.faults and not self._measures:
                break
            for each in undecided:
                self._gather(each)
        return total

    def _gather(self, part: _Undecided) -> None:
        encoding = self._encoding
        if part.peaks is not None:
            height, width = encoding.group
            if self.peaks is None:
                shape = -(-encoding.rows // height), -(-encoding.columns // width)
                self.peaks = np.zeros(shape, np.float32)
            rows, columns = part.peaks.shape
            known = self.peaks[part.rows.start // height :, part.columns.start // width :]
            np.maximum(known[:rows, :columns], part.peaks, out=known[:rows, :columns])
        if part.column_sums is not None:
            if self.column_sums is None:
                self.column_sums = np.zeros((len(part.column_sums), encoding.columns))
            self.column_sums[:, part.columns] += part.column_sums

    def _visit_blocks(self, blocks: Blocks, workspace: Workspace) -> tuple[Found, list[_Undecided]]:
        total, undecided = Found(), []
        for block, (stored,) in blocks:
            for box in patch_boxes(self._encoding, self._quantized.layout, block):
                within = [
                    slice(cut.start - whole.start, cut.stop - whole.start)
                    for cut, whole in zip(box, block, strict=True)
                ]
                part = np.asarray(stored[tuple(within)])
                with workspace, np.errstate(all="ignore"):
                    found, rest = self._visit(box, part, total.tally, workspace)
                total = total.merged(found)
                undecided.append(rest)
            if total.faults and not self._measures:
                break
        return total, undecided

    def _visit(
        self, box: Box, stored: Array, so_far: Tally, workspace: Workspace
    ) -> tuple[Found, _Undecided]:
        """`stored` is that box of the original."""
        order = self._quantized.layout.memory_order
        patch, inside = patch_around(self._encoding, self._quantized.layout.window(box), workspace)
        inside = inside.permuted(order)
        widened = widen(packed(stored, workspace, order), self._original.dtype, workspace)
        pair = _beside(patch, inside, widened.astype(np.float32, copy=False), workspace)
        fit, clashes, judged_pair = _fit(pair), None, pair
        if not math.isfinite(fit.lost + fit.held):
            judged_pair, clashes = _without_nonfinite(pair)
            fit = _fit(judged_pair, np.float64)
        with workspace:
            judged = self._judged(judged_pair, workspace)
        flags = judged.flags
        if clashes is not None and clashes.any():
            flags = clashes if flags is None else flags | clashes
        found = Found(fit, None if flags is None else Faults.of(pair, flags), clashes is None)
        if self._measures:
            region = Region(box, order)
            found = found._replace(
                tally=self._tally(patch, inside, widened, flags, region, so_far, workspace),
                largest_scale=_largest_scale(patch),
            )
        return found, _Undecided(patch.rows, patch.columns, judged.peaks, judged.column_sums)

    def _judged(self, pair: Compared, workspace: Workspace) -> Judged:
        if self._limits is not None:
            return judge_patch(pair, self._encoding, self._limits, workspace)
        return Judged(pair.error != 0 if pair.error.any() else None)

    def _tally(
        self,
        patch: Patch,
        inside: Layout,
        original: Array,
        flags: Array | None,
        region: Region,
        so_far: Tally,
        workspace: Workspace,
    ) -> Tally:
        """Of the part of the patch that is `inside` the view, in the view's own positions."""
        in_view = workspace.take((1, inside.size), np.bool_)
        if flags is None:
            in_view.fill(False)
        else:
            in_view.reshape(inside.shape)[...] = view_of(flags, inside, flags.dtype)
        if flags is not None and self._watch:
            window = Layout.dense(self._quantized.shape).window(region.box).permuted(region.order)
            for wrong in flagged(in_view):
                index = np.unravel_index(wrong, window.shape)
                self._watch(window.offset + np.dot(window.strides, index))
        decoded = packed(view_of(patch.values, inside, patch.values.dtype), workspace)
        actual, expected = self._side.paired(decoded.reshape(1, -1), original.reshape(1, -1))
        (found,) = tally_rows(actual, expected, _MEASURE, region, workspace, so_far, flags=in_view)
        if not found.max_abs and self._original.dtype == FLOAT32:
            return found._replace(identical=same_bits(actual, expected, workspace))
        return found


def _beside(patch: Patch, inside: Layout, original: Array, workspace: Workspace) -> Compared:
    """`original` is of the part of the patch that is `inside` the view."""
    shape, known = patch.values.shape, None
    if inside.contiguous and inside.size == patch.values.size:
        whole = original.reshape(shape)
    else:  # whatever of the patch is outside the view is taken to be right
        whole, known = workspace.take(shape, np.float32), np.zeros(shape, np.bool_)
        whole[...] = patch.values
        view_of(whole, inside, whole.dtype)[...] = original
        view_of(known, inside, known.dtype)[...] = True
    error = np.subtract(patch.values, whole, out=workspace.take(shape, np.float32))
    if known is not None:
        error[~known] = 0
    return Compared(patch, whole, error, known)


def _fit(pair: Compared, dtype: type[np.floating] = np.float32) -> Fit:
    error, original = pair.error, pair.original
    if pair.known is not None:
        error, original = error[pair.known], original[pair.known]
    return Fit.of(error.astype(dtype, copy=False), original.astype(dtype, copy=False))


def _without_nonfinite(pair: Compared) -> tuple[Compared, Array]:
    """The pair that knows only its finite values, and flags for the others that are not alike."""
    values, finite = pair.patch.values, np.isfinite(pair.error)
    clashes = ~finite & (values != pair.original) & ~(np.isnan(values) & np.isnan(pair.original))
    original, error = np.where(finite, pair.original, 0), np.where(finite, pair.error, 0)
    known = finite if pair.known is None else finite & pair.known
    return Compared(pair.patch, original, error, known), clashes


def _largest_scale(patch: Patch) -> float:
    return float(np.fmax.reduce(np.abs(patch.grid.scale), None)) if patch.grid else 0.0
