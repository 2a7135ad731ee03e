"""What is wrong with a quantised tensor, and where, in words."""

from __future__ import annotations

from tensorctl_engine.analysis.diff.quantized.faults import Faults
from tensorctl_engine.analysis.diff.quantized.fit import Fit
from tensorctl_engine.analysis.diff.quantized.limits import Limits
from tensorctl_engine.analysis.diff.verdict import Why, WhyKind
from tensorctl_engine.backends.tally import Tally
from tensorctl_engine.core.errors import option
from tensorctl_engine.core.layout import Index
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.encodings.encoding import Encoding


def cause_of_faults(
    encoding: Encoding, limits: Limits, faults: Faults, fit: Fit, found: Tally, side: Side
) -> Why | None:
    """What the mismatches that `found` counts have in common. `side` is the quantised one."""
    if found.clashes == found.mismatches:
        return None
    if limits.is_calibrated:
        return unbounded(f"{encoding.name} is calibrated, so no step bounds its error")
    if 2 * len(faults.rows) * len(faults.columns) <= encoding.rows * encoding.columns:
        where = f"{_place(encoding, faults.rows, faults.columns)} of {side.name}"
        where += _what_is_there(encoding, faults, found.mismatches)
        return Why(WhyKind.CONFINED, f"{encoding.name} explains all but {where}")
    # Rounding by itself moves the slope by less than the squared sine.
    leaning = abs(fit.slope - 1) > max(fit.squared_sine, 0.005) and bool(limits.rounding)
    leaning |= abs(fit.slope - 1) > 0.3
    if leaning and fit.squared_sine < limits.usual_noise**2 and not found.clashes:
        return scaled_by(encoding, limits, fit, side)
    detail = f"{found.mismatches:,} values are further off than {encoding.name} explains"
    if not limits.rounding and fit.squared_sine < limits.usual_noise**2:
        kept = "order" if limits.keeps_order else "signs"
        detail += f": it keeps the {kept} of its originals" * limits.tests_each_value
    if not limits.noise and fit.squared_sine < 0.1:
        detail += f"; if it was calibrated, as by GPTQ or AWQ, give {option('max_rel_l2')}"
    return Why(WhyKind.ENCODING, detail)


def _what_is_there(encoding: Encoding, faults: Faults, mismatches: int) -> str:
    # The place is widened to whole groups, in which the other values may be right.
    group_width = encoding.group[1] if encoding.group[1] < encoding.columns else 0
    subject = "it is"
    if 2 * mismatches < len(faults.rows) * max(len(faults.columns), group_width):
        subject = "one value is" if mismatches == 1 else f"{mismatches:,} of its values are"
    if not faults.decoded_squares:
        return f", where {subject} zero"
    factor = faults.products / faults.original_squares if faults.original_squares else 0
    is_a_factor = mismatches > 2 and factor * faults.products > 0.9 * faults.decoded_squares
    if is_a_factor and abs(factor - 1) > 0.2:
        return f", where {subject} {factor:.2g} times the original"
    return ""


def scaled_by(encoding: Encoding, limits: Limits, fit: Fit, side: Side) -> Why:
    verdict = f"which {encoding.name} does not explain"
    noise = limits.noise
    # A slope of the encoder's own comes only with its noise.
    if noise and noise.slope and fit.squared_sine > (noise.tensor / 10) ** 2:
        low, high = (end + noise.lean * fit.squared_sine for end in noise.slope)
        verdict = f"where {encoding.name} gives {low:.3g} to {high:.3g}"
    return scaled(fit.slope, verdict, side)


def scaled(slope: float, verdict: str, side: Side) -> Why:
    detail = f"{side.name} is about {slope:.3g} times {side.other.name}, {verdict}"
    return Why(WhyKind.SCALED, detail)


def scale_too_large(encoding: Encoding, group: Index, peak: float) -> Why:
    """`group` is the scale's row and column among the scales."""
    (down, across), (height, width) = group, encoding.group
    rows = range(down * height, (down + 1) * height)
    columns = range(across * width, (across + 1) * width)
    return Why(
        WhyKind.ENCODING,
        f"the scale of {_place(encoding, rows, columns)} is too large for its values, which reach "
        f"only level {peak:.3g} of {encoding.name}",
    )


def unbounded(cause: str) -> Why:
    return Why(WhyKind.ENCODING, f"{cause}; give {option('max_rel_l2')}")


def _place(encoding: Encoding, rows: range, columns: range) -> str:
    """A rectangle in words, widened to the columns that share a scale."""
    width = encoding.group[1]
    if width >= encoding.columns >= 2 * len(columns):  # a few values under a whole row's scale
        width = 1
    columns = range(columns.start // width * width, -(-columns.stop // width) * width)
    parts = []
    for word, span, count in (("row", rows, encoding.rows), ("column", columns, encoding.columns)):
        first, last = span.start, min(span.stop, count) - 1
        if last - first + 1 < count:
            parts.append(f"{word} {first}" if last == first else f"{word}s {first} to {last}")
    return ", ".join(parts) or "the tensor"
