"""One comparison as fields and as text, for `diff` and for --against."""

import math
import shlex
from collections.abc import Iterator
from decimal import ROUND_CEILING, Context

from tensorctl.output.fields import Elements, Indices
from tensorctl.output.report import Drawing, Fields, Line, Section
from tensorctl.output.text import bracketed, counted, number
from tensorctl_engine.analysis.diff.mismatch_map import MismatchMap
from tensorctl_engine.analysis.diff.verdict import Comparison, Verdict, WhyKind
from tensorctl_engine.analysis.tally import Tally
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.place import Place
from tensorctl_engine.core.tensor import Tensor

_MEASURE_TYPES = {
    "mismatches": int,
    "first_at": Indices,
    "max_abs": float,
    "max_abs_at": Indices,
    "max_rel": float,
    "max_ulp": int,
    "rtol": float,
    "atol": float,
    "matched_nonfinite": int,
    "rounded_to_zero": int,
    "worst": [{"index": Indices, "actual": Elements(), "expected": Elements("expected_dtype")}],
}
COMPARISON_TYPES = {
    "verdict": Verdict,
    "elements": int,
    **_MEASURE_TYPES,
    "why": {"kind": WhyKind, "detail": str},
}


def comparison_fields(comparison: Comparison, actual: Tensor | None) -> Fields:
    found, judge, why = comparison.tally, comparison.judge, comparison.why
    fields: Fields = {"verdict": comparison.verdict, "elements": actual.size if actual else None}
    if found is None or judge is None:
        fields |= dict.fromkeys(_MEASURE_TYPES)
    else:
        floats = judge.dtypes[0].inexact or judge.dtypes[1].inexact
        fields |= {
            "mismatches": found.mismatches,
            "first_at": found.first_at,
            "max_abs": float(found.max_abs) if floats else found.max_abs,
            "max_abs_at": found.max_abs_at,
            "max_rel": found.max_rel,
            "max_ulp": found.max_ulp if floats else found.max_abs,
            "rtol": judge.tolerance.rtol,
            "atol": judge.tolerance.atol,
            "matched_nonfinite": found.matched_nonfinite,
            "rounded_to_zero": found.rounded_to_zero,
            "worst": [
                {"index": m.at, "actual": m.actual, "expected": m.expected} for m in found.worst
            ],
        }
    fields["why"] = why and why._asdict()
    return fields


def detail_lines(comparison: Comparison, name: str | None = None) -> Iterator[Line]:
    """Why a pair fails, its worst elements, and the smallest tolerance that would pass it."""
    found, judge = comparison.tally, comparison.judge
    if comparison.why:
        yield Line(f"  why: {comparison.why.kind}: {comparison.why.detail}", "warn")
    if found is None or judge is None or found.first_at is None:
        return
    for worst in found.worst:
        actual, expected = map(_element, (worst.actual, worst.expected), judge.dtypes)
        yield Line(f"  at {bracketed(worst.at)}: {actual}, expected {expected}")
    floats = judge.dtypes[0].inexact or judge.dtypes[1].inexact
    yield Line(f"  first at {bracketed(found.first_at)}; {_remedy(found, floats, name or '*')}")


def _element(value: complex, dtype: DType) -> str:
    """With enough digits to tell neighbouring values of the dtype apart."""
    return number(value, math.ceil(dtype.precision * math.log10(2)) + 1)


def _remedy(found: Tally, floats: bool, glob: str) -> str:
    if found.clashes:
        return f"no tolerance passes the {counted(found.clashes, 'NaN or infinite element')}"
    if not floats:
        atol = found.max_abs if found.max_abs < 2**53 else _rounded_up(found.max_abs)
        return f"would pass with --tol {shlex.quote(f'{glob}=0,{atol}')}"
    if not found.max_abs:
        return "the values are equal, but for signs of zero or NaN payloads"
    options = [
        f"--{name} {_rounded_up(largest)}"
        for name, largest in (("atol", found.max_abs), ("rtol", found.max_rel))
        if largest < 1e308
    ]
    return f"would pass with {' or '.join(options)}" if options else "no tolerance passes it"


def _rounded_up(value: float) -> str:
    """Three digits, and safely above a maximum that was found in float32."""

    return f"{float(Context(3, ROUND_CEILING).create_decimal(value * (1 + 1e-6))):.3g}"


def map_drawing(grid: MismatchMap) -> Drawing:
    def sign(share: float) -> str:
        return "." if not share else "#" if share == 1 else "+" if share < 0.5 else "*"

    cell = f"{grid.rows_per_cell} x {grid.columns_per_cell}"
    lines = [f"  map, {cell} to a cell (. none  + some  * most  # all mismatch)"]
    for row, shares in enumerate(grid.shares):
        lines.append(f"  {row * grid.rows_per_cell:>10} {''.join(map(sign, shares))}")
    return Drawing(lines)


def against_sections(place: Place, result: Tensor, comparison: Comparison) -> Iterator[Section]:
    found = comparison.tally
    text = f"against {place}: {comparison.verdict}"
    if found and found.mismatches:
        text += f" in {found.mismatches:,} of {counted(result.size, 'element')}"
    if found and found.max_abs:
        text += f", max_abs {number(found.max_abs)}"
    if place == result.place:
        text += " (both runs were on that one place)"
    yield Line(text, "good" if comparison.passed else "bad")
    yield from detail_lines(comparison)
