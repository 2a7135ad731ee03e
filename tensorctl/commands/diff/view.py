"""What `diff` says of two files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from tensorctl.commands.diff.advice import advice_lines
from tensorctl.commands.diff.divergence import divergence_sections
from tensorctl.commands.diff.fields import REPORT_TYPES, ROW_TYPES, row_fields, whole_fields
from tensorctl.commands.shared.checkpoint_view import caveat_lines, csv_rows, metadata_text
from tensorctl.commands.shared.comparison_view import detail_lines
from tensorctl.commands.shared.listing import Order
from tensorctl.options.declare import Option
from tensorctl.output.report import Drawing, Fields, Line, Report, Rows, Section, Table
from tensorctl.output.text import bracketed, cell, counted, number
from tensorctl_engine.analysis.diff.checkpoints import Diff, DiffOptions, DiffRow
from tensorctl_engine.analysis.diff.mismatch_map import mismatch_map
from tensorctl_engine.analysis.diff.verdict import Verdict
from tensorctl_engine.core.wording import some

_DETAILED_UNASKED = 5
_MOST_ULPS_SHOWN, _MOST_LONE_ROWS, _MOST_ROWS = 9999, 20, 100
_MEASURES = ("rel_l2", "cosine", "mismatches", "max_abs", "mean_abs", "max_rel", "max_ulp")
_LEAST_NEEDED_FIRST = ("mean_abs", "max_rel", "max_ulp", "cosine", "max_abs", "mismatches")


@dataclass
class Listing(Order):
    all: Annotated[
        bool, Option("--all", help="List every tensor, and the details of every failure.")
    ] = False
    map: Annotated[bool, Option("--map", help="Draw where the mismatches lie.")] = False


def diff_report(
    result: Diff, options: DiffOptions, listing: Listing, **columns: Sequence[object]
) -> Report:
    """`columns` are further fields, each with a value for each of `result.rows`."""
    if listing.map:
        columns["map"] = [_map(row) for row in result.rows]

    def fields(at: int) -> Fields:
        return row_fields(result.rows[at]) | {key: values[at] for key, values in columns.items()}

    rows = Rows(fields, range(len(result.rows)))
    order = listing.sorted(range(len(rows)), rows, ROW_TYPES)
    whole = {"tensors": Rows(fields, order[: listing.top]), **whole_fields(result)}
    return Report(
        whole,
        REPORT_TYPES,
        lambda: _sections(result, options, rows, order, listing),
        "tensors",
        # The second is no field, so that no --expect can replace it.
        {
            "verdict": all(row.passed for row in result.rows),
            "same metadata": result.metadata_passed,
        },
        all_rows=rows,
        csv_rows=lambda: csv_rows(whole),
    )


def _map(row: DiffRow) -> Fields | None:
    actual, expected, judge = row.pair.actual, row.pair.expected, row.comparison.judge
    if row.passed or not (actual and expected and judge and actual.tensor.size):
        return None
    return mismatch_map(actual.tensor, expected.tensor, judge)._asdict()


def _sections(
    result: Diff, options: DiffOptions, fields: Rows, order: Sequence[int], listing: Listing
) -> Iterator[Section]:
    rows, sort_field = result.rows, listing.field(ROW_TYPES)
    listed = [at for at in order if listing.all or sort_field or not rows[at].passed][: listing.top]
    plain = listing == Listing(map=listing.map)
    if course := result.course:
        yield from divergence_sections(course)
        if plain:  # hundreds of rows would scroll the answer away
            parting = course.divergence and course.steps[course.divergence.at].pair
            listed = [at for at in listed if rows[at].pair is parting]
    failing = [at for at in listed if _has_details(rows[at])]
    lone = [rows[at] for at in listed if not _has_details(rows[at])]
    listed, lone = (failing, lone) if plain and len(lone) > _MOST_LONE_ROWS else (listed, [])
    tabled = listed
    if plain:  # of too many, those with a cause are kept
        tabled = sorted(sorted(listed, key=lambda at: not rows[at].comparison.why)[:_MOST_ROWS])
    if tabled:
        yield _table([(rows[at], fields[at]) for at in tabled], sort_field and sort_field.path)
    if len(tabled) < len(listed):
        yield Line(f"--all lists {len(listed) - len(tabled):,} more")
    for verdict in dict.fromkeys(row.comparison.verdict for row in lone):
        names = [_name(row) for row in lone if row.comparison.verdict == verdict]
        yield Line(f"{verdict}: {some(names, 3)}{' (--all lists them)' * (len(names) > 3)}", "bad")
    if failing and (lone or len(tabled) < len(listed)):
        yield Line("")
    # After the first, only a cause or a shape adds much to the table.
    telling = failing[:1] + [at for at in failing[1:] if _has_cause_or_shape(rows[at])]
    detailed = failing if listing.all or listing.map else telling[:_DETAILED_UNASKED]
    for at in detailed:
        yield from _details(rows[at], fields[at], 3 if listing.all or len(detailed) == 1 else 1)
    if len(detailed) < len(failing):
        yield Line(f"--all gives the details of {len(failing) - len(detailed):,} more")
    if detailed and not listing.map:
        yield Line("")
    yield from _metadata_lines(result, in_full=listing.all or not result.metadata_passed)
    yield from caveat_lines(result.notes, result.unread)
    yield from advice_lines(result, options)
    yield Line(_summary(result), "good" if result.passed else "bad")


def _name(row: DiffRow) -> str:
    return row.pair.label or "(tensor)"


def _has_details(row: DiffRow) -> bool:
    return not row.passed and bool(row.comparison.why or (row.pair.actual and row.pair.expected))


def _has_cause_or_shape(row: DiffRow) -> bool:
    return bool(row.comparison.why) or row.comparison.verdict == Verdict.SHAPE


def _details(row: DiffRow, fields: Fields, most_elements: int) -> Iterator[Section]:
    yield Line(_name(row), "bad")
    yield Line(f"  {_headline(row, fields)}")
    yield from detail_lines(fields, row.comparison, most_elements)
    if row.pair.actual and row.pair.expected and fields["place"] != fields["expected_place"]:
        yield Line(f"  on {fields['place']}, and EXPECTED on {fields['expected_place']}")
    if fields.get("map"):
        yield _map_drawing(fields["map"])


def _table(entries: Sequence[tuple[DiffRow, Fields]], sorted_by: str | None) -> Table:
    keys = ["verdict", *_MEASURES, "encoding", "dtypes", "why"]
    if sorted_by in entries[0][1] and sorted_by not in (*keys, "name"):
        keys.append(sorted_by)
    if sorted_by != "max_ulp" and any((f["max_ulp"] or 0) > _MOST_ULPS_SHOWN for _, f in entries):
        keys.remove("max_ulp")  # steps are worth counting only between near values
    columns = {key: [_cell(fields, key) for _, fields in entries] for key in keys}
    columns = {key: cells for key, cells in columns.items() if set(cells) - {"-", ""}}
    return Table(
        ["name", *columns],
        list(zip([_name(row) for row, _ in entries], *columns.values(), strict=True)),
        [*_MEASURES, "elements", "nbytes"],
        [None if row.passed else "bad" for row, _ in entries],
        [key for key in (*_LEAST_NEEDED_FIRST, "encoding", "dtypes") if key != sorted_by],
    )


def _cell(fields: Fields, key: str) -> str:
    if key == "dtypes":
        differ = fields["verdict"] == Verdict.DTYPE
        return f"{fields['dtype']}, not {fields['expected_dtype']}" if differ else ""
    value = fields[key]
    if key == "why":
        return value["kind"] if value else ""
    if key == "encoding":
        return value or fields["expected_encoding"] or ""
    if key == "cosine" and value is not None:
        return f"{value:.6f}"
    if key == "mismatches" and value is not None:
        return f"{value:,}"
    return cell(value)


def _headline(row: DiffRow, fields: Fields) -> str:
    judge, verdict = row.comparison.judge, row.comparison.verdict
    if verdict == Verdict.SHAPE:
        return f"shape {bracketed(fields['shape'])}, expected {bracketed(fields['expected_shape'])}"
    if verdict == Verdict.DTYPE:
        return f"{fields['dtype']}, expected {fields['expected_dtype']}"
    if judge is None or not fields["mismatches"]:
        return verdict
    if judge.by_encoding:
        test = "differ by more than the encoding explains"
    elif judge.by_rounding and judge.coarser is not None:
        test = f"are not the other side rounded to {judge.dtypes[judge.coarser]}"
    elif judge.bitwise:
        test = "differ in their bits"
    else:
        test = f"differ (rtol {number(fields['rtol'], 3)}, atol {number(fields['atol'], 3)})"
    return f"{fields['mismatches']:,} of {counted(fields['elements'], 'element')} {test}"


def _map_drawing(grid: Fields) -> Drawing:
    def sign(share: float) -> str:
        return "." if not share else "#" if share == 1 else "+" if share < 0.5 else "*"

    size = f"{grid['rows_per_cell']} x {grid['columns_per_cell']}"
    lines = [f"  map, {size} to a cell (. none  + some  * most  # all mismatch)"]
    for row, shares in enumerate(grid["shares"]):
        lines.append(f"  {row * grid['rows_per_cell']:>10} {''.join(map(sign, shares))}")
    return Drawing(lines)


def _metadata_lines(result: Diff, *, in_full: bool) -> Iterator[Line]:
    """Two formats share few names, so what only one side has is listed by name alone."""
    tone = None if result.metadata_passed else "bad"
    alone: dict[str, list[str]] = {"ACTUAL": [], "EXPECTED": []}
    both = []
    for name, actual, expected in result.metadata:
        if in_full or None not in (actual, expected):
            both.append(f"{name} = {metadata_text(actual)}, expected {metadata_text(expected)}")
        else:
            alone["ACTUAL" if expected is None else "EXPECTED"].append(name)
    shown = both if in_full else both[: 2 * _DETAILED_UNASKED]
    yield from (Line(f"metadata: {text}", tone) for text in shown)
    if len(shown) < len(both):
        yield Line(f"metadata: --all lists {len(both) - len(shown):,} more that differ")
    for side, names in alone.items():
        if names:
            yield Line(f"metadata only in {side}: {some(names, 2)}")


def _summary(result: Diff) -> str:
    verdicts = Counter(
        row.comparison.verdict + (" (allowed)" if row.passed and not row.comparison.passed else "")
        for row in result.rows
    )
    text = f"{counted(len(result.rows), 'tensor')}: "
    text += ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.most_common())
    tallies = [row.comparison.tally for row in result.rows if row.comparison.tally]
    if matched := sum(found.matched_nonfinite for found in tallies):
        text += f"; {counted(matched, 'NaN or infinite element')} matched"
    if flushed := sum(found.rounded_to_zero for found in tallies):
        text += f"; {counted(flushed, 'value')} rounded to zero"
    return text if result.metadata_passed else f"{text}; the metadata differs"
