"""The loss and the gradients' norm, step by step, as bars."""

import math
from collections.abc import Iterator, Sequence

from tensorctl.output.text import drawn_with, number
from tensorctl_engine.record.watch.outcome import Point

_COLUMNS, _ROWS, _LABEL_WIDTH = 60, 4, 9
# Positive values that span more than this ratio are drawn by their logarithms.
_WIDEST_LINEAR_SPAN = 100
_NOT_FINITE = "!"


def drawings(history: Sequence[Point]) -> Iterator[list[str]]:
    """The lines of each curve that has a few finite values."""
    curves = {
        "loss": [(point.step, point.loss) for point in history],
        "norm of the gradients": [(point.step, point.gradient_norm) for point in history],
    }
    for title, points in curves.items():
        known = {step: value for step, value in points if value is not None}
        if sum(map(math.isfinite, known.values())) > 1:
            yield _curve(title, known)


def _curve(title: str, by_step: dict[int, float]) -> list[str]:
    steps, values = list(by_step), list(by_step.values())
    # The last step has a column to itself, and each other column shows its largest finite value.
    per_column = math.ceil((len(values) - 1) / (_COLUMNS - 1))
    earlier = values[:-1]
    groups = [earlier[at : at + per_column] for at in range(0, len(earlier), per_column)]
    columns = [max(filter(math.isfinite, each), default=None) for each in (*groups, values[-1:])]
    finite = [value for value in columns if value is not None]
    low, high = min(finite), max(finite)
    is_logarithmic = low > 0 and high > _WIDEST_LINEAR_SPAN * low
    scale = math.log if is_logarithmic else float
    span = scale(high) - scale(low) or 1
    heights = [
        None if value is None else 1 + (8 * _ROWS - 1) * (scale(value) - scale(low)) / span
        for value in columns
    ]
    eighths, axis = drawn_with(" ▁▂▃▄▅▆▇█", " ...:::##"), drawn_with("│└─", "|+-")
    lines = [title + " (logarithmic)" * is_logarithmic]
    for row in reversed(range(_ROWS)):
        label = {0: number(low, 3), _ROWS - 1: number(high, 3) * (high > low)}.get(row, "")
        bars = (
            _NOT_FINITE if height is None else eighths[max(0, min(8, round(height - 8 * row)))]
            for height in heights
        )
        lines.append(f"{label:>{_LABEL_WIDTH}} {axis[0]}{''.join(bars)}".rstrip())
    margin = " " * _LABEL_WIDTH
    legend = f"; {_NOT_FINITE} is not finite" * (None in heights)
    lines.append(f"{margin} {axis[1]}{axis[2] * len(columns)}")
    return [*lines, f"{margin}  steps {steps[0]} to {steps[-1]}{legend}"]
