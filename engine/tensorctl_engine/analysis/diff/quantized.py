"""The verdict on a quantised tensor: is its error what its encoding explains?

The pair is judged in the rows and blocks of the encoding, whatever view of it is compared.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from tensorctl_engine.analysis.diff.verdict import Comparison, Verdict, Why, WhyKind
from tensorctl_engine.analysis.rules.views import ReshapedStorage, reshaped
from tensorctl_engine.backends.host.distances import same_bits
from tensorctl_engine.backends.host.judge import ACTUAL, EXPECTED, Judge
from tensorctl_engine.backends.host.numerics import widen
from tensorctl_engine.backends.host.rearrange import packed
from tensorctl_engine.backends.host.tally import Region, tally, tally_rows
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.blocks import block_shape, boxes
from tensorctl_engine.core.dtypes import BFLOAT16, FLOAT32, FLOAT64
from tensorctl_engine.core.errors import option
from tensorctl_engine.core.layout import Box, Index, Layout, inverse, ravel, unravel
from tensorctl_engine.core.storage import view_of
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.tolerance import Tolerance
from tensorctl_engine.core.workspace import Array, Workspace, borrowed_workspace
from tensorctl_engine.formats.encodings import promises
from tensorctl_engine.formats.encodings.encoding import Encoding, Patch
from tensorctl_engine.formats.encodings.storage import DecodingStorage, encoding_of
from tensorctl_engine.runtime import parallel, progress
from tensorctl_engine.runtime.sweep import TASK_ELEMENTS

_BLOCK_ELEMENTS = 3 << 17
# For blocks that are widened already. Between two dtypes it counts no ulps, which mean nothing here.
_MEASURE = Judge((FLOAT32, FLOAT64))
# A model is often loaded as bfloat16 before it is quantised.
_BFLOAT16_ROUNDING = 2.0**-BFLOAT16.precision


def is_quantized(actual: Tensor, expected: Tensor) -> bool:
    """Whether one side is quantised, and the other could be its original."""
    floats = actual.dtype.kind == expected.dtype.kind == "float"
    return floats and actual.size > 0 and bool(_encoding(actual) or _encoding(expected))


def compare_quantized(actual: Tensor, expected: Tensor) -> Comparison:
    """For a pair of one shape. Where both are quantised, the finer stands for the original."""
    pair = actual, expected
    side = min((ACTUAL, EXPECTED), key=lambda side: _bits_per_element(pair[side]))
    if isinstance(storage := pair[side].storage, ReshapedStorage):
        return _compare_unshaped(pair, side, storage.inner)
    survey = _Survey(pair, side)
    found = survey.run()
    tallied, encoding = found.tally, survey.encoding
    why = None
    if tallied.mismatches:
        why = _blame(encoding, found, tallied, side)
    elif (tallied.rel_l2 or 0) > survey.slack or not encoding.noise:
        why = _blame_whole(encoding, tallied, side) or survey.blame_wide_groups()
        if why:  # no element is at fault by itself, so all that differ are
            tallied = tally(actual, expected, survey.judge)
    if not tallied.mismatches:
        verdict = Verdict.ROUNDED if encoding.calibrated else Verdict.QUANTIZED
        verdict = Verdict.IDENTICAL if tallied.identical else verdict
        return Comparison(verdict, tallied.actual_finite, survey.judge, tallied)
    if _encoding(pair[1 - side]) and why and why.kind == WhyKind.ENCODING:
        why = _unbounded("both sides are quantised, so neither is the other's original")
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


def _compare_unshaped(pair: tuple[Tensor, Tensor], side: int, inner: Tensor) -> Comparison:
    """Rearrange the original instead of the quantised side, and then the positions back."""
    order = pair[side].layout.memory_order
    original = pair[1 - side].permuted(order)
    sides = inner, reshaped(original, inner.shape)
    result = compare_quantized(sides[side], sides[1 - side])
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


class _Faults(NamedTuple):
    """The rectangle of the encoding's matrix that holds every fault, and sums over the faults."""

    top: int
    left: int
    bottom: int
    right: int
    decoded: float  # these two are sums of squares
    original: float
    product: float

    @classmethod
    def of(cls, patch: Patch, original: Array, flags: Array) -> _Faults:
        rows = np.flatnonzero(flags.any(axis=1)) + patch.rows.start
        columns = np.flatnonzero(flags.any(axis=0)) + patch.columns.start
        mine, theirs = (side[flags].astype(np.float64) for side in (patch.values, original))
        corners = rows[0], columns[0], rows[-1] + 1, columns[-1] + 1
        return cls(*map(int, corners), *map(float, (mine @ mine, theirs @ theirs, mine @ theirs)))

    def merged(self, other: _Faults) -> _Faults:
        sums = (mine + theirs for mine, theirs in zip(self[4:], other[4:], strict=True))
        return _Faults(*map(min, self[:2], other[:2]), *map(max, self[2:4], other[2:4]), *sums)


