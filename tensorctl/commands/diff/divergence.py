"""What `diff --first` says of a run: where it parts, and a drawing of the error along it."""

import math
from collections.abc import Iterator

from tensorctl.output.report import Drawing, Fields, Line, Section
from tensorctl.output.text import bracketed, counted, drawn_with, number
from tensorctl_engine.analysis.diff.divergence import Course, DivergenceKind, Step

DIVERGENCE_TYPES = {
    "name": str,
    "kind": DivergenceKind,
    "rel_l2": float,
    "before": float,
    "before_name": str,
}

_COLUMNS, _ROWS = 70, 8
_FEWEST_DRAWN = 4


def divergence_fields(course: Course) -> Fields | None:
    if course.divergence is None:
        return None
    step, before = course.steps[course.divergence.at], course.before
    return {
        "name": step.pair.name,
        "kind": course.divergence.kind,
        "rel_l2": step.rel_l2,
        "before": before and before.rel_l2,
        "before_name": before and before.pair.name,
    }


def divergence_sections(course: Course) -> Iterator[Section]:
    if course.divergence is None:
        yield Line(f"no divergence in {counted(len(course.steps), 'tensor')}{_peak(course)}")
    else:
        at, kind = course.divergence
        step, before = course.steps[at], course.before
        yield Line(f"the runs part at {_name(step)}", "bad")
        yield Line(f"  {_symptom(step, kind)}; it is tensor {at + 1:,} of {len(course.steps):,}")
        if before:
            yield Line(f"  just before, rel_l2 is {number(before.rel_l2, 3)} at {_name(before)}")
        if (tipped := course.tipped) and tipped.tally:
            elements = counted(tipped.tally.mismatches, "element")
            yield Line(f"  earlier, {_name(tipped)} differs in {elements}")
            yield Line("  noise can tip such a choice, so this may be no fault; compare in float32")
    if course.unpaired:
        yield Line(f"not followed: {counted(course.unpaired, 'tensor')} on one side only", "warn")
    if not course.recorded and len(course.steps) > 1:
        yield Line("neither side is a recording, so the order is taken from ACTUAL", "warn")
    if len(course.steps) >= _FEWEST_DRAWN and any(map(_error, course.steps)):
        yield _drawing(course)


def _name(step: Step) -> str:
    return step.pair.label or "(tensor)"


def _error(step: Step) -> float:
    return (step.rel_l2 or 0.0) if step.inexact else 0.0


def _peak(course: Course) -> str:
    worst = max(course.steps, key=_error)
    return f": rel_l2 reaches {number(_error(worst), 3)}, at {_name(worst)}" * bool(_error(worst))


def _symptom(step: Step, kind: DivergenceKind) -> str:
    if step.tally is None:
        sides = (step.pair.actual, step.pair.expected)
        actual, expected = (bracketed(side.tensor.shape) for side in sides if side)
        return f"its shape is {actual}, expected {expected}"
    if kind == DivergenceKind.NONFINITE:
        return f"NaN or infinity differs in {counted(step.tally.clashes, 'element')}"
    if kind == DivergenceKind.INTEGERS:
        return f"it differs in {counted(step.tally.mismatches, 'element')}"
    if kind == DivergenceKind.DRIFT:
        return f"rel_l2 has grown to {number(step.rel_l2, 3)} with no jump, so the cause is earlier"
    return f"rel_l2 jumps to {number(step.rel_l2, 3)}"


def _drawing(course: Course) -> Drawing:
    """Bars on a logarithmic scale. A column has the largest error of its tensors."""
    steps, at = course.steps, course.divergence.at if course.divergence else 0
    each = math.ceil(len(steps) / (_COLUMNS - 1))
    width = max(1, min(3, _COLUMNS // len(steps)))
    # A column starts at the divergence, so that the jump shows there and no sooner.
    starts = range(-(-at % each), len(steps), each)
    groups = [steps[max(0, start) : start + each] for start in starts]
    errors = [min(max(map(_error, group)), 1e9) for group in groups]
    powers = [math.log10(error) for error in errors if error]
    top = math.floor(max(powers)) + 1
    decades = min(max(top - math.floor(min(powers)), 3), 2 * _ROWS)
    rows_per_decade = _ROWS // decades or 0.5
    rows = math.ceil(decades * rows_per_decade)
    heights = [
        max(0.125, rows + (math.log10(error) - top) * rows_per_decade) if error else 0
        for error in errors
    ]
    eighths, axis = drawn_with(" ▁▂▃▄▅▆▇█", " ...:::##"), drawn_with("│└─", "|+-")
    lines = ["rel_l2"]
    for row in reversed(range(rows)):
        # A label is the value at the foot of its row.
        power = top - (rows - row) / rows_per_decade
        label = f"{10**power:.0e}".replace("e-0", "e-").replace("e+0", "e") * (power % 1 == 0)
        bars = (eighths[max(0, min(8, round(8 * (height - row))))] * width for height in heights)
        lines.append(f"{label:>6} {axis[0]}{''.join(bars)}".rstrip())
    foot = [axis[2] * width] * len(groups)
    if course.divergence:
        foot[starts.index(at)] = "^" * width
    lines.append(f"{'':>6} {axis[1]}{''.join(foot)}")
    scale = f", {each:,} tensors to a column" * (each > 1)
    return Drawing([*lines, f"{'':>8}in order of execution{scale}"])
