"""The verdict on each of some pairs of tensors."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

import numpy as np

from tensorctl_engine.analysis.diff.computed import compare_computed
from tensorctl_engine.analysis.diff.explain.causes import explain_shapes, explain_values
from tensorctl_engine.analysis.diff.gate import proved
from tensorctl_engine.analysis.diff.judges import (
    flushed_share,
    flushes_too_much,
    judges_for,
    passed,
    rel_l2_limit,
    uses_default_tolerance,
)
from tensorctl_engine.analysis.diff.quantized import compare_quantized, is_quantized, noise_judge
from tensorctl_engine.analysis.diff.verdict import Comparison, Criteria, Verdict, Why, WhyKind
from tensorctl_engine.analysis.rules.computed import computation_of
from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.host.numerics import for_widening, stored_as_tensor
from tensorctl_engine.backends.host.rows import Region
from tensorctl_engine.backends.host.tally import mean_magnitude, mean_magnitudes, tally, tally_rows
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.blocks import memory_boxes
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.layout import Box
from tensorctl_engine.core.side import ACTUAL, Side
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.tolerance import Tolerance
from tensorctl_engine.core.workspace import borrowed_workspace
from tensorctl_engine.ops.reduce import reduce
from tensorctl_engine.runtime.checksums import checksums_deferred
from tensorctl_engine.runtime.schedule import read_stack, run_stacked

_SAMPLE_ELEMENTS = 1 << 14


@checksums_deferred()
def compare(
    actual: Tensor,
    expected: Tensor,
    tolerance: Tolerance | None = None,
    *,
    exact: bool = False,
    cast: bool = False,
    max_rel_l2: float | None = None,
) -> Comparison:
    """Compare logical values.

    tolerance: for each element; without one, the dtype's default applies
    exact: pass only identical bits or, with `cast`, equal values
    cast: compare across dtypes; with no tolerance, pass only a correct rounding
    max_rel_l2: also pass floats whose error as a whole is at most this share of EXPECTED's norm
    """
    return _compare(actual, expected, Criteria(tolerance, exact, cast, max_rel_l2), explain=True)


def compare_pairs(
    pairs: Sequence[tuple[Tensor, Tensor, Criteria]],
    *,
    explain: bool = True,
    distances: bool = True,
) -> list[Comparison]:
    """What `compare` gives for each (actual, expected, criteria), on all cores.

    explain: whether to look for the cause of a failure
    distances: whether a pair that passes needs them; a verdict alone is several times faster
    """

    def compare_stored(
        actual: Tensor, expected: Tensor, criteria: Criteria, explain: bool
    ) -> Comparison:
        provable = not distances and _is_plain(actual, expected, criteria)
        if provable and (proof := proved(actual, expected, criteria)):
            return proof
        return _compare(actual, expected, criteria, explain, distances)

    def compare_one(at: int) -> Comparison:
        if any(map(computation_of, jobs[at])):
            return compare_computed(*pairs[at], explain, compare_stored)
        return compare_stored(*pairs[at], explain)

    def compare_group(group: list[int]) -> list[Comparison]:
        if len(group) == 1 or not stackable[group[0]]:
            return [compare_one(at) for at in group]
        return _compare_stacks([jobs[at] for at in group], pairs[group[0]][2], explain)

    jobs = [(actual, expected) for actual, expected, _ in pairs]
    stackable = [_is_plain(*pair) for pair in pairs]
    return run_stacked(compare_group, jobs, lambda at: (pairs[at][2], stackable[at]), "comparing")


def _is_plain(actual: Tensor, expected: Tensor, criteria: Criteria) -> bool:
    """Whether stored elements are judged one against one."""
    if computation_of(actual) or computation_of(expected):
        return False
    return not (_unpairable(actual, expected, criteria) or _by_encoding(actual, expected, criteria))


def is_finite(tensor: Tensor) -> bool:
    return not tensor.dtype.inexact or not reduce(tensor, "nonfinite").tolist()


def _unpairable(actual: Tensor, expected: Tensor, criteria: Criteria) -> Verdict | None:
    if actual.shape != expected.shape:
        return Verdict.SHAPE
    return Verdict.DTYPE if actual.dtype != expected.dtype and not criteria.cast else None


def _compare(
    actual: Tensor, expected: Tensor, criteria: Criteria, explain: bool, distances: bool = True
) -> Comparison:
    dtypes = actual.dtype, expected.dtype
    quantized = _by_encoding(actual, expected, criteria)
    if quantized and actual.shape == expected.shape:
        return _compare_by_encoding(actual, expected, explain, distances)
    if verdict := _unpairable(actual, expected, criteria):
        why = None
        if explain and verdict == Verdict.SHAPE and actual.size and expected.size:
            if quantized:
                judge = noise_judge(actual, expected)
            else:
                magnitude = mean_magnitude(expected.window(_sample_box(expected)))
                judge = judges_for(dtypes, criteria, magnitude)[0]
            why = explain_shapes(actual, expected, judge)
        return Comparison(verdict, is_finite(actual), why=why)
    magnitude = 0.0
    if uses_default_tolerance(dtypes, criteria):
        if expected.size > _SAMPLE_ELEMENTS and (close := _passed_on_a_guess(actual, expected)):
            return close
        magnitude = mean_magnitude(expected)
    found, judge = _best_tally(actual, expected, judges_for(dtypes, criteria, magnitude))
    return _concluded(actual, expected, criteria, found, judge, explain)


def _by_encoding(actual: Tensor, expected: Tensor, criteria: Criteria) -> bool:
    """Whether a quantised side's encoding decides, as it does when nothing else was asked for."""
    return is_quantized(actual, expected) and criteria._replace(cast=False) == Criteria()