class _Found(NamedTuple):
    tally: Tally = Tally()
    faults: _Faults | None = None
    step: float = 0.0  # the largest scale

    def merged(self, other: _Found) -> _Found:
        faults = self.faults or other.faults
        if self.faults and other.faults:
            faults = self.faults.merged(other.faults)
        return _Found(self.tally.merged(other.tally), faults, max(self.step, other.step))


class _Survey:
    """One pass over a pair, in which each block is decoded once."""

    def __init__(self, pair: tuple[Tensor, Tensor], side: int) -> None:
        self.quantized, self.original, self.side = pair[side], pair[1 - side], side
        assert isinstance(self.quantized.storage, DecodingStorage)
        self.storage = self.quantized.storage
        self.encoding = encoding = self.storage.encoding
        self.judge = Judge((pair[ACTUAL].dtype, pair[EXPECTED].dtype))
        # The original may also be this very tensor, decoded by its library and rounded.
        self.slack = _BFLOAT16_ROUNDING
        # Of each group that no one patch need hold whole: see `promises.peaks`.
        self.peaks = None
        height, width = encoding.group
        if encoding.rounding and (height > 1 or width != encoding.alignment):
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
                found, peaks = _Found(), []
                for box in self._in_patches(task):
                    with borrowed_workspace() as workspace, np.errstate(all="ignore"):
                        found = found.merged(self._visit(box, found.tally, peaks, workspace))
                    advance(self.quantized.layout.window(box).size * itemsize)
                return found, peaks

            threads = 1 if streams else parallel.ANALYSIS_THREADS
            for found, peaks in parallel.imap(run_task, tasks, threads):
                total = total.merged(found)
                for groups, some in peaks:
                    assert self.peaks is not None
                    np.maximum(self.peaks[groups], some, out=self.peaks[groups])
        return total

    def _in_patches(self, task: list[Box]) -> Iterator[Box]:
        for box in task:
            yield from self.storage.patch_boxes(self.quantized.layout, box)

    def _visit(
        self, box: Box, so_far: Tally, peaks: list[tuple[Box, Array]], workspace: Workspace
    ) -> _Found:
        layout = self.quantized.layout
        order = layout.memory_order
        patch, inside = self.storage.patch(layout.window(box), workspace)
        stored = packed(self.original.read(box, workspace), workspace, order)
        widened = widen(stored, self.original.dtype, workspace)
        wide = widened.astype(np.float32, copy=False)
        inside = inside.permuted(order)
        if inside.contiguous and inside.size == patch.values.size:
            original = wide.reshape(patch.values.shape)
        else:  # whatever of the patch is outside the view is taken to be right
            original = workspace.take(patch.values.shape, np.float32)
            original[...] = patch.values
            view_of(original, inside, original.dtype)[...] = wide
        with workspace:
            flags = self._flags(patch, original, peaks, workspace)
        faults, in_view = None, workspace.take((1, inside.size), np.bool_)
        if flags is None:
            in_view.fill(False)
        else:
            faults = _Faults.of(patch, original, flags)
            in_view.reshape(inside.shape)[...] = view_of(flags, inside, flags.dtype)
        decoded = packed(view_of(patch.values, inside, patch.values.dtype), workspace)
        rows = decoded.reshape(1, -1), widened.reshape(1, -1)
        actual, expected = rows[self.side], rows[1 - self.side]
        region = Region(box, order)
        (found,) = tally_rows(actual, expected, _MEASURE, region, workspace, so_far, flags=in_view)
        if not found.max_abs and self.original.dtype == FLOAT32:
            found = found._replace(identical=same_bits(actual, expected, workspace))
        step = float(np.fmax.reduce(np.abs(patch.grid.scale), None)) if patch.grid else 0.0
        return _Found(found, faults, step)

    def _flags(
        self, patch: Patch, original: Array, peaks: list[tuple[Box, Array]], workspace: Workspace
    ) -> Array | None:
        """The patch's values that the encoding does not explain, if there are any."""
        encoding, shape = self.encoding, patch.values.shape
        error = np.subtract(patch.values, original, out=workspace.take(shape, np.float32))
        flags = np.zeros(shape, np.bool_)
        if not math.isfinite(np.vdot(error, error)):
            matched = (patch.values == original) | (np.isnan(patch.values) & np.isnan(original))
            flags = ~matched & ~np.isfinite(error)
            set_aside = ~np.isfinite(error)
            original, error = (np.where(set_aside, 0, side) for side in (original, error))
        else:
            set_aside = None
        rounded = self.original.dtype != BFLOAT16
        pair = promises.Compared(patch, original, error, self.slack * rounded)
        if encoding.calibrated:
            flags |= np.abs(error) > 2 * self.slack * np.abs(original) + 2.0**-24
        if (rounding := encoding.rounding) and patch.grid:
            wrong = promises.misrounded(encoding, rounding, patch.grid, pair, workspace)
            flags.put(wrong if set_aside is None else wrong[~set_aside.take(wrong)], True)
            if rounding.least_peak:
                some = promises.peaks(encoding, patch.grid, pair, workspace)
                if self.peaks is not None:
                    peaks.append((_groups_at(encoding, patch, some), some))
                elif (coarse := (some > 0) & (some < rounding.least_peak)).any():
                    flags |= coarse.repeat(encoding.group[1], axis=1)[:, : shape[1]] & (error != 0)
        if (
            encoding.noise
            and (noisy := promises.too_noisy(encoding, encoding.noise, pair)) is not None
        ):
            flags |= noisy.repeat(encoding.alignment, axis=1) & (error != 0)
        return flags if flags.any() else None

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
            coarse &= beyond.peaks < least
        if not coarse.any():
            return None
        down, across = unravel(int(coarse.argmax()), coarse.shape)
        height, width = self.encoding.group
        corners = down * height, across * width, (down + 1) * height, (across + 1) * width
        return Why(
            WhyKind.ENCODING,
            f"the scale of {_place(self.encoding, *corners)} is too large for its values, which "
            f"reach only level {self.peaks[down, across]:.3g} of {self.encoding.name}",
        )


