"""The four output formats."""

from __future__ import annotations

import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from tensorctl.output.report import Drawing, Fields, Line, Report, Section, Table
from tensorctl.output.text import bare, csv_text, markdown_text, printable, strict_json

_COLOURS = {"good": "32", "bad": "31", "warn": "33"}
_NARROWEST_FIRST_COLUMN = 12


def as_json(whole: Fields) -> str:
    import json

    return json.dumps(strict_json(whole), allow_nan=False) + "\n"


def as_csv(report: Report) -> str:
    """The JSON's rows, or its input and result, with nested fields under dotted names."""
    import csv

    rows = report.rows
    if report.subject == "result":
        roles = [role for role in ("input", "result") if role in report.fields]
        rest = {key: value for key, value in report.fields.items() if key not in roles}
        rows = [{"tensor": role, **report.fields[role]} for role in roles]
        rows[-1].update(rest)
    flat = [_flattened(strict_json(row)) for row in rows]
    named = flat or [_flattened(strict_json(row)) for row in (report.all_rows or ())[:1]]
    text = io.StringIO()
    writer = csv.DictWriter(text, {key: None for row in named for key in row}, lineterminator="\n")
    writer.writeheader()
    writer.writerows(flat)
    return text.getvalue()


def _flattened(fields: Fields, prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in fields.items():
        if isinstance(value, dict):
            flat.update(_flattened(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = "" if value is None else csv_text(bare(value))
    return flat


def as_markdown(sections: Iterable[Section]) -> str:
    blocks = []
    for section in sections:
        if isinstance(section, Table):
            rows = [[markdown_text(cell) for cell in row] for row in section.rows]
            headers = map(markdown_text, section.headers)
            blocks.append("\n".join(_tabulated(section, headers, rows, "pipe")))
        elif isinstance(section, Drawing):
            blocks.append("\n".join(f"    {printable(line)}" for line in section.lines))
        else:
            blocks.append(markdown_text(section.text.strip()))
    return "\n\n".join(blocks) + "\n"


def as_text(sections: Iterable[Section], stream: TextIO) -> str:
    width = terminal_width(stream)
    coloured = width is not None and not os.environ.get("NO_COLOR")
    paragraphs = []
    for are_lines, group in itertools.groupby(
        _fitted(sections, width), lambda each: isinstance(each, Line)
    ):
        blocks = [
            "\n".join(
                f"\x1b[{_COLOURS[tone]}m{line}\x1b[0m" if tone and coloured else line
                for line, tone in _toned_lines(section, width)
            )
            for section in group
        ]
        paragraphs.append(("\n" if are_lines else "\n\n").join(blocks))
    return "\n\n".join(paragraphs) + "\n"


def terminal_width(stream: TextIO) -> int | None:
    """None where the stream is no terminal, so that nothing is shortened, wrapped or coloured."""
    return (os.get_terminal_size(stream.fileno()).columns or 80) if stream.isatty() else None


def _toned_lines(section: Section, width: int | None) -> Iterable[tuple[str, str | None]]:
    if isinstance(section, Drawing):
        return [(printable(line), None) for line in section.lines]
    if isinstance(section, Line):
        text = printable(section.text)
        if width is None or len(text) <= width:
            return [(text, section.tone)]
        import textwrap

        indent = " " * (len(text) - len(text.lstrip()) + 2)
        lines = textwrap.wrap(text, width, subsequent_indent=indent, break_on_hyphens=False)
        return [(line, section.tone) for line in lines]
    return _table_lines(section, width)


def _column_widths(table: Table) -> list[int]:
    """With the two spaces that tabulate adds to a header, and the two between columns."""
    return [
        max([len(header) + 2, *(_width(printable(row[at])) for row in table.rows)]) + 2 * bool(at)
        for at, header in enumerate(table.headers)
    ]


def _fitted(sections: Iterable[Section], width: int | None) -> Iterator[Section]:
    for section in sections:
        if isinstance(section, Table) and section.narrow and _too_wide(section, width):
            yield from _fitted(section.narrow(), width)
        else:
            yield section


def _too_wide(table: Table, width: int | None) -> bool:
    return width is not None and sum(_column_widths(table)) > width


def _table_lines(table: Table, width: int | None) -> Iterator[tuple[str, str | None]]:
    rows = [[printable(cell) for cell in row] for row in table.rows]
    set_apart = {}
    if width is not None:
        room = max(_NARROWEST_FIRST_COLUMN, width - sum(_column_widths(table)[1:]))
        for at, row in enumerate(rows):
            if _width(row[0]) > room:
                set_apart[at], row[0] = row[0], ""
    header, rule, *lines = _tabulated(table, map(printable, table.headers), rows, "simple")
    yield from ((header, None), (rule, None))
    for at, line in enumerate(lines):
        tone = table.tones[at] if table.tones else None
        yield from ((text, tone) for text in (set_apart.get(at), line) if text)


def _tabulated(
    table: Table, headers: Iterable[str], rows: list[list[str]], style: str
) -> list[str]:
    """tabulate lays out the header and one row of stand-ins, whose places the real rows take.

    It spends 50 µs on a row, which for 20,000 tensors is more than reading them takes.
    """
    from tabulate import tabulate

    right = [header in table.right_aligned for header in table.headers]
    widths = [max(map(_width, column)) or 1 for column in zip(*rows, strict=True)]
    align = ["right" if flag else "left" for flag in right]
    stand_ins = [["x" * width for width in widths]]
    *lines, pattern = tabulate(stand_ins, list(headers), style, colalign=align).split("\n")
    template = re.sub("x+", "%s", pattern)
    pads = [str.rjust if flag else str.ljust for flag in right]
    columns = [
        [pad(cell, width + len(cell) - _width(cell)) for cell in column]
        for column, pad, width in zip(zip(*rows, strict=True), pads, widths, strict=True)
    ]
    return lines + [(template % cells).rstrip() for cells in zip(*columns, strict=True)]


def _width(text: str) -> int:
    """In terminal cells."""
    if text.isascii():
        return len(text)
    import unicodedata

    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))
