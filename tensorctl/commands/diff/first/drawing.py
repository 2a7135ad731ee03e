"""A drawing of the error along two runs."""

import math

from tensorctl.output.report import Drawing
from tensorctl.output.text import drawn_with
from tensorctl_engine.analysis.runs.links import Link
from tensorctl_engine.analysis.runs.result import RunsDiff

_COLUMNS = 70
_ROWS = 8
_FEWEST_DRAWN = 4


def error_of(link: Link) -> float:
    return (link.rel_l2 or 0.0) if link.inexact else 0.0


def error_drawing(result: RunsDiff) -> Drawing | None:
    """Bars on a logarithmic scale. A column has the largest error of its tensors."""
    links = result.followed
    if len(links) < _FEWEST_DRAWN or not any(map(error_of, links)):
        return None
    marked = result.divergence and result.divergence.at < len(links)
    at = result.divergence.at if result.divergence and marked else 0
    each = math.ceil(len(links) / (_COLUMNS - 1))
    width = max(1, min(3, _COLUMNS // len(links)))
    # A column starts at the divergence, so that the jump shows there and no sooner.
    first_start = at % each - each if at % each else 0
    starts = range(first_start, len(links), each)
    groups = [links[max(0, start) : start + each] for start in starts]
    errors = [min(max(map(error_of, group)), 1e9) for group in groups]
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
        label = f"{10**power:.0e}".replace("e-0", "e-").replace("e+0", "e")
        label = label if power.is_integer() else ""
        bars = (eighths[max(0, min(8, round(8 * (height - row))))] * width for height in heights)
        lines.append(f"{label:>6} {axis[0]}{''.join(bars)}".rstrip())
    foot = [axis[2] * width] * len(groups)
    if marked:
        foot[starts.index(at)] = "^" * width
    lines.append(f"{'':>6} {axis[1]}{''.join(foot)}")
    scale = f", {each:,} tensors to a column" if each > 1 else ""
    return Drawing([*lines, f"{'':>8}in order of execution{scale}"])