def _groups_at(encoding: Encoding, patch: Patch, peaks: Array) -> Box:
    starts = patch.rows.start // encoding.group[0], patch.columns.start // encoding.group[1]
    return tuple([slice(at, at + count) for at, count in zip(starts, peaks.shape, strict=True)])


def _fit(found: Tally, side: int) -> tuple[float, float]:
    """The least-squares factor from the originals to the values, and the squared sine."""
    lengths, cosine = (found.norms.actual, found.norms.expected), found.cosine or 0
    return cosine and cosine * lengths[side] / lengths[1 - side], 1 - cosine**2


def _blame_whole(encoding: Encoding, found: Tally, side: int) -> Why | None:
    """What shows in no row, but in all of them together."""
    if not (noise := encoding.noise):
        return None
    norms = found.norms
    length = (norms.actual, norms.expected)[1 - side]
    limit = promises.noise_limit(noise.tensor, noise, encoding.alignment / norms.pairs)
    if noise.slope and length:
        slope, noisiness = _fit(found, side)
        doubt = 4 * (noisiness / norms.pairs) ** 0.5 + (encoding.floor / length) ** 2
        if not noise.slope[0] - doubt <= slope - noise.lean * noisiness <= noise.slope[1] + doubt:
            factor = (slope - noise.lean * noisiness) / (sum(noise.slope) / 2)
            return _scaled(encoding, factor, side)
    if norms.distance <= limit * length + encoding.floor:
        return None
    lost = norms.distance / length if length else math.inf
    return Why(WhyKind.ENCODING, f"it has lost {lost:.2g}, and {encoding.name} at most {limit:.2g}")


