"""What `diff` says of two files."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from tensorctl.commands.shared.comparison_view import (
    COMPARISON_TYPES,
    comparison_fields,
    detail_lines,
    map_drawing,
)
from tensorctl.output.fields import Indices, Sometimes
from tensorctl.output.report import Fields, Line, Section, Table
from tensorctl.output.text import bracketed, counted, number
from tensorctl_engine.analysis.diff.mismatch_map import MismatchMap
from tensorctl_engine.analysis.diff.run import Diff, DiffRow
from tensorctl_engine.core.dtypes import DType

_DETAILED_UNASKED = 5

ROW_TYPES = {
    "name": str,
    "dtype": DType,
    "shape": Indices,
    "finite": bool,
    **COMPARISON_TYPES,
    "expected_dtype": DType,
    "expected_shape": Indices,
    "map": Sometimes(
        {"rows_per_cell": int, "columns_per_cell": int, "shares": [[float]]}, "with --map"
    ),
}


def row_fields(row: DiffRow) -> Fields:
    actual, expected = (entry and entry.tensor for entry in (row.pair.actual, row.pair.expected))
    return {
        "name": row.pair.name,
        "dtype": actual and actual.dtype.name,
        "shape": actual and actual.shape,
        "finite": row.comparison.finite,
        **comparison_fields(row.comparison, actual),
        "expected_dtype": expected and expected.dtype.name,
        "expected_shape": expected and expected.shape,
    }


def diff_sections(
    result: Diff, maps: Mapping[str | None, MismatchMap], *, list_all: bool
) -> Iterator[Section]:
    if listed := [row for row in result.rows if list_all or not row.passed]:
        yield _table(listed)
    failing = [
        row for row in result.rows if not row.passed and row.pair.actual and row.pair.expected
    ]
    detailed = failing if list_all or maps else failing[:_DETAILED_UNASKED]
    for row in detailed:
        yield Line(f"{_name(row)}: {_headline(row)}", "bad")
        yield from detail_lines(row.comparison, row.pair.name)
        if row.pair.name in maps:
            yield map_drawing(maps[row.pair.name])
    if len(detailed) < len(failing):
        yield Line(f"--all gives the details of {len(failing) - len(detailed):,} more")
    entries = (
        entry for row in result.rows for entry in (row.pair.actual, row.pair.expected) if entry
    )
    yield from (Line(note, "warn") for note in dict.fromkeys(e.note for e in entries) if note)
    if result.suggested_rename and not result.passed:
        option = f"--rename {shlex.quote(str(result.suggested_rename))}"
        yield Line(f"the names differ by a prefix: try {option}", "warn")
    yield Line(_summary(result.rows), "good" if result.passed else "bad")


def _name(row: DiffRow) -> str:
    return "(tensor)" if row.pair.name is None else row.pair.name


def _table(rows: Sequence[DiffRow]) -> Table:
    headers = ["name", "verdict", "mismatches", "max_abs", "max_rel", "max_ulp", "why"]
    cells = []
    for row in rows:
        fields = comparison_fields(row.comparison, None)
        measures = [number(fields[key], 3) for key in headers[2:-1]]
        why = row.comparison.why.kind if row.comparison.why else ""
        cells.append([_name(row), row.comparison.verdict, *measures, why])
    tones = [None if row.passed else "bad" for row in rows]
    return Table(headers, cells, headers[2:-1], tones, ["max_ulp", "max_rel"])


def _headline(row: DiffRow) -> str:
    fields, judge = row_fields(row), row.comparison.judge
    if row.comparison.verdict == "shape":
        return f"shape {bracketed(fields['shape'])}, expected {bracketed(fields['expected_shape'])}"
    if judge is None:
        return (
            f"{fields['dtype']}, expected {fields['expected_dtype']}; --cast compares across dtypes"
        )
    if judge.by_rounding and judge.coarser is not None:
        test = f"are not the other side rounded to {judge.dtypes[judge.coarser]}"
    elif judge.bitwise:
        test = "differ in their bits"
    else:
        test = f"differ (rtol {number(fields['rtol'], 3)}, atol {number(fields['atol'], 3)})"
    return f"{fields['mismatches']:,} of {counted(fields['elements'], 'element')} {test}"


def _summary(rows: Sequence[DiffRow]) -> str:
    verdicts = Counter(
        row.comparison.verdict + (" (allowed)" if row.passed and not row.comparison.passed else "")
        for row in rows
    )
    text = f"{counted(len(rows), 'tensor')}: "
    text += ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.most_common())
    tallies = [row.comparison.tally for row in rows if row.comparison.tally]
    if matched := sum(found.matched_nonfinite for found in tallies):
        text += f"; {counted(matched, 'NaN or infinite element')} matched"
    if flushed := sum(found.rounded_to_zero for found in tallies):
        text += f"; {counted(flushed, 'value')} rounded to zero"
    return text
