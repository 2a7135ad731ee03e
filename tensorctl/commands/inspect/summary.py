"""`inspect --summary`: a model on one screen."""

import heapq
from collections.abc import Iterator, Sequence

from tensorctl.commands.inspect.view import (
    Listed,
    closing_lines,
    is_problem,
    metadata_lines,
    tie_lines,
)
from tensorctl.output.folding import ANY_NUMBER, folded, with_count
from tensorctl.output.report import Fields, Line, Section, Table
from tensorctl.output.text import byte_size, cell, counted, drawn_with, number
from tensorctl_engine.core.dtypes import DTYPES

SCREEN_COLUMNS, _SCREEN_LINES = 80, 23  # one line is left for the prompt
_FEWEST_ROWS, _OUTLIERS, _BAR_CELLS = 6, 3, 6


def summary_sections(listed: Listed, most_rows: int | None) -> Iterator[Section]:
    lines = [
        *tie_lines(listed, 1),
        *_outlier_lines(listed),
        *metadata_lines(listed.checkpoint.metadata, in_full=False),
        *closing_lines(listed, 2),
    ]
    # The table's header takes two lines, and a blank one follows it.
    room = _SCREEN_LINES - 3 - sum(len(line.text) // (SCREEN_COLUMNS - 2) + 1 for line in lines)
    if listed.shown:
        table = _table(listed, most_rows + 1 if most_rows else max(room, _FEWEST_ROWS))
        # A name that leaves no room for its share gets a line of its own.
        while not most_rows and _FEWEST_ROWS < len(table.rows) > room - sum(
            len(row[0]) > SCREEN_COLUMNS - 9 for row in table.rows
        ):
            table = _table(listed, len(table.rows) - 1)
        yield table
    yield from lines


def _table(listed: Listed, most_rows: int) -> Table:
    def size(group: Sequence[int]) -> int:
        return sum(listed.items[at].unique_bytes for at in group)

    # `ln_1` and `ln_2` stay apart where there is room, and where numbers between dots fold.
    labels = listed.labels()
    names = {at: labels[at] for at in listed.shown}
    groups = folded(names)
    if len(groups) > most_rows or len(groups) == len(listed.shown):
        groups = folded(names, ANY_NUMBER)
    named = [(with_count(name, len(group)), group) for name, group in groups.items()]
    if len(named) > most_rows:
        kept = heapq.nlargest(most_rows - 1, named, lambda entry: size(entry[1]))
        rest = [at for entry in named if entry not in kept for at in entry[1]]
        named = [entry for entry in named if entry in kept]
        named.append((f"({counted(len(rest), 'other')})", rest))
    total, largest = size(range(len(listed.items))) or 1, max(size(g) for _, g in named) or 1
    table, tones = [], []
    for name, group in named:
        rows = [listed.rows[at] for at in group]
        peaks = [row["absmax"] for row in rows if isinstance(row.get("absmax"), int | float)]
        table.append(
            {
                "name": name,
                "dtype": _common([row["encoding"] or row["dtype"] for row in rows], "mixed"),
                "shape": _common([row["shape"] for row in rows], "various"),
                "absmax": number(max(peaks, default=None), 3),
                "bytes": byte_size(size(group)),
                "share": _percent(size(group) / total),
                "": _bar(size(group) / largest),
            }
        )
        tones.append("bad" if any(map(is_problem, rows)) else None)
    needless = {"dtype": {row["dtype"] for row in table} == {table[0]["dtype"]} - {"mixed"}}
    needless["absmax"] = "absmax" not in listed.rows[0]
    headers = [key for key in table[0] if not needless.get(key)]
    cells = [[row[key] for key in headers] for row in table]
    return Table(
        headers,
        cells,
        ["absmax", "bytes", "share"],
        tones,
        ["bytes", "absmax", "dtype", "", "shape"],
    )


def _common(values: Sequence[object], otherwise: str) -> str:
    return cell(values[0]) if len(set(values)) == 1 else otherwise


def _percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _bar(length: float) -> str:
    steps = drawn_with("▏▎▍▌▋▊▉█", "#")
    full, part = divmod(round(length * _BAR_CELLS * len(steps)), len(steps))
    return steps[-1] * full + steps[part - 1] * bool(part)


def _outlier_lines(listed: Listed) -> Iterator[Line]:
    def spread(row: Fields) -> str:
        peak = row["min"] if -row["min"] > row["max"] else row["max"]
        distance = f" ({number(abs(peak - row['mean']) / row['std'], 3)} std)" if row["std"] else ""
        return f"{number(peak, 3)}{distance}"

    rows, names = listed.rows, listed.labels()
    floats = (at for at in listed.shown if listed.items[at].statistics and rows[at]["absmax"])
    floats = (at for at in floats if DTYPES[rows[at]["dtype"]].inexact)
    largest = heapq.nlargest(_OUTLIERS, floats, lambda at: rows[at]["absmax"])
    texts = [spread(rows[at]) for at in largest]
    for position, (at, text) in enumerate(zip(largest, texts, strict=True)):
        label = "" if position else "outliers:"
        yield Line(f"{label:9} {text:{max(map(len, texts))}} in {names[at]}")
