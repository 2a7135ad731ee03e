"""What the criteria mean for a pair of dtypes: how elements are judged, and a pass named."""

from __future__ import annotations

import math

from tensorctl_engine.analysis.diff.verdict import Comparison, Criteria, Verdict
from tensorctl_engine.backends.host.distances import FLOAT32_DOUBT
from tensorctl_engine.backends.host.judge import Judge
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.side import ACTUAL, EXPECTED, Side
from tensorctl_engine.core.tolerance import EXACT, default_tolerance, has_default

DTypes = tuple[DType, DType]

# A rounding fails where the values that it flushed to zero held more of the norm than this.
MAX_FLUSHED_SHARE = 0.1


def judges_for(dtypes: DTypes, criteria: Criteria, mean_magnitude: float) -> list[Judge]:
    """The ways in which a pair may pass: two where either dtype could be the rounded one.

    `mean_magnitude` is that of EXPECTED's finite elements, and scales the default atol.
    """
    if uses_default_tolerance(dtypes, criteria):
        return [Judge(dtypes, default_tolerance(dtypes[ACTUAL], min(1.0, mean_magnitude)))]
    tolerance = criteria.tolerance or EXACT
    if any(map(math.isnan, tolerance)):
        raise UsageError(f"a tolerance cannot be NaN, which no distance exceeds; got {tolerance}")
    one_dtype = dtypes[ACTUAL] == dtypes[EXPECTED]
    if one_dtype and criteria.exact:
        return [Judge(dtypes, bitwise=not criteria.cast)]
    float_sides = [side for side in Side if dtypes[side].inexact]
    if one_dtype or not float_sides:
        return [Judge(dtypes, tolerance)]
    coarser = min(float_sides, key=lambda side: dtypes[side].precision)
    if criteria.exact or _is_loosened(dtypes, criteria):
        return [Judge(dtypes, tolerance, coarser=coarser)]
    # Floats of one width trade precision for range, so neither holds all of the other's values.
    either = dtypes[ACTUAL].real.itemsize == dtypes[EXPECTED].real.itemsize < 4
    rounded_sides = float_sides if either else [coarser]
    return [Judge(dtypes, coarser=side, by_rounding=True) for side in rounded_sides]


def uses_default_tolerance(dtypes: DTypes, criteria: Criteria) -> bool:
    asked = criteria.exact or criteria.cast or _is_loosened(dtypes, criteria)
    return not asked and dtypes[ACTUAL] == dtypes[EXPECTED] and has_default(dtypes[ACTUAL])


def rel_l2_limit(dtypes: DTypes, criteria: Criteria) -> float | None:
    """The limit on the error as a whole, where one applies to these dtypes."""
    floats = dtypes[ACTUAL].inexact or dtypes[EXPECTED].inexact
    return criteria.max_rel_l2 if floats and not criteria.exact else None


def passed(found: Tally, judge: Judge, criteria: Criteria) -> Comparison:
    """The comparison of a pair in which `judge` found no mismatch."""
    verdict = Verdict.CLOSE
    if found.identical:
        verdict = Verdict.IDENTICAL
    elif len(set(judge.dtypes)) > 1 and not _is_loosened(judge.dtypes, criteria):
        verdict = Verdict.ROUNDED
    return Comparison(verdict, found.actual_finite, judge, found)


def still_passes(comparison: Comparison, old: Criteria, new: Criteria) -> bool:
    """Whether the distances that were measured under `old` prove a pass under `new`."""
    found, judge = comparison.tally, comparison.judge
    if not (found and judge):
        return False
    if found.clashes or not found.max_abs:
        return not found.clashes
    if (limit := rel_l2_limit(judge.dtypes, new)) is not None:
        if found.rel_l2 is not None and found.rel_l2 <= limit:
            return True
    elif comparison.passed and new.tolerance == old.tolerance:
        return True
    rtol, atol = new.tolerance or EXACT
    margin = 1 if isinstance(found.max_abs, int) else 1 + FLOAT32_DOUBT
    return found.max_abs * margin <= atol or found.max_rel * (1 + FLOAT32_DOUBT) <= rtol


def flushed_share(found: Tally) -> float:
    """Of the norm of the side that was not rounded, which is the longer where this matters."""
    norms = found.norms
    return norms.flushed and norms.flushed / max(norms.actual, norms.expected)


def flushes_too_much(found: Tally, judge: Judge) -> bool:
    return judge.by_rounding and flushed_share(found) > MAX_FLUSHED_SHARE


def _is_loosened(dtypes: DTypes, criteria: Criteria) -> bool:
    return criteria.tolerance is not None or rel_l2_limit(dtypes, criteria) is not None
