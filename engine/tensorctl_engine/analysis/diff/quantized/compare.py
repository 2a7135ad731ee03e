"""From the survey of a quantised pair to its verdict."""

from __future__ import annotations

import math
from math import prod

import numpy as np

from tensorctl_engine.analysis.diff.quantized import causes
from tensorctl_engine.analysis.diff.quantized.columns import Columns
from tensorctl_engine.analysis.diff.quantized.encoders import limits_of
from tensorctl_engine.analysis.diff.quantized.limits import BFLOAT16_ROUNDING, Limits
from tensorctl_engine.analysis.diff.quantized.peaks import are_too_low
from tensorctl_engine.analysis.diff.quantized.survey import Found, Survey, Watch
from tensorctl_engine.analysis.diff.quantized.whole import fault_of_columns, fault_of_the_whole
from tensorctl_engine.analysis.diff.verdict import Comparison, Verdict, Why, WhyKind
from tensorctl_engine.analysis.rules.views import reshaped
from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.host.tally import tally
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.errors import option
from tensorctl_engine.core.layout import Index, Layout, inverse, ravel, unravel
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.tolerance import Tolerance
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.formats.encodings.encoding import Encoding
from tensorctl_engine.formats.encodings.levels import FloatLevels


def is_quantized(actual: Tensor, expected: Tensor) -> bool:
    """Whether one side is quantised, and the other could be its original."""
    floats = actual.dtype.kind == expected.dtype.kind == "float"
    return floats and actual.size > 0 and bool(_encoding(actual) or _encoding(expected))


def compare_quantized(
    actual: Tensor, expected: Tensor, watch: Watch | None = None, *, distances: bool = True
) -> Comparison:
    """For a pair of one shape. Where both are quantised, the finer stands for the original.

    `watch` is told where the faults are. Without `distances`, a pair that passes may have none.
    """
    pair = actual, expected
    side = min(Side, key=lambda side: _bits_per_element(pair[side]))
    quantized, original = pair[side], pair[side.other]
    if quantized.storage.reshape_of is not None:
        return _compare_unshaped(quantized, original, side, watch, distances)
    encoding = quantized.storage.encoding
    limits = limits_of(encoding, original.dtype)
    judge = Judge((actual.dtype, expected.dtype), by_encoding=True)
    # A tensor that is quantised about as coarsely is no original, so only equal values pass.
    are_peers = _bits_per_element(original) < _bits_per_element(quantized) + 1
    if not (distances or are_peers) and _plainly_passes(quantized, original, side, limits):
        return Comparison(Verdict.QUANTIZED, True, judge, Tally(identical=False), measured=False)

    survey = Survey(quantized, original, side, None if are_peers else limits, watch=watch)
    found = survey.run()
    tallied = found.tally
    if tallied.mismatches and found.faults:
        why = causes.cause_of_faults(encoding, limits, found.faults, found.fit, tallied, side)
    elif why := _fault_in_no_value(quantized, limits, survey, found, side, tallied):
        # No element is at fault by itself, so all that differ are.
        tallied = tally(actual, expected, Judge(judge.dtypes))
    if not tallied.mismatches:
        return _passed(encoding, limits, found, judge)
    if _encoding(original) and why and why.kind == WhyKind.ENCODING:
        why = causes.unbounded("both sides are quantised, so neither is the other's original")
    lenient = judge._replace(tolerance=_noise_tolerance(limits, found))
    return Comparison(Verdict.DIFFERENT, tallied.actual_finite, lenient, tallied, why)


def noise_judge(actual: Tensor, expected: Tensor) -> Judge:
    """For a quantised pair of two shapes: a judge that allows about what the encoding does."""
    tensor = min(actual, expected, key=_bits_per_element)
    while tensor.storage.reshape_of is not None:
        tensor = tensor.storage.reshape_of
    found = Survey(tensor, tensor, Side.ACTUAL, None).run()
    tolerance = _noise_tolerance(limits_of(tensor.storage.encoding, tensor.dtype), found)
    return Judge((actual.dtype, expected.dtype), tolerance)


def _plainly_passes(quantized: Tensor, original: Tensor, side: Side, limits: Limits) -> bool:
    """By the same tests as a survey that measures, in half the time. False decides nothing."""
    if not limits.tests_each_value:
        return False
    survey = Survey(quantized, original, side, limits, measures=False)
    found = survey.run()
    if found.faults or not found.all_finite or not found.fit.lost:
        return False
    return not _fault_in_no_value(quantized, limits, survey, found, side, None)


