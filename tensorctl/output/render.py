"""The four output formats."""

import csv
import io
import itertools
import json
import os
import textwrap
from collections.abc import Iterable
from typing import TextIO

from tensorctl.output import tables
from tensorctl.output.report import Drawing, Fields, Line, Report, Section, Table
from tensorctl.output.text import bare, csv_text, markdown_text, printable, strict_json

_COLOURS = {"good": "32", "bad": "31", "warn": "33"}


def as_json(whole: Fields) -> str:

    return json.dumps(strict_json(whole), allow_nan=False) + "\n"


def as_csv(report: Report) -> str:
    """The JSON's rows, with nested fields under dotted names."""
    rows = report.csv_rows() if report.csv_rows else report.rows
    flat = [_flattened(strict_json(row)) for row in rows]
    named = flat or [_flattened(strict_json(row)) for row in report.judged_rows[:1]]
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
