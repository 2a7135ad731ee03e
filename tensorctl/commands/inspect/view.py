"""What `inspect` says of the tensors in some files."""

from __future__ import annotations

import itertools
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from tensorctl.commands.shared.tensor_view import (
    LAYOUT_TYPES,
    MAX_VALUES,
    has_few_values,
    layout_fields,
    preview,
)
from tensorctl.output.fields import Elements, Indices, Sometimes, Unknown
from tensorctl.output.report import Fields, Line, Section, Table
from tensorctl.output.text import bracketed, byte_size, counted, number
from tensorctl_engine.analysis.inspection import Inspected
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import Undecodable

_LAYOUT = ("dtype", "shape", "strides", "place", "contiguous")
_SPREAD = ("min", "max", "mean", "std")
_COUNTS = ("zeros", "nan", "inf")
_FEW_ROWS = 12
_BARS, _ASCII_BARS = "·▁▂▃▄▅▆▇█", "._:-=+*#@"

_STATISTICS_TYPES = {
    "finite": bool,
    **dict.fromkeys(_COUNTS, int),
    **dict.fromkeys(("min", "max"), Elements()),
    **dict.fromkeys(("mean", "std"), float),
    "first_nonfinite": Indices,
}
ROW_TYPES = {
    **LAYOUT_TYPES,
    "undecodable": str,
    "file": Path,
    "note": str,
    "shares_storage_with": [str],
    **{key: Sometimes(kind, "without --no-stats") for key, kind in _STATISTICS_TYPES.items()},
    "hist": Sometimes([int], "with --hist"),
    "values": Sometimes(Elements(), f"with --values, for up to {MAX_VALUES:,} elements"),
}


def row_fields(
    item: Inspected, *, measured: bool, with_values: bool, with_histogram: bool
) -> Fields:
    saved, found = item.saved, item.statistics
    content = saved.content
    if isinstance(content, Undecodable):
        fields: Fields = {"name": saved.name, "dtype": content.dtype, "shape": content.shape}
        unknown = Unknown(
            f"{saved.name or saved.file} cannot be decoded ({content.reason}); "
            "leave it out with --skip"
        )
        fields = {key: unknown if fields.get(key) is None else fields[key] for key in LAYOUT_TYPES}
        fields["name"] = saved.name
        fields["undecodable"] = content.reason
    else:
        fields = layout_fields(content, saved.name)
        fields["undecodable"] = None
        if with_values and has_few_values(content):
            fields["values"] = content.tolist()
    fields["place"], fields["file"], fields["note"] = saved.saved_place, saved.file, saved.note
    fields["shares_storage_with"] = item.shares_storage_with
    if found is not None:
        fields["finite"] = found.finite
        fields |= found._asdict()
    elif measured:
        fields |= dict.fromkeys(_STATISTICS_TYPES, unknown)
    if with_histogram:
        fields["hist"] = item.histogram if found else unknown
    return fields


def is_problem(row: Fields) -> bool:
    return bool(row["undecodable"]) or row.get("finite") is False


def inspect_sections(
    items: Sequence[Inspected], rows: Sequence[Fields], shown: Sequence[int], *, with_values: bool
) -> Iterator[Section]:
    several_files = len({row["file"] for row in rows}) > 1
    if all(rows[at]["name"] for at in shown) and len({row["name"] for row in rows}) == len(rows):
        several_files = False  # shards, whose names say enough
    names = {at: _label(items[at], several_files) for at in shown}
    if shown:
        yield _table([names[at] for at in shown], [rows[at] for at in shown])
    for at in shown if with_values else ():
        if isinstance(tensor := items[at].saved.content, Tensor):
            yield preview(tensor, names[at])
    shared: set[tuple[str, str]] = set()
    for at in shown:
        row = rows[at]
        if row["shares_storage_with"] and (row["file"], row["name"]) not in shared:
            shared.update((row["file"], name) for name in row["shares_storage_with"])
            yield Line(f"{names[at]} shares its storage with {_some(row['shares_storage_with'])}")
    yield from (Line(note, "warn") for note in dict.fromkeys(row["note"] for row in rows) if note)
    yield from (_problem_line(names[at], rows[at]) for at in shown if is_problem(rows[at]))
    yield _summary(rows)


def _label(item: Inspected, with_file: bool) -> str:
    return item.saved.reference if with_file or item.saved.name is None else item.saved.name


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(str, names[:3])) + (" and others" if len(names) > 3 else "")


def _cell(row: Fields, key: str) -> str:
    value = row[key]
    if value is None or isinstance(value, Unknown):
        return "-"
    if key in ("shape", "strides"):
        return bracketed(value)
    if key == "hist":
        return _bars(value)
    if key == "contiguous":
        return "true" if value else "false"
    return str(value) if key in _LAYOUT else number(value, 3)