def _blame(encoding: Encoding, found: _Found, tallied: Tally, side: int) -> Why | None:
    """Say what the faults have in common. Other causes are looked for after one of `ENCODING`."""
    faults = found.faults
    if tallied.clashes == tallied.mismatches or faults is None:
        return None
    if encoding.calibrated:
        return _unbounded(f"{encoding.name} is calibrated, so no step bounds its error")
    height, width = faults.bottom - faults.top, faults.right - faults.left
    if 2 * height * width <= encoding.rows * encoding.columns:
        name = ("ACTUAL", "EXPECTED")[side]
        where = f"{_place(encoding, *faults[:4])} of {name}"
        factor = faults.product / faults.original if faults.original else 0
        if not faults.decoded:
            where += ", where it is zero"
        elif tallied.mismatches > 2 and factor * faults.product > 0.9 * faults.decoded:
            where += f", where it is {factor:.2g} times the original" * (abs(factor - 1) > 0.2)
        return Why(WhyKind.CONFINED, f"{encoding.name} explains all but {where}")
    slope, noisiness = _fit(tallied, side)
    usual = encoding.noise.tensor if encoding.noise else 0.2
    # Rounding by itself moves the slope by less than the squared sine.
    if noisiness < usual**2 and abs(slope - 1) > max(noisiness, 0.005) and not tallied.clashes:
        if encoding.noise and encoding.noise.slope:
            slope /= sum(encoding.noise.slope) / 2
        return _scaled(encoding, slope, side)
    detail = f"{tallied.mismatches:,} values are further off than {encoding.name} explains"
    if not encoding.noise and noisiness < 0.1:
        detail += f"; if it was calibrated, as by GPTQ or AWQ, give {option('max_rel_l2')}"
    return Why(WhyKind.ENCODING, detail)


def _scaled(encoding: Encoding, factor: float, side: int) -> Why:
    factor = factor if side == ACTUAL or not factor else 1 / factor
    detail = f"ACTUAL is about {factor:.3g} times EXPECTED, which {encoding.name} does not explain"
    return Why(WhyKind.SCALED, detail)


def _unbounded(cause: str) -> Why:
    return Why(WhyKind.ENCODING, f"{cause}; give {option('max_rel_l2')}")


def _place(encoding: Encoding, top: int, left: int, bottom: int, right: int) -> str:
    """A rectangle in words, widened to the columns that share a scale."""
    width = encoding.group[1] if encoding.group[1] < encoding.columns else 1
    bottom, right = min(bottom, encoding.rows), min(right + -right % width, encoding.columns)
    parts = []
    for word, first, stop, count in (
        ("row", top, bottom, encoding.rows),
        ("column", left - left % width, right, encoding.columns),
    ):
        if stop - first < count:
            parts.append(
                f"{word} {first}" if stop == first + 1 else f"{word}s {first} to {stop - 1}"
            )
    return ", ".join(parts) or "the tensor"


def _noise_tolerance(encoding: Encoding, found: _Found, side: int) -> Tolerance:
    """About what the encoding does to each element, for the search for a cause."""
    spread = (found.tally.norms.actual, found.tally.norms.expected)[side]
    if not encoding.rounding:
        noise = encoding.noise.tensor if encoding.noise else 0.2
        return Tolerance(noise, 4 * noise * spread)
    levels = encoding.rounding.levels
    if levels.floating:
        return Tolerance(4 * levels.least_half_gap / levels.smallest_normal, found.step)
    return Tolerance(0.0, 4 * levels.least_half_gap * found.step)
