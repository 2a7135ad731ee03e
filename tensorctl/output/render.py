"""The four output formats."""

import csv
import itertools
import json
import os
import textwrap
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import TextIO

from tensorctl.output import tables
from tensorctl.output.fields import OnDemand, Unknown
from tensorctl.output.report import Drawing, Fields, Line, Report, Rows, Section, Table
from tensorctl.output.text import bare, csv_text, markdown_text, printable, strict_json

_COLOURS = {"good": "32", "bad": "31", "warn": "33"}


def as_json(whole: Fields) -> Iterator[str]:
    """One object, in pieces, so that a long list of rows is never held as text."""
    for position, (key, value) in enumerate(whole.items()):
        yield f"{', ' if position else '{'}{json.dumps(key)}: "
        if isinstance(value, list | Rows):
            yield "["
            yield from (", " * bool(at) + _json(row) for at, row in enumerate(value))
            yield "]"
        else:
            yield _json(value)
    yield "}\n"


def _json(value: object) -> str:
    return json.dumps(strict_json(value), allow_nan=False)


def as_csv(report: Report) -> Iterator[str]:
    """The JSON's rows, with nested fields under dotted names."""
    rows = report.csv_rows() if report.csv_rows else report.rows
    header = {key: key for row in rows or report.judged_rows[:1] for key, _ in _flattened(row)}
    cells = ({key: _csv_cell(value) for key, value in _flattened(row)} for row in rows)
    # `writerow` returns what `write` does, which here is the line.
    writer = csv.DictWriter(SimpleNamespace(write=str), header, lineterminator="\n")
    return map(writer.writerow, itertools.chain([header], cells))


def _flattened(fields: Fields, prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif not isinstance(value, OnDemand):
            yield prefix + key, value


def _csv_cell(value: object) -> str:
    return "" if value is None or isinstance(value, Unknown) else csv_text(bare(value))


def as_markdown(sections: Iterable[Section]) -> str:
    blocks = []
    for section in sections:
        if isinstance(section, Table):
            blocks.append(tables.markdown(section))
        elif isinstance(section, Drawing):
            blocks.append("\n".join(f"    {printable(line)}" for line in section.lines))
        elif section.text:
            blocks.append(markdown_text(section.text.strip()))
    return "\n\n".join(blocks) + "\n"


def as_text(sections: Iterable[Section], width: int | None = None, coloured: bool = False) -> str:
    """With no width, nothing is left out or wrapped."""
    paragraphs = []
    for are_lines, group in itertools.groupby(
        tables.fitted(sections, width), lambda each: isinstance(each, Line)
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
    return (os.get_terminal_size(stream.fileno()).columns or 80) if stream.isatty() else None


def _toned_lines(section: Section, width: int | None) -> Iterable[tuple[str, str | None]]:
    if isinstance(section, Drawing):
        return [(printable(line), None) for line in section.lines]
    if isinstance(section, Line):
        text = printable(section.text)
        if width is None or len(text) <= width:
            return [(text, section.tone)]

        indent = " " * (len(text) - len(text.lstrip()) + 2)
        lines = textwrap.wrap(text, width, subsequent_indent=indent, break_on_hyphens=False)
        return [(line, section.tone) for line in lines]
    return tables.text_lines(section, width)