def _compare_by_encoding(
    actual: Tensor, expected: Tensor, explain: bool, distances: bool
) -> Comparison:
    result = compare_quantized(actual, expected, distances=distances)
    judge = result.judge
    assert judge is not None
    vague = not result.why or result.why.kind == WhyKind.ENCODING
    if explain and vague and not result.passed and result.tally:
        why = explain_values(actual, expected, judge, result.tally)
        if why and not (result.why and why.kind == WhyKind.CONFINED):
            return result._replace(why=why)
    return result


def _compare_stacks(
    pairs: Sequence[tuple[Tensor, Tensor]], criteria: Criteria, explain: bool
) -> list[Comparison]:
    """Small pairs that are alike are tallied together, unless their own atol matters."""
    sides = [[for_widening(pair[side]) for pair in pairs] for side in Side]
    dtypes, shape = (pairs[0][0].dtype, pairs[0][1].dtype), pairs[0][0].shape
    region = Region(tuple([slice(0, length) for length in shape]), range(len(shape)))
    with borrowed_workspace() as workspace, np.errstate(all="ignore"):
        stacks = [read_stack(side, workspace) for side in sides]
        actual, expected = (stack.reshape(len(pairs), -1) for stack in stacks)
        magnitudes = [0.0] * len(pairs)
        if uses_default_tolerance(dtypes, criteria):
            magnitudes = [mean for mean, _ in mean_magnitudes(expected, dtypes[1], workspace)]
        judges = [judges_for(dtypes, criteria, magnitude) for magnitude in magnitudes]
        strictest = judges_for(dtypes, criteria, min(magnitudes))[0]
        laxest = judges_for(dtypes, criteria, max(magnitudes))[0]
        tallies = agreed = tally_rows(actual, expected, strictest, region, workspace)
        if laxest != strictest and any(each.mismatches for each in tallies):
            agreed = tally_rows(actual, expected, laxest, region, workspace, until_mismatch=True)

        def finished(at: int) -> Comparison:
            found, judge = tallies[at], judges[at][0]
            if not found.mismatches and not flushes_too_much(found, judge):
                return passed(found, judge, criteria)
            # A view stays in its file, where the storage around it may explain it.
            first, second = (
                stored_as_tensor(stack[at, ...], tensor.dtype) if tensor.contiguous else tensor
                for stack, tensor in zip(stacks, pairs[at], strict=True)
            )
            if len(judges[at]) > 1 or found.mismatches != agreed[at].mismatches:
                found, judge = _best_tally(first, second, judges[at])
            return _concluded(first, second, criteria, found, judge, explain)

        return [finished(at) for at in range(len(pairs))]