def _fault_in_no_value(
    quantized: Tensor,
    limits: Limits,
    survey: Survey,
    found: Found,
    side: Side,
    tallied: Tally | None,
) -> Why | None:
    encoding = quantized.storage.encoding
    if why := fault_of_the_whole(encoding, limits, found.fit, side, tallied):
        return why
    if limits.columns and survey.column_sums is not None and not _is_own_decoding(found):
        return fault_of_columns(encoding, limits.columns, Columns.of(survey.column_sums), side)
    if not limits.rounding or survey.peaks is None:
        return None
    too_low = are_too_low(survey.peaks, limits.rounding)
    if too_low.any() and quantized.nbytes != quantized.storage.nbytes:
        # The largest values of a group may lie outside the view.
        whole = quantized.view(Layout.dense(encoding.shape))
        (beyond := Survey(whole, whole, side, limits)).run()
        too_low &= np.asarray(beyond.peaks) < limits.rounding.least_peak
    if not too_low.any():
        return None
    group = unravel(int(too_low.argmax()), too_low.shape)
    return causes.scale_too_large(encoding, group, float(survey.peaks[group]))


def _passed(encoding: Encoding, limits: Limits, found: Found, judge: Judge) -> Comparison:
    verdict = Verdict.ROUNDED if limits.is_calibrated else Verdict.QUANTIZED
    if found.tally.identical:
        verdict = Verdict.IDENTICAL
    doubt = None
    if not (limits.tests_each_value or limits.is_calibrated or _is_own_decoding(found)):
        doubt = (
            f"no fault was found, but {encoding.name} loses so much that a fine-tune would pass "
            f"too; leave such tensors out with {option('skip')}, or give {option('max_rel_l2')}"
        )
    return Comparison(verdict, found.tally.actual_finite, judge, found.tally, doubt=doubt)


def _is_own_decoding(found: Found) -> bool:
    """Whether the other side is this very tensor, as its library decodes it."""
    return found.fit.distance <= BFLOAT16_ROUNDING * found.fit.length


def _encoding(tensor: Tensor) -> Encoding | None:
    storage = tensor.storage
    if storage.reshape_of is None:
        encoding: Encoding | None = storage.encoding
        return encoding
    whole = Layout.dense(tensor.shape, tensor.layout.memory_order)
    is_whole = tensor.nbytes == storage.nbytes and all(
        length == 1 or mine == dense
        for length, mine, dense in zip(tensor.shape, tensor.strides, whole.strides, strict=True)
    )
    return _encoding(storage.reshape_of) if is_whole else None


def _bits_per_element(tensor: Tensor) -> float:
    encoding = _encoding(tensor)
    return 8 * encoding.stored_bytes / prod(encoding.shape) if encoding else math.inf


def _compare_unshaped(
    quantized: Tensor, original: Tensor, side: Side, watch: Watch | None, distances: bool
) -> Comparison:
    """Rearrange the original instead of the quantised side, and then the positions back."""
    inner, order = quantized.storage.reshape_of, quantized.layout.memory_order
    arranged = original.permuted(order)

    def watch_inner(positions: Array) -> None:
        in_order = np.unravel_index(positions, arranged.shape)
        index = [in_order[axis] for axis in inverse(order)]
        assert watch is not None
        watch(np.ravel_multi_index(index, quantized.shape))

    def back(index: Index) -> Index:
        in_order = unravel(ravel(index, inner.shape), arranged.shape)
        return tuple([in_order[axis] for axis in inverse(order)])

    actual, expected = side.paired(inner, reshaped(arranged, inner.shape))
    result = compare_quantized(actual, expected, watch and watch_inner, distances=distances)
    found = result.tally
    assert found is not None
    return result._replace(
        tally=found._replace(
            max_abs_at=found.max_abs_at and back(found.max_abs_at),
            first_at=found.first_at and back(found.first_at),
            confined_to=(None,) * len(order) if found.mismatches else (),
            worst=tuple([each._replace(at=back(each.at)) for each in found.worst]),
        )
    )


def _noise_tolerance(limits: Limits, found: Found) -> Tolerance:
    """About what the encoding does to each element, for the search for a cause."""
    if not limits.rounding:
        return Tolerance(limits.usual_noise, 4 * limits.usual_noise * found.fit.length)
    levels = limits.rounding.levels
    if isinstance(levels, FloatLevels):
        return Tolerance(4 * levels.half_epsilon, found.largest_scale)
    return Tolerance(0.0, 4 * levels.most_half_gap * found.largest_scale)