def _bars(counts: Sequence[int]) -> str:
    """Heights are logarithmic, so that a lone outlier shows beside a million ordinary values."""
    bars = _BARS if (sys.stdout.encoding or "").lower().startswith("utf") else _ASCII_BARS
    top = math.log1p(max(counts))
    return "".join(bars[math.ceil((len(bars) - 1) * (math.log1p(n) / top))] for n in counts)


def _columns(names: Sequence[str], rows: Sequence[Fields], keys: Sequence[str]) -> Table:
    cells = [
        [name, *[_cell(row, key) for key in keys]] for name, row in zip(names, rows, strict=True)
    ]
    tones = ["bad" if is_problem(row) else None for row in rows]
    return Table(["name", *keys], cells, _SPREAD + _COUNTS, tones)


def _table(names: Sequence[str], rows: Sequence[Fields]) -> Table:
    measures = [key for key in (*_SPREAD, *_COUNTS, "hist") if key in rows[0]]
    return _columns(names, rows, [*_LAYOUT, *measures])._replace(
        narrow=lambda: _narrow(names, rows, measures)
    )


def _narrow(names: Sequence[str], rows: Sequence[Fields], measures: list[str]) -> Iterator[Section]:
    """A few tensors get two tables. A model gets one, and what all its tensors share said once."""
    spread = [key for key in measures if key not in _COUNTS]
    if "hist" in spread:
        spread = ["min", "hist", "max"]
    if len(rows) <= _FEW_ROWS or not measures:
        yield _grouped(_columns(names, rows, _LAYOUT))
        if measures:
            counts = [key for key in _COUNTS if key == "zeros" or any(row[key] for row in rows)]
            yield _columns(names, rows, [*spread, *counts])
        return
    varying = [key for key in ("dtype",) if len({row[key] for row in rows}) > 1]
    yield _grouped(_columns(names, rows, [*varying, "shape", *spread]))
    ((place, _),) = Counter(row["place"] for row in rows).most_common(1)
    odd = [at for at, row in enumerate(rows) if row["place"] != place or not row["contiguous"]]
    if odd:
        yield _columns([names[at] for at in odd], [rows[at] for at in odd], _LAYOUT[1:])
    if len(odd) < len(rows):
        yield Line(f"{'The others' if odd else 'All'} are contiguous and on {place}.")


def _grouped(table: Table) -> Table:
    """Names that share a numbered prefix, such as `layers.11.`, are indented under it."""

    def prefix(entry: tuple[Sequence[str], str | None]) -> str:
        match = re.match(r".*?\.\d+\.(?=.)", entry[0][0])
        return match[0] if match else ""

    rows: list[Sequence[str]] = []
    tones: list[str | None] = []
    for heading, group in itertools.groupby(zip(table.rows, table.tones, strict=True), prefix):
        members = list(group)
        indented = bool(heading) and len(members) > 2
        if indented:
            rows.append([heading, *[""] * (len(table.headers) - 1)])
            tones.append(None)
        for (name, *cells), tone in members:
            rows.append([f"  {name.removeprefix(heading)}" if indented else name, *cells])
            tones.append(tone)
    return table._replace(rows=rows, tones=tones)


def _problem_line(name: str, row: Fields) -> Line:
    if row["undecodable"]:
        return Line(f"{name} cannot be decoded: {row['undecodable']}", "bad")
    kinds = [f"{row[key]:,} {word}" for key, word in (("nan", "NaN"), ("inf", "inf")) if row[key]]
    return Line(
        f"{name}: {' and '.join(kinds)}, first at {bracketed(row['first_nonfinite'])}", "bad"
    )


def _summary(rows: Sequence[Fields]) -> Line:
    decoded = [row for row in rows if not row["undecodable"]]
    parts = [
        counted(len(rows), "tensor"),
        counted(sum(math.prod(row["shape"]) for row in decoded), "element"),
        byte_size(sum(row["nbytes"] for row in decoded)),
    ]
    dtypes = Counter(row["dtype"] for row in decoded).most_common()
    parts += [f"{count:,} {dtype}" if len(dtypes) > 1 else dtype for dtype, count in dtypes]
    nonfinite = sum(row.get("finite") is False for row in rows)
    problems = [f"{nonfinite:,} with NaN or infinity"] * bool(nonfinite)
    problems += [f"{len(rows) - len(decoded):,} not decoded"] * (len(decoded) < len(rows))
    tone = "bad" if problems else "good" if "finite" in rows[0] else None
    if "finite" not in rows[0]:
        problems.append("values not read")
    return Line(f"{', '.join(parts)}; {', '.join(problems) or 'all finite'}", tone)
