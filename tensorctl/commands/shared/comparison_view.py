"""One comparison as fields and as text, for `diff` and for --against."""

import math
from collections.abc import Callable, Iterator

from tensorctl.output.fields import Elements, Indices
from tensorctl.output.report import Fields, Line
from tensorctl.output.text import bracketed, counted, number
from tensorctl_engine.analysis.diff.verdict import Comparison, Verdict, Why, WhyKind
from tensorctl_engine.core.layout import Index
from tensorctl_engine.core.place import Place
from tensorctl_engine.core.tensor import Tensor

WHOLE_ERRORS = ("rel_l2", "cosine", "mean_abs")
# In the order of the columns of CSV.
COMPARISON_TYPES = {
    "verdict": Verdict,
    "elements": int,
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
    "why": {"kind": WhyKind, "detail": str},
    **dict.fromkeys(WHOLE_ERRORS, float),
}


# What a pair that passes has only once it is measured.
MEASURED_FIELDS = COMPARISON_TYPES.keys() - {"verdict", "elements", "why"}


def comparison_fields(
    comparison: Comparison, actual: Tensor | None, position: Callable[[Index], Index] = tuple
) -> Fields:
    """`position` turns an index of what was compared into the one to report."""
    found, judge, why = comparison.tally, comparison.judge, comparison.why
    fields: Fields = dict.fromkeys(COMPARISON_TYPES)
    fields |= {"verdict": comparison.verdict, "elements": actual.size if actual else None}
    if found and judge and comparison.measured:
        floats = judge.dtypes[0].inexact or judge.dtypes[1].inexact
        fields |= {
            "mismatches": found.mismatches,
            "first_at": None if found.first_at is None else position(found.first_at),
            "max_abs": float(found.max_abs) if floats else found.max_abs,
            "max_abs_at": None if found.max_abs_at is None else position(found.max_abs_at),
            "max_rel": found.max_rel,
            "max_ulp": found.max_ulp if floats else found.max_abs,
            "rtol": judge.tolerance.rtol,
            "atol": judge.tolerance.atol,
            "matched_nonfinite": found.matched_nonfinite,
            "rounded_to_zero": found.rounded_to_zero,
            "worst": [
                {"index": position(m.at), "actual": m.actual, "expected": m.expected}
                for m in found.worst
            ],
            "rel_l2": found.rel_l2,
            "cosine": found.cosine,
            "mean_abs": found.mean_abs,
        }
        if judge.by_encoding:  # no tolerance applied, and no steps were counted
            fields |= dict.fromkeys(("rtol", "atol", "max_ulp"))
    fields["why"] = why and {"kind": why.kind, "detail": _detail(why)}
    return fields


def _detail(why: Why) -> str:
    return (
        f"within the slice [{why.within_slice}], {why.detail}" if why.within_slice else why.detail
    )


def detail_lines(fields: Fields, comparison: Comparison, most_elements: int) -> Iterator[Line]:
    """Why a pair fails, and its worst elements."""
    if comparison.why:
        yield Line(f"  why: {comparison.why.kind}: {_detail(comparison.why)}", "warn")
    if not (comparison.judge and comparison.tally and fields["worst"]):
        return
    # Enough digits to tell neighbouring values of each dtype apart.
    ours, theirs = (
        math.ceil(each.precision * math.log10(2)) + 1 for each in comparison.judge.dtypes
    )
    for worst in fields["worst"][:most_elements]:
        values = f"{number(worst['actual'], ours)}, expected {number(worst['expected'], theirs)}"
        yield Line(f"  at {bracketed(worst['index'])}: {values}")
    if most_elements > 1 and fields["mismatches"] > len(fields["worst"]):
        yield Line(f"  first at {bracketed(fields['first_at'])}")
    if not (comparison.tally.clashes or fields["max_abs"]):
        yield Line("  the values are equal, but for signs of zero or NaN payloads")


def against_lines(place: Place, result: Tensor, comparison: Comparison) -> Iterator[Line]:
    fields = comparison_fields(comparison, result)
    text = f"against {place}: {comparison.verdict}"
    if fields["mismatches"]:
        text += f" in {fields['mismatches']:,} of {counted(result.size, 'element')}"
    if fields["max_abs"]:
        text += f", max_abs {number(fields['max_abs'])}"
    if place == result.place:
        text += " (both runs were on that one place)"
    yield Line(text, "good" if comparison.passed else "bad")
    yield from detail_lines(fields, comparison, 3)
