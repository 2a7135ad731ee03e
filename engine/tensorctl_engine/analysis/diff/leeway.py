"""The least loosening under which a diff that failed by noise would pass."""

from __future__ import annotations

import glob
import math
import re
from decimal import ROUND_CEILING, Context
from typing import NamedTuple

from tensorctl_engine.analysis.diff.checkpoints import Diff, DiffRow
from tensorctl_engine.analysis.diff.compare import compare_pairs
from tensorctl_engine.analysis.diff.judges import still_passes
from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.diff.verdict import WhyKind
from tensorctl_engine.core.tolerance import Tolerance

# Beyond this rel_l2 a difference is no noise, and a tolerance would only hide it.
_NOISE = 0.1
# Beside zeros no error is small as a share, so there the noise is a distance.
_NOISE_AT_ZERO = 1e-3
_MOST_NAMED = 3


class Loosening(NamedTuple):
    """Options to add. Each is None or empty where it is to stay as it is."""

    max_rel_l2: float | None = None
    atol: float | None = None
    rtol: float | None = None
    atol_by_glob: tuple[tuple[str, float], ...] = ()

    def added_to(self, options: DiffOptions) -> DiffOptions:
        if self.max_rel_l2 is not None:
            options = options._replace(max_rel_l2=self.max_rel_l2)
        if self.atol is not None:
            options = options._replace(tolerance=_given(options)._replace(atol=self.atol))
        if self.rtol is not None:
            options = options._replace(tolerance=_given(options)._replace(rtol=self.rtol))
        named = [(pattern, Tolerance(atol=atol)) for pattern, atol in self.atol_by_glob]
        return options._replace(named_tolerances=[*options.named_tolerances, *named])


def loosenings(result: Diff) -> list[Loosening]:
    """Each makes all of `result` pass when it is added to its options."""
    options = result.options
    failing = [row for row in result.rows if not row.passed]
    if options.exact or not result.passed_beside_tensors or not all(map(_is_noise, failing)):
        return []
    rows = _with_distances(result.rows, options)

    def suffices(loosening: Loosening) -> bool:
        looser = loosening.added_to(options)
        for row in rows:
            old, new = options.criteria(row.pair), looser.criteria(row.pair)
            if row.comparison.tally is None or old == new:
                if not row.passed:
                    return False
            elif not still_passes(row.comparison, old, new):
                return False
        return True

    for_all_floats = list(filter(suffices, _for_all_floats(rows)))
    return for_all_floats or list(filter(suffices, [_by_name(failing)]))


def _given(options: DiffOptions) -> Tolerance:
    return options.tolerance or Tolerance()


def _is_noise(row: DiffRow) -> bool:
    found = row.comparison.tally
    why = row.comparison.why
    if found is None or found.clashes or _by_encoding(row) or (why and why.kind == WhyKind.LORA):
        return False
    if found.rel_l2 and found.rel_l2 < math.inf:
        return found.rel_l2 <= _NOISE
    return found.max_abs < _NOISE_AT_ZERO


def _by_encoding(row: DiffRow) -> bool:
    return bool(row.comparison.judge and row.comparison.judge.by_encoding)


def _with_distances(rows: list[DiffRow], options: DiffOptions) -> list[DiffRow]:
    """Another tolerance replaces the one under which a pair was proved to pass."""
    jobs = {}
    for at, (pair, comparison, _) in enumerate(rows):
        unmeasured = not comparison.measured and comparison.tally and not comparison.tally.identical
        if unmeasured and pair.actual and pair.expected:
            jobs[at] = pair.actual.tensor, pair.expected.tensor, options.criteria(pair)
    measured = dict(zip(jobs, compare_pairs(list(jobs.values())), strict=True))
    return [
        row._replace(comparison=measured.get(at, row.comparison)) for at, row in enumerate(rows)
    ]


def _for_all_floats(rows: list[DiffRow]) -> list[Loosening]:
    tallies = [
        found.tally
        for found in (row.comparison for row in rows)
        if found.tally and found.judge and any(dtype.inexact for dtype in found.judge.dtypes)
    ]
    if not tallies or any(map(_by_encoding, rows)):
        return []
    rel_l2 = _rounded_up(max(found.rel_l2 or 0 for found in tallies))
    rtol = _rounded_up(max(found.max_rel for found in tallies))
    candidates = [Loosening(max_rel_l2=rel_l2)] if rel_l2 < 1 else []
    if (atol := _rounded_up(max(found.max_abs for found in tallies))) < math.inf:
        candidates.append(Loosening(atol=atol))
    return [*candidates, Loosening(rtol=rtol)] if rtol < 1 else candidates


def _by_name(failing: list[DiffRow]) -> Loosening:
    """Integers, and tensors that have a tolerance of their own, can be loosened only by name."""
    atols: dict[str, float] = {}
    for row in failing:
        assert row.comparison.tally
        pattern = _glob_for(row.pair.name) if len(failing) <= _MOST_NAMED else "*"
        atols[pattern] = max(atols.get(pattern, 0), _rounded_up(row.comparison.tally.max_abs))
    return Loosening(atol_by_glob=tuple(atols.items()))


def _glob_for(name: str | None) -> str:
    """With ? for each character that would not survive being printed and typed."""
    return re.sub(r"[^!-~]", "?", glob.escape(name)) if name else "*"


def _rounded_up(value: float) -> float:
    """To three digits, and safely above a maximum that was found in float32."""
    margin = value if isinstance(value, int) else value * (1 + 2e-6)
    return float(Context(3, ROUND_CEILING).create_decimal(margin))
