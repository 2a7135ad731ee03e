"""What `copy` says of one copy, and of a matrix of them."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from tensorctl.commands.shared.tensor_view import reasons_unavailable
from tensorctl.output.report import Fields, Line, Section, Table
from tensorctl.output.text import byte_size, counted
from tensorctl_engine.core.named_layouts import LAYOUTS
from tensorctl_engine.core.place import Place
from tensorctl_engine.ops.copy import MODES
from tensorctl_engine.ops.probe import PlaceStatus
from tensorctl_engine.ops.verify import Cell, CopyOutcome, CopyVerdict

_SIGNS = {CopyVerdict.OK: "ok", CopyVerdict.REFUSED: "-", CopyVerdict.WRONG: "WRONG"}

OUTCOME_TYPES = {
    "mode": MODES,
    "verdict": CopyVerdict,
    "reason": str,
    "route": [str],
    "wrong": int,
    "gaps_touched": int,
    "bytes_moved": int,
    "seconds": float,
}
CELL_TYPES = {
    "from": Place,
    "to": Place,
    "layout": tuple(LAYOUTS),
    "to_layout": tuple(LAYOUTS),
    **OUTCOME_TYPES,
}


def copy_lines(outcome: CopyOutcome) -> Iterator[Line]:
    if outcome.verdict == CopyVerdict.OK:
        yield Line(f"ok: every element and every gap is right ({outcome.mode} copy)", "good")
    else:
        yield Line(f"{outcome.verdict}: {outcome.reason}", "bad")
    if outcome.route:
        moved = f"{byte_size(outcome.bytes_moved)} in {outcome.seconds * 1000:.1f} ms"
        yield Line(f"route: {', '.join(outcome.route)} ({moved})")


def cell_fields(cell: Cell) -> Fields:
    return {
        "from": cell.source_place,
        "to": cell.destination_place,
        "layout": cell.source_layout,
        "to_layout": cell.destination_layout,
        **cell.outcome._asdict(),
    }


def matrix_sections(cells: Sequence[Cell], left_out: Sequence[PlaceStatus]) -> Iterator[Section]:
    """Pairs of places whose grids are alike share one."""
    columns = list(dict.fromkeys(cell.destination_layout for cell in cells))
    pairs_by_grid: dict[tuple[tuple[str, ...], ...], list[str]] = {}
    for source, target in dict.fromkeys((c.source_place, c.destination_place) for c in cells):
        own = (c for c in cells if (c.source_place, c.destination_place) == (source, target))
        grid = tuple(
            (layout, *(_SIGNS[cell.outcome.verdict] for cell in row))
            for layout, row in itertools.groupby(own, lambda cell: cell.source_layout)
        )
        pairs_by_grid.setdefault(grid, []).append(f"{source} to {target}")
    for grid, pairs in pairs_by_grid.items():
        yield Line(", ".join(pairs))
        yield _grid_table(columns, grid)
    counts = Counter(cell.outcome.verdict for cell in cells)
    ok, refused, wrong = (counts[verdict] for verdict in _SIGNS)
    yield Line(
        f"{counted(len(cells), 'cell')}, mode {cells[0].outcome.mode}: "
        f"{ok} ok, {refused} refused (-), {wrong} wrong",
        "bad" if wrong else "good",
    )
    yield from (Line(f"left out: {reason}", "warn") for reason in reasons_unavailable(left_out))


def _grid_table(columns: Sequence[str], grid: Sequence[Sequence[str]]) -> Table:
    def part(start: int, stop: int) -> Table:
        rows = [[layout, *signs[start:stop]] for layout, *signs in grid]
        tones = ["bad" if "WRONG" in row else None for row in rows]
        return Table(["from / to", *columns[start:stop]], rows, tones=tones)

    halves = [part(start, start + 4) for start in range(0, len(columns), 4)]
    return part(0, len(columns))._replace(narrow=lambda: halves)