def _best_tally(actual: Tensor, expected: Tensor, judges: list[Judge]) -> tuple[Tally, Judge]:
    """A later judge takes the first one's place only if it explains most of the mismatches."""
    best = tally(actual, expected, judges[0]), judges[0]
    for judge in judges[1:]:
        if best[0].mismatches:
            found = tally(actual, expected, judge)
            best = (found, judge) if 2 * found.mismatches < best[0].mismatches else best
    return best


def _concluded(
    actual: Tensor, expected: Tensor, criteria: Criteria, found: Tally, judge: Judge, explain: bool
) -> Comparison:
    """The elements have been judged one by one. This judges them as a whole."""
    why, lenient = None, judge
    if not found.mismatches and flushes_too_much(found, judge):
        coarse, share = judge.dtypes[judge.coarser or ACTUAL], flushed_share(found)
        detail = f"{coarse} rounds values to zero that held {share:.0%} of the tensor's norm"
        why = Why(WhyKind.UNDERFLOW, detail)
        found = tally(actual, expected, judge := judge._replace(forbids_underflow=True))
    if found.mismatches and (limit := rel_l2_limit(judge.dtypes, criteria)) is not None:
        if math.isclose(found.rel_l2 or 0, limit, rel_tol=1e-5):
            found = tally(actual, expected, judge._replace(in_float64=True))
        # Outside float64's normal range, the norms have overflowed or lost their digits.
        measurable = not found.clashes and sys.float_info.min <= found.norms.expected < math.inf
        if measurable and (found.rel_l2 or 0) <= limit:
            found = found._replace(mismatches=0, first_at=None, confined_to=(), worst=())
        elif criteria.tolerance is None:
            # Noise of that size stays within a few standard deviations.
            lenient = judge._replace(tolerance=Tolerance(limit, 4 * limit * found.norms.expected))
    if not found.mismatches:
        return passed(found, judge, criteria)
    if explain and not why:
        why = explain_values(actual, expected, lenient, found)
    return Comparison(Verdict.DIFFERENT, found.actual_finite, judge, found, why)


def _passed_on_a_guess(actual: Tensor, expected: Tensor) -> Comparison | None:
    """The default atol follows from all of EXPECTED. A pair that passes under a cautious guess
    at it is read only once, if the true magnitude then gives no stricter a tolerance.
    """
    dtypes, box = (actual.dtype, expected.dtype), _sample_box(expected)
    # Most failures show in the sample, where ACTUAL's part is as cheap to read.
    cheap = actual.strides == expected.strides and not actual.storage.sequential
    sample = (actual if cheap else expected).window(box), expected.window(box)
    sampled = tally(*sample, _default_judge(dtypes, 1), until_mismatch=True)
    if sampled.mismatches:
        return None
    guess = sampled.norms.mean_magnitude / 2
    found = tally(actual, expected, _default_judge(dtypes, guess), until_mismatch=True)
    if found.mismatches or (found.matched_nonfinite and expected.dtype.kind == "complex"):
        return None
    magnitude = found.norms.mean_magnitude
    stands = found.identical or min(guess, 1) <= magnitude
    return passed(found, _default_judge(dtypes, magnitude), Criteria()) if stands else None


def _sample_box(tensor: Tensor) -> Box:
    return next(memory_boxes(tensor.layout, _SAMPLE_ELEMENTS))


def _default_judge(dtypes: tuple[DType, DType], magnitude: float) -> Judge:
    return judges_for(dtypes, Criteria(), magnitude)[0]
