"""The verdict on a quantised tensor: is its error what its encoding explains?

The pair is judged in the rows and blocks of the encoding, whatever view of it is compared.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from math import prod
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.diff.explain.quantized import (
    Faults,
    blame_faults,
    blame_scale,
    blame_whole,
    unbounded,
)
from tensorctl_engine.analysis.diff.verdict import Comparison, Verdict, Why, WhyKind
from tensorctl_engine.analysis.rules.views import ReshapedStorage, reshaped
from tensorctl_engine.backends.host.distances import same_bits
from tensorctl_engine.backends.host.judge import ACTUAL, EXPECTED, Judge
from tensorctl_engine.backends.host.numerics import for_widening, widen
from tensorctl_engine.backends.host.rearrange import packed
from tensorctl_engine.backends.host.rows import Region
from tensorctl_engine.backends.host.tally import tally, tally_rows
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.blocks import block_shape, boxes
from tensorctl_engine.core.dtypes import FLOAT32, FLOAT64
from tensorctl_engine.core.layout import Box, Index, Layout, inverse, ravel, unravel
from tensorctl_engine.core.storage import view_of
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.tolerance import Tolerance
from tensorctl_engine.core.workspace import Array, Workspace, borrowed_workspace
from tensorctl_engine.formats.encodings import promises
from tensorctl_engine.formats.encodings.encoding import Encoding, FloatLevels
from tensorctl_engine.formats.encodings.storage import DecodingStorage, encoding_of
from tensorctl_engine.runtime import parallel, progress
from tensorctl_engine.runtime.read_ahead import fetch, fetched
from tensorctl_engine.runtime.sweep import TASK_ELEMENTS

# A block needs about ten arrays of its size, and four threads must fit the memory budget.
_BLOCK_ELEMENTS = 5 << 16
# For blocks that are widened already. With two dtypes it counts no ulps, which mean nothing here.
_MEASURE = Judge((FLOAT32, FLOAT64))

# Is given, on any thread, the positions in C order of some elements that are at fault.
Watch = Callable[[Array], None]


def is_quantized(actual: Tensor, expected: Tensor) -> bool:
    """Whether one side is quantised, and the other could be its original."""
    floats = actual.dtype.kind == expected.dtype.kind == "float"
    return floats and actual.size > 0 and bool(_encoding(actual) or _encoding(expected))


def compare_quantized(actual: Tensor, expected: Tensor, watch: Watch | None = None) -> Comparison:
    """For a pair of one shape. Where both are quantised, the finer stands for the original."""
    pair = actual, expected
    side = min((ACTUAL, EXPECTED), key=lambda side: _bits_per_element(pair[side]))
    if isinstance(storage := pair[side].storage, ReshapedStorage):
        return _compare_unshaped(pair, side, storage.inner, watch)
    # A tensor that is quantised about as coarsely is no original, so only equal values pass.
    peers = _bits_per_element(pair[1 - side]) < _bits_per_element(pair[side]) + 1
    survey = _Survey(pair, side, peers=peers, watch=watch)
    found = survey.run()
    tallied, encoding = found.tally, survey.encoding
    if tallied.mismatches:
        why = blame_faults(encoding, found.faults, tallied, side)
    elif why := blame_whole(encoding, tallied, side) or survey.blame_wide_groups():
        # No element is at fault by itself, so all that differ are.
        tallied = tally(actual, expected, survey.judge)
    if not tallied.mismatches:
        verdict = Verdict.ROUNDED if encoding.calibrated else Verdict.QUANTIZED
        verdict = Verdict.IDENTICAL if tallied.identical else verdict
        return Comparison(verdict, tallied.actual_finite, survey.judge, tallied)
    if _encoding(pair[1 - side]) and why and why.kind == WhyKind.ENCODING:
        why = unbounded("both sides are quantised, so neither is the other's original")
    lenient = survey.judge._replace(tolerance=_noise_tolerance(encoding, found, side))
    return Comparison(Verdict.DIFFERENT, tallied.actual_finite, lenient, tallied, why)


def noise_judge(actual: Tensor, expected: Tensor) -> Judge:
    """For a quantised pair of two shapes: a judge that allows about what the encoding does."""
    tensor = min(actual, expected, key=_bits_per_element)
    while isinstance(tensor.storage, ReshapedStorage):
        tensor = tensor.storage.inner
    survey = _Survey((tensor, tensor), ACTUAL)
    tolerance = _noise_tolerance(survey.encoding, survey.run(), ACTUAL)
    return Judge((actual.dtype, expected.dtype), tolerance)


def _encoding(tensor: Tensor) -> Encoding | None:
    storage = tensor.storage
    if isinstance(storage, ReshapedStorage):
        whole = Layout.dense(tensor.shape, tensor.layout.memory_order)
        is_whole = tensor.nbytes == storage.nbytes and all(
            length == 1 or mine == dense
            for length, mine, dense in zip(tensor.shape, tensor.strides, whole.strides, strict=True)
        )
        return _encoding(storage.inner) if is_whole else None
    return encoding_of(tensor)


def _bits_per_element(tensor: Tensor) -> float:
    encoding = _encoding(tensor)
    return 8 * encoding.stored_bytes / prod(encoding.shape) if encoding else math.inf


def _compare_unshaped(
    pair: tuple[Tensor, Tensor], side: int, inner: Tensor, watch: Watch | None
) -> Comparison:
    """Rearrange the original instead of the quantised side, and then the positions back."""
    order = pair[side].layout.memory_order
    original = pair[1 - side].permuted(order)
    sides = inner, reshaped(original, inner.shape)

    def watch_inner(positions: Array) -> None:
        arranged = np.unravel_index(positions, original.shape)
        index = [arranged[axis] for axis in inverse(order)]
        assert watch is not None
        watch(np.ravel_multi_index(index, pair[side].shape))

    result = compare_quantized(sides[side], sides[1 - side], watch and watch_inner)
    assert result.tally is not None

    def back(index: Index) -> Index:
        arranged = unravel(ravel(index, inner.shape), original.shape)
        return tuple([arranged[axis] for axis in inverse(order)])

    found = result.tally
    return result._replace(
        tally=found._replace(
            max_abs_at=found.max_abs_at and back(found.max_abs_at),
            first_at=found.first_at and back(found.first_at),
            confined_to=(None,) * len(order) * bool(found.mismatches),
            worst=tuple([each._replace(at=back(each.at)) for each in found.worst]),
        )
    )


class _Found(NamedTuple):
    tally: Tally = Tally()
    faults: Faults | None = None
    step: float = 0.0  # the largest scale

    def merged(self, other: _Found) -> _Found:
        faults = self.faults or other.faults
        if self.faults and other.faults:
            faults = self.faults.merged(other.faults)
        return _Found(self.tally.merged(other.tally), faults, max(self.step, other.step))


class _Survey:
    """One pass over a pair, in which each block is decoded once."""

    def __init__(
        self,
        pair: tuple[Tensor, Tensor],
        side: int,
        *,
        peers: bool = False,
        watch: Watch | None = None,
    ) -> None:
        self.quantized, self.original, self.side = pair[side], pair[1 - side], side
        assert isinstance(self.quantized.storage, DecodingStorage)
        self.storage = self.quantized.storage
        self.encoding = encoding = self.storage.encoding
        self.judge = Judge((pair[ACTUAL].dtype, pair[EXPECTED].dtype))
        self.peers, self.watch = peers, watch
        # Of each group that no one patch need hold whole: see `promises.breaches`.
        self.peaks = None
        height, width = encoding.group
        if encoding.rounding and encoding.has_wide_groups:
            self.peaks = np.zeros((-(-encoding.rows // height), -(-encoding.columns // width)), "f")

    def run(self) -> _Found:
        tensors = self.quantized, self.original
        streams = [tensor for tensor in tensors if tensor.storage.sequential]
        layouts = [tensor.layout for tensor in streams or tensors]
        block = block_shape(layouts, _BLOCK_ELEMENTS)
        cuts = boxes(self.quantized.shape, block, layouts[0].memory_order)
        tasks = parallel.batched(cuts, TASK_ELEMENTS // _BLOCK_ELEMENTS)
        total = _Found()
        itemsize = sum(tensor.dtype.itemsize for tensor in tensors)
        with progress.task("comparing", self.quantized.size * itemsize) as advance:

            def run_task(task: list[Box]) -> tuple[_Found, list[tuple[Box, Array]]]:
                found = _Found()
                peaks: list[tuple[Box, Array]] = []
                patches = (self.storage.patch_boxes(self.quantized.layout, box) for box in task)
                for box in chain.from_iterable(patches):
                    with borrowed_workspace() as workspace, np.errstate(all="ignore"):
                        found = found.merged(self._visit(box, found.tally, peaks, workspace))
                    advance(self.quantized.layout.window(box).size * itemsize)
                return found, peaks

            threads = 1 if streams else parallel.ANALYSIS_THREADS
            for found, peaks in parallel.imap(
                run_task, fetched(tasks, partial(fetch, tensors)), threads
            ):
                total = total.merged(found)
                for groups, some in peaks:
                    assert self.peaks is not None
                    np.maximum(self.peaks[groups], some, out=self.peaks[groups])
        return total

    def _visit(
        self, box: Box, so_far: Tally, peaks: list[tuple[Box, Array]], workspace: Workspace
    ) -> _Found:
        layout = self.quantized.layout
        order = layout.memory_order
        patch, inside = self.storage.patch(layout.window(box), workspace)
        stored = packed(for_widening(self.original).read(box, workspace), workspace, order)
        widened = widen(stored, self.original.dtype, workspace)
        wide = widened.astype(np.float32, copy=False)
        inside = inside.permuted(order)
        if inside.contiguous and inside.size == patch.values.size:
            original = wide.reshape(patch.values.shape)
        else:  # whatever of the patch is outside the view is taken to be right
            original = workspace.take(patch.values.shape, np.float32)
            original[...] = patch.values
            view_of(original, inside, original.dtype)[...] = wide
        dtype = None if self.peers else self.original.dtype
        with workspace:
            flags, some = promises.breaches(self.encoding, patch, original, dtype, workspace)
        if some is not None:
            starts = patch.rows.start, patch.columns.start
            cuts = zip(starts, self.encoding.group, some.shape, strict=True)
            peaks.append((tuple([slice(at // n, at // n + count) for at, n, count in cuts]), some))
        faults, in_view = None, workspace.take((1, inside.size), np.bool_)
        if flags is None:
            in_view.fill(False)
        else:
            faults = Faults.of(patch, original, flags)
            in_view.reshape(inside.shape)[...] = view_of(flags, inside, flags.dtype)
            if self.watch:
                window = Layout.dense(layout.shape).window(box).permuted(order)
                for wrong in promises.flagged(in_view):
                    index = np.unravel_index(wrong, window.shape)
                    self.watch(window.offset + np.dot(window.strides, index))
        decoded = packed(view_of(patch.values, inside, patch.values.dtype), workspace)
        rows = decoded.reshape(1, -1), widened.reshape(1, -1)
        actual, expected = rows[self.side], rows[1 - self.side]
        region = Region(box, order)
        (found,) = tally_rows(actual, expected, _MEASURE, region, workspace, so_far, flags=in_view)
        if not found.max_abs and self.original.dtype == FLOAT32:
            found = found._replace(identical=same_bits(actual, expected, workspace))
        scales = patch.grid.scale if patch.grid else np.zeros(1)
        step = max(np.fmax.reduce(scales, None), -np.fmin.reduce(scales, None))
        return _Found(found, faults, float(step))

    def blame_wide_groups(self) -> Why | None:
        """Any error is within half a step if the scale is large enough, so that is judged too."""
        if self.peaks is None or self.encoding.rounding is None:
            return None
        least = self.encoding.rounding.least_peak
        coarse = (self.peaks > 0) & (self.peaks < least)
        if coarse.any() and self.quantized.nbytes != self.storage.nbytes:
            # The largest values of a group may lie outside the view.
            whole = self.quantized.view(Layout.dense(self.encoding.shape))
            (beyond := _Survey((whole, whole), ACTUAL)).run()
            coarse &= np.asarray(beyond.peaks) < least
        if not coarse.any():
            return None
        group = unravel(int(coarse.argmax()), coarse.shape)
        return blame_scale(self.encoding, group, float(self.peaks[group]))


def _noise_tolerance(encoding: Encoding, found: _Found, side: int) -> Tolerance:
    """About what the encoding does to each element, for the search for a cause."""
    spread = (found.tally.norms.actual, found.tally.norms.expected)[side]
    if not encoding.rounding:
        return Tolerance(encoding.usual_noise, 4 * encoding.usual_noise * spread)
    levels = encoding.rounding.levels
    if isinstance(levels, FloatLevels):
        return Tolerance(4 * levels.least_half_gap / levels.smallest_normal, found.step)
    return Tolerance(0.0, 4 * levels.least_half_gap * found.step)
