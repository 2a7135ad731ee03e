"""What to try after a failed `diff`, said once for the whole run."""

import glob
import math
import re
import shlex
from collections.abc import Iterator
from decimal import ROUND_CEILING, Context

from tensorctl.output.report import Line
from tensorctl_engine.analysis.diff.checkpoints import Diff, DiffOptions, DiffRow
from tensorctl_engine.analysis.diff.verdict import Verdict
from tensorctl_engine.core.tolerance import Tolerance

# Beyond this rel_l2 a difference is no noise, and a tolerance would only hide it.
_NOISE = 0.1
_MOST_NAMED = 3


def advice_lines(result: Diff, options: DiffOptions) -> Iterator[Line]:
    if result.passed:
        return
    if result.suggested_rename:
        rename = shlex.quote(str(result.suggested_rename))
        yield Line(f"the names differ by a prefix: try --rename {rename}", "warn")
    if result.suggest_dequantize:
        yield Line("one side holds quantised weights and scales: try --dequantize", "warn")
    elif result.suggest_match:
        yield Line("tensorctl match can pair the other names by their values", "warn")
    verdicts = {row.comparison.verdict for row in result.rows}
    if Verdict.DTYPE in verdicts and not result.suggest_dequantize:  # that implies --cast
        yield Line("--cast compares across dtypes", "warn")
    if additions := _passing_additions(result, options):
        yield Line(f"would pass with {' or '.join(additions)}", "warn", promises_exit=True)


def _passing_additions(result: Diff, options: DiffOptions) -> list[str]:
    """Options, each of which makes the whole run pass when it is added to the command line."""
    failing = [row for row in result.rows if not row.passed]
    if options.exact or not result.metadata_passed or not all(map(_is_noise, failing)):
        return []
    floats = [
        row.comparison.tally for row in result.rows if row.comparison.tally and _has_floats(row)
    ]
    candidates: dict[str, DiffOptions] = {}
    if floats and not any(map(_by_encoding, result.rows)):
        rtol, atol = options.tolerance or Tolerance()
        if (l2 := _rounded_up(max(found.rel_l2 or 0 for found in floats))) < 1:
            candidates[f"--max-rel-l2 {l2:g}"] = options._replace(max_rel_l2=l2)
        gap = _rounded_up(max(found.max_abs for found in floats))
        candidates[f"--atol {gap:g}"] = options._replace(tolerance=Tolerance(rtol, gap))
        if (ratio := _rounded_up(max(found.max_rel for found in floats))) < 1:
            candidates[f"--rtol {ratio:g}"] = options._replace(tolerance=Tolerance(ratio, atol))
    if passing := [text for text, new in candidates.items() if _passes(result, options, new)]:
        return passing
    # Integers, and tensors that --tol names, take a tolerance only from --tol.
    gaps: dict[str, float] = {}
    for row in failing:
        assert row.comparison.tally
        name = _glob_for(row.pair.name) if len(failing) <= _MOST_NAMED else "*"
        gaps[name] = max(gaps.get(name, 0), _rounded_up(row.comparison.tally.max_abs))
    named = [*options.named_tolerances, *((name, Tolerance(0, gap)) for name, gap in gaps.items())]
    text = " ".join(f"--tol {shlex.quote(f'{name}=0,{gap:g}')}" for name, gap in gaps.items())
    return [text] if _passes(result, options, options._replace(named_tolerances=named)) else []


def _has_floats(row: DiffRow) -> bool:
    return any(side and side.tensor.dtype.inexact for side in (row.pair.actual, row.pair.expected))


def _by_encoding(row: DiffRow) -> bool:
    return bool(row.comparison.judge and row.comparison.judge.by_encoding)


def _is_noise(row: DiffRow) -> bool:
    found = row.comparison.tally
    if found is None or found.clashes or _by_encoding(row):
        return False
    if found.rel_l2 and found.rel_l2 < math.inf:
        return found.rel_l2 <= _NOISE
    return found.max_abs < 1e-3  # beside zeros, no error is small as a share


def _passes(result: Diff, old: DiffOptions, new: DiffOptions) -> bool:
    """Whether what was measured under `old` proves that every row passes under `new`."""

    def passes(row: DiffRow) -> bool:
        found, criteria = row.comparison.tally, new.criteria(row.pair)
        if found is None or criteria == old.criteria(row.pair):
            return row.passed
        if found.clashes or not found.max_abs:
            return not found.clashes
        if (bound := criteria.max_rel_l2) is not None and _has_floats(row):
            if found.rel_l2 is not None and found.rel_l2 <= bound:
                return True
        elif row.passed and criteria.tolerance == old.criteria(row.pair).tolerance:
            return True
        rtol, atol = criteria.tolerance or Tolerance()
        return _rounded_up(found.max_abs) <= atol < math.inf or _rounded_up(found.max_rel) <= rtol

    return all(map(passes, result.rows))


def _glob_for(name: str | None) -> str:
    """With ? for each character that would not survive being printed and typed."""
    return re.sub(r"[^!-~]", "?", glob.escape(name)) if name else "*"


def _rounded_up(value: float) -> float:
    """To three digits, and safely above a maximum that was found in float32."""
    margin = value if isinstance(value, int) else value * (1 + 1e-6)
    return float(Context(3, ROUND_CEILING).create_decimal(margin))
