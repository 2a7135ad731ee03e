"""What `inspect` says of each tensor in some files."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorctl.commands.shared.checkpoint_view import caveat_lines, metadata_text
from tensorctl.commands.shared.tensor_view import preview
from tensorctl.output.report import Fields, Line, Section, Table
from tensorctl.output.text import bracketed, byte_size, cell, counted, drawn_with
from tensorctl_engine.analysis.inspection import Inspected, Totals
from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.place import CPU
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.checkpoint import Checkpoint, MetadataValue

_LAYOUT = ("dtype", "encoding", "shape", "strides", "place", "contiguous")
_MEASURES = ("min", "max", "mean", "std", "zeros", "nan", "inf")
_FIT = ("absmax", "overflow", "underflow")
_NUMBERS = (*_MEASURES, *_FIT, "nbytes", "offset")
_LEAST_NEEDED_FIRST = ("zeros", "mean", "std", "absmax", "dtype", "shape")
_MOST_LINES, _FEW_ROWS = 5, 40


class Listed(NamedTuple):
    checkpoint: Checkpoint
    items: Sequence[Inspected]
    rows: Sequence[Fields]  # one for each item
    shown: Sequence[int]
    fits: DType | None
    sorted_by: str | None

    def labels(self) -> list[str]:
        """The names, with their files where they alone would not tell the tensors apart."""
        names = [row["name"] for row in self.rows]
        if all(names) and len(set(names)) == len(names):
            return names
        return [item.saved.reference for item in self.items]


def is_problem(row: Fields) -> bool:
    return bool(row["undecodable"]) or row.get("finite") is False or row.get("fits") is False


def listing_sections(listed: Listed, with_values: bool) -> Iterator[Section]:
    names, shown = listed.labels(), listed.shown
    whole = len(shown) == len(listed.checkpoint.tensors)
    if shown:
        yield from _tables([names[at] for at in shown], [listed.rows[at] for at in shown], listed)
    for at in shown if with_values else ():
        if isinstance(tensor := listed.items[at].saved.content, Tensor):
            yield preview(tensor, names[at])
    yield from metadata_lines(listed.checkpoint.metadata, in_full=whole)
    yield from tie_lines(listed, _MOST_LINES)
    yield from closing_lines(listed, _MOST_LINES)


def _tables(names: Sequence[str], rows: Sequence[Fields], listed: Listed) -> Iterable[Section]:
    """Every column for a few tensors, if there is room; else those that tell them apart."""
    measures = [*_FIT, "nan", "inf"] if listed.fits else _MEASURES
    keys = [key for key in (*_LAYOUT, *measures, "hist") if key in rows[0]]
    if not any(row["encoding"] for row in rows):
        keys.remove("encoding")
    if all(row["contiguous"] is not False for row in rows):
        keys = [key for key in keys if key not in ("strides", "contiguous")]
    if all(row["place"] == CPU for row in rows):
        keys.remove("place")
    if listed.sorted_by in rows[0] and listed.sorted_by not in (*keys, "name"):
        keys.append(listed.sorted_by)

    def columns(keys: Sequence[str], chosen: Sequence[int] = range(len(rows))) -> Table:
        cells = [[names[at], *[_cell(rows[at], key) for key in keys]] for at in chosen]
        tones = ["bad" if is_problem(rows[at]) else None for at in chosen]
        return Table(["name", *keys], cells, _NUMBERS, tones)

    def narrow() -> Iterator[Section]:
        ((place, _),) = Counter(row["place"] for row in rows).most_common(1)
        odd = [at for at, r in enumerate(rows) if r["place"] != place or r["contiguous"] is False]
        alike = [key for key in _LAYOUT[:2] if len({row[key] for row in rows}) == 1]
        silent = [key for key in _MEASURES[4:] if not any(row.get(key) for row in rows)]
        left_out = {*alike, *silent, *_LAYOUT[3:]} - {listed.sorted_by}
        table = columns([key for key in keys if key not in left_out])
        spare = [key for key in _LEAST_NEEDED_FIRST if key != listed.sorted_by]
        shortened = _grouped(table)._replace(dispensable=spare)
        yield table._replace(dispensable=spare[:1], narrow=lambda: [shortened])
        if odd:
            yield columns(_LAYOUT[2:], odd)._replace(dispensable=["shape"])
        shared = " ".join(rows[0][key] for key in alike if isinstance(rows[0][key], str))
        if "encoding" in keys and "dtype" in alike and shared:
            shared = f"read as {rows[0]['dtype']}" + (
                f" from {rows[0]['encoding']}" * ("encoding" in alike)
            )
        facts = [f"all are {shared}"] if shared else []
        if odd and len(odd) < len(rows):
            facts.append(f"the others are contiguous and on {place}")
        elif not odd and place != CPU:
            facts.append(f"all are on {place}")
        if facts:
            yield Line("; ".join(facts))

    return [columns(keys)._replace(narrow=narrow)] if len(rows) <= _FEW_ROWS else narrow()


def _cell(row: Fields, key: str) -> str:
    if key == "hist" and isinstance(row[key], list):
        # Heights are logarithmic, so that a lone outlier shows beside a million ordinary values.
        bars, top = drawn_with("·▁▂▃▄▅▆▇█", "._:-=+*#@"), math.log1p(max(row[key]))
        return "".join(bars[math.ceil(8 * (math.log1p(count) / top))] for count in row[key])
    return cell(row[key])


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


def metadata_lines(metadata: Mapping[str, MetadataValue], *, in_full: bool) -> Iterator[Line]:
    # The outermost names first: a step or a loss says more than an optimiser's settings.
    names = (
        sorted(metadata, key=lambda name: name.count("."))
        if len(metadata) > _FEW_ROWS
        else list(metadata)
    )
    entries = [f"{name} = {metadata_text(metadata[name])}" for name in names[:_FEW_ROWS]]
    if len(line := f"metadata: {', '.join(entries)}") < 80:
        yield from [Line(line)] if entries else []
    elif in_full:
        if len(names) > _FEW_ROWS:
            entries.append(f"and {len(names) - _FEW_ROWS:,} more, which --json lists")
        yield from (Line(text) for text in ("metadata:", *(f"  {each}" for each in entries), ""))
    else:
        yield Line(f"metadata: {some(names, 2)}")


def tie_lines(listed: Listed, most: int) -> Iterator[Line]:
    names, lines = listed.labels(), []
    seen: set[tuple[str, str | None]] = set()
    for at in listed.shown:
        row = listed.rows[at]
        if (others := row["shares_storage_with"]) and (row["file"], row["name"]) not in seen:
            seen.update((row["file"], name) for name in listed.items[at].saved.storage_views)
            lines.append(Line(f"{names[at]} shares its storage with {some(others, 2)}"))
    yield from lines[:most]
    if lines[most:]:
        yield Line(f"and {counted(len(lines) - most, 'more shared storage')}")


def closing_lines(listed: Listed, most_problems: int) -> Iterator[Line]:
    names, rows = listed.labels(), listed.rows
    yield from caveat_lines(listed.checkpoint.notes, listed.checkpoint.unread)
    problems = [at for at in listed.shown if is_problem(rows[at])]
    for position, at in enumerate(problems):
        if position < most_problems or rows[at]["undecodable"]:
            yield Line(f"{names[at]}{_problem(rows[at], listed.fits)}", "bad")
    yield _last_line(listed)


def _problem(row: Fields, fits: DType | None) -> str:
    if row["undecodable"]:
        return f" cannot be decoded: {row['undecodable']}"

    def counts(words: Mapping[str, str]) -> str:
        return " and ".join(f"{row[key]:,} {word}" for key, word in words.items() if row[key])

    if row["finite"]:
        return f": in {fits}, {counts({'overflow': 'would overflow', 'underflow': 'would be 0'})}"
    return f": {counts({'nan': 'NaN', 'inf': 'inf'})}, first at {bracketed(row['first_nonfinite'])}"


def _last_line(listed: Listed) -> Line:
    totals, measured = Totals.of(listed.items), "finite" in listed.rows[0]
    decoded = [row for row in listed.rows if not row["undecodable"]]
    unique = "element" if totals.unique_elements == totals.elements else "unique element"
    sizes = [counted(totals.tensors, "tensor"), counted(totals.unique_elements, unique)]
    sizes.append(byte_size(totals.bytes))
    kinds = Counter(row["encoding"] or row["dtype"] for row in decoded).most_common()
    sizes += [f"{count:,} {kind}" if len(kinds) > 1 else kind for kind, count in kinds]
    oddities = {
        "empty": sum(0 in row["shape"] for row in decoded),
        "all zero": sum(row.get("absmax") == 0 and row["finite"] for row in decoded),
    }
    faults = {
        "with NaN or infinity": sum(row.get("finite") is False for row in decoded),
        f"would not fit {listed.fits}": sum(row.get("fits") is False for row in decoded),
        "not decoded": totals.tensors - len(decoded),
    }
    odd, wrong = ([f"{n:,} {word}" for word, n in c.items() if n] for c in (oddities, faults))
    health = wrong or ["all finite"] * measured + [f"all fit {listed.fits}"] * bool(listed.fits)
    unread = sum(not each.set_aside for each in listed.checkpoint.unread)
    limits = [] if measured else ["values not read"]
    if unread:
        limits.append(f"{counted(unread, 'file')} not read")
    tone = "bad" if wrong else "warn" if unread else "good" if measured else None
    return Line("; ".join(", ".join(part) for part in (sizes, odd, health, limits) if part), tone)
