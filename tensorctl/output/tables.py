"""Laying out tables, and folding them to a terminal's width."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from tensorctl.output.report import Section, Table
from tensorctl.output.text import printable

_NARROWEST_FIRST_COLUMN = 12


def _column_widths(table: Table) -> list[int]:
    """With the two spaces that tabulate adds to a header, and the two between columns."""
    return [
        max([len(header) + 2, *(_width(printable(row[at])) for row in table.rows)]) + 2 * bool(at)
        for at, header in enumerate(table.headers)
    ]


def fitted(sections: Iterable[Section], width: int | None) -> Iterator[Section]:
    for section in sections:
        if isinstance(section, Table) and section.narrow and _too_wide(section, width):
            yield from fitted(section.narrow(), width)
        else:
            yield section


def _too_wide(table: Table, width: int | None) -> bool:
    return width is not None and sum(_column_widths(table)) > width


def text_lines(table: Table, width: int | None) -> Iterator[tuple[str, str | None]]:
    rows = [[printable(cell) for cell in row] for row in table.rows]
    set_apart = {}
    if width is not None:
        room = max(_NARROWEST_FIRST_COLUMN, width - sum(_column_widths(table)[1:]))
        for at, row in enumerate(rows):
            if _width(row[0]) > room:
                set_apart[at], row[0] = row[0], ""
    header, rule, *lines = tabulated(table, map(printable, table.headers), rows, "simple")
    yield from ((header, None), (rule, None))
    for at, line in enumerate(lines):
        tone = table.tones[at] if table.tones else None
        yield from ((text, tone) for text in (set_apart.get(at), line) if text)


def tabulated(table: Table, headers: Iterable[str], rows: list[list[str]], style: str) -> list[str]:
    """tabulate lays out the header and one row of stand-ins, whose places the real rows take.

    It spends 50 µs on a row, which for 20,000 tensors is more than reading them takes.
    """
    from tabulate import tabulate

    right = [header in table.right_aligned for header in table.headers]
    columns = [
        _padded(column, flag) for column, flag in zip(zip(*rows, strict=True), right, strict=True)
    ]
    align = ["right" if flag else "left" for flag in right]
    stand_ins = [["x" * _width(column[0]) for column in columns]]
    *lines, pattern = tabulate(stand_ins, list(headers), style, colalign=align).split("\n")
    template = re.sub("x+", "%s", pattern)
    return lines + [(template % cells).rstrip() for cells in zip(*columns, strict=True)]


def _padded(column: Sequence[str], to_the_right: bool) -> list[str]:
    pad = str.rjust if to_the_right else str.ljust
    widths = {cell: _width(cell) for cell in set(column)}
    widest = max(widths.values()) or 1
    return [pad(cell, widest + len(cell) - widths[cell]) for cell in column]


def _width(text: str) -> int:
    """In terminal cells."""
    if text.isascii():
        return len(text)
    import unicodedata

    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))
