"""Laying out tables, and folding them to a terminal's width."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from tensorctl.output.report import Section, Table
from tensorctl.output.text import markdown_text, printable

_NARROWEST_FIRST_COLUMN = 12


def fitted(sections: Iterable[Section], width: int | None) -> Iterator[Section]:
    """Each table without the columns that do not fit, or else what it offers in its place."""
    for section in sections:
        if width is None or not isinstance(section, Table):
            yield section
            continue
        widths = dict(enumerate(_column_widths(section)))
        spare = [section.headers.index(h) for h in section.dispensable if h in section.headers]
        room = width - sum(widths[at] for at in widths if at and at not in spare)
        if widths[0] > room and section.narrow:
            yield from fitted(section.narrow(), width)
            continue
        if widths[0] > room:  # no column goes for a cell that gets a line of its own even so
            firsts = (_width(row[0]) for row in section.rows)
            widths[0] = max((n for n in firsts if n <= room), default=_NARROWEST_FIRST_COLUMN)
        for at in spare:
            if sum(widths.values()) > width:
                del widths[at]
        headers, *rows = ([row[at] for at in widths] for row in (section.headers, *section.rows))
        yield section._replace(headers=headers, rows=rows)


def text_lines(table: Table, width: int | None) -> Iterator[tuple[str, str | None]]:
    """Each line, with its tone."""
    rows, set_apart = list(table.rows), {}
    if width is not None:
        room = max(_NARROWEST_FIRST_COLUMN, width - sum(_column_widths(table)[1:]))
        for at, (first, *others) in enumerate(rows):
            if _width(first) > room:
                set_apart[at], rows[at] = printable(first), ["", *others]
    header, rule, *lines = _tabulated(table, rows, printable, "simple").split("\n")
    yield from ((header, None), (rule, None))
    for at, line in enumerate(lines):
        tone = table.tones[at] if table.tones else None
        yield from ((text, tone) for text in (set_apart.get(at), line) if text)


def markdown(table: Table) -> str:
    return _tabulated(table, table.rows, markdown_text, "pipe")


def _tabulated(
    table: Table, rows: Sequence[Sequence[str]], escaped: Callable[[str], str], style: str
) -> str:
    from tabulate import tabulate  # with wcwidth, a fifth of a run that draws no table

    return tabulate(
        [[escaped(cell) for cell in row] for row in rows],
        [escaped(header) for header in table.headers],
        style,
        colalign=["right" if each in table.right_aligned else "left" for each in table.headers],
        disable_numparse=True,
        preserve_whitespace=True,
    )


def _width(cell: str) -> int:
    from wcwidth import wcswidth

    return wcswidth(printable(cell))


def _column_widths(table: Table) -> list[int]:
    """With the two spaces that tabulate adds to a header, and the two between columns."""
    return [
        max([len(header) + 2, *map(_width, set(cells))]) + 2 * bool(at)
        for at, (header, *cells) in enumerate(zip(table.headers, *table.rows, strict=True))
    ]
