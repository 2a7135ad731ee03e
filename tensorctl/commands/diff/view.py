"""What `diff` says of two files."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from tensorctl.commands.diff.advice import advice_lines
from tensorctl.commands.diff.fields import REPORT_TYPES, ROW_TYPES, row_fields, whole_fields
from tensorctl.commands.diff.settings import settings_lines, settings_summary
from tensorctl.commands.shared.checkpoint_view import caveat_lines, csv_rows, metadata_text
from tensorctl.commands.shared.comparison_view import detail_lines
from tensorctl.commands.shared.listing import Order
from tensorctl.options.declare import LISTING, Option
from tensorctl.output.folding import ANY_NUMBER, folded, with_count
from tensorctl.output.report import Drawing, Fields, Line, Report, Rows, Section, Table
from tensorctl.output.text import bracketed, cell, counted, number
from tensorctl_engine.analysis.diff.checkpoints import Diff, DiffRow
from tensorctl_engine.analysis.diff.judges import rel_l2_limit
from tensorctl_engine.analysis.diff.mismatch_map import mismatch_map
from tensorctl_engine.analysis.diff.options import DiffOptions
from tensorctl_engine.analysis.diff.verdict import Verdict
from tensorctl_engine.core.tolerance import EXACT
from tensorctl_engine.core.wording import some

_DETAILED_UNASKED = 5
_MOST_ULPS_SHOWN = 9999
_MOST_ROWS_UNFOLDED = 10
_MOST_UNPAIRED_ROWS = 20
_MOST_ROWS = 100
_MEASURES = ("rel_l2", "cosine", "mismatches", "max_abs", "mean_abs", "max_rel", "max_ulp")
_LEAST_NEEDED_FIRST = ("mean_abs", "max_rel", "max_ulp", "cosine", "max_abs", "mismatches")


@dataclass
class Listing(Order):
    all: Annotated[
        bool,
        Option(
            "--all", section=LISTING, help="List every tensor, and the details of every failure."
        ),
    ] = False
    map: Annotated[
        bool, Option("--map", section=LISTING, help="Draw where the mismatches lie.")
    ] = False


class Group(NamedTuple):
    """One row of the table."""

    label: str
    at: int  # the position of the tensor that stands for the group
    tensors: int


def diff_report(
    result: Diff, options: DiffOptions, listing: Listing, **columns: Sequence[object]
) -> Report:
    """`columns` are further fields, each with a value for each of `result.rows`."""
    if listing.map:
        columns["map"] = [map_field(row) for row in result.rows]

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
        # The others are no fields, so that no --expect can replace them.
        {
            "verdict": all(row.passed for row in result.rows),
            "same metadata": result.metadata_passed,
            "same settings": result.settings.passed,
        },
        all_rows=rows,
        csv_rows=lambda: csv_rows(whole),
    )


def map_field(row: DiffRow) -> Fields | None:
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
    unpaired = [rows[at] for at in listed if not _has_details(rows[at])]
    if plain and len(unpaired) > _MOST_UNPAIRED_ROWS:
        listed = [at for at in listed if _has_details(rows[at])]
    else:
        unpaired = []
    if plain and len(listed) > _MOST_ROWS_UNFOLDED and not listing.map:
        groups = _alike(rows, listed)
    else:
        groups = [Group(_name(rows[at]), at, 1) for at in listed]
    tabled = groups
    if plain and len(groups) > _MOST_ROWS:  # those with a cause are kept
        kept = set(sorted(groups, key=lambda group: not rows[group.at].comparison.why)[:_MOST_ROWS])
        tabled = [group for group in groups if group in kept]
    if tabled:
        entries = [(group.label, rows[group.at], fields[group.at]) for group in tabled]
        yield rows_table(entries, sort_field and sort_field.path)
    if len(tabled) < len(listed):
        hidden = len(listed) - sum(group.tensors for group in tabled)
        folds = any(group.tensors > 1 for group in tabled)
        more = f"{hidden:,} more" if hidden else "each"
        yield Line("a folded row shows its worst tensor; " * folds + f"--all lists {more}")
    for verdict in dict.fromkeys(row.comparison.verdict for row in unpaired):
        names = [_name(row) for row in unpaired if row.comparison.verdict == verdict]
        hint = " (--all lists them)" if len(names) > 3 else ""
        yield Line(f"{verdict}: {some(names, 3)}{hint}", "bad")
    if listed and (unpaired or len(tabled) < len(listed)):
        yield Line("")
    yield from _failure_details(groups, rows, fields, options, listing)
    yield from settings_lines(result.settings, in_full=listing.all)
    yield from _metadata_lines(result, in_full=listing.all or not result.metadata_passed)
    yield from caveat_lines(result.notes, result.unread)
    yield from advice_lines(result)
    yield Line(_summary(result), "good" if result.passed else "bad")


def _alike(rows: Sequence[DiffRow], listed: Sequence[int]) -> list[Group]:
    """Failures with one verdict and one kind of cause, whose names differ only in numbers."""
    by_cause: dict[Hashable, dict[int, str]] = defaultdict(dict)
    for at in listed:
        found = rows[at].comparison
        by_cause[found.verdict, found.why and found.why.kind][at] = _name(rows[at])

    def error(at: int) -> float:
        found = rows[at].comparison.tally
        return (found.rel_l2 or 0) if found and found.norms.expected else 0

    groups = {}
    for names in by_cause.values():
        by_name = folded(names)
        if len(by_name) == len(names) > _MOST_ROWS_UNFOLDED:
            by_name = folded(names, ANY_NUMBER)
        for name, members in by_name.items():
            label = with_count(name, len(members))
            groups[members[0]] = Group(label, max(members, key=error), len(members))
    return [groups[first] for first in sorted(groups)]


def _failure_details(
    groups: Sequence[Group],
    rows: Sequence[DiffRow],
    fields: Rows,
    options: DiffOptions,
    listing: Listing,
) -> Iterator[Section]:
    """Each cause is told once, unless all failures were asked for."""
    failing = [group for group in groups if _has_details(rows[group.at])]
    by_cause: dict[Hashable, list[Group]] = defaultdict(list)
    for group in failing:
        row = rows[group.at]
        if listing.all or listing.map:
            by_cause[group.at].append(group)
        # After the first, only a cause or a shape adds much to the table.
        elif not by_cause or _has_cause_or_shape(row):
            by_cause[row.comparison.why or group.at].append(group)
    detailed = list(by_cause.values())[: None if listing.all or listing.map else _DETAILED_UNASKED]
    for first, *others in detailed:
        most_elements = 3 if listing.all or len(detailed) == 1 else 1
        yield from row_details(rows[first.at], fields[first.at], options, most_elements)
        if others:
            yield Line(f"  the same cause in {some([group.label for group in others], 3)}")
    if untold := sum(group.tensors for group in failing) - len(detailed):
        yield Line(f"--all gives the details of {untold:,} more")
    if detailed and not listing.map:
        yield Line("")


def _name(row: DiffRow) -> str:
    return row.pair.label or "(tensor)"


def _has_details(row: DiffRow) -> bool:
    return not row.passed and bool(row.comparison.why or (row.pair.actual and row.pair.expected))


def _has_cause_or_shape(row: DiffRow) -> bool:
    return bool(row.comparison.why) or row.comparison.verdict == Verdict.SHAPE


def row_details(
    row: DiffRow, fields: Fields, options: DiffOptions, most_elements: int
) -> Iterator[Section]:
    yield Line(_name(row), "bad")
    yield Line(f"  {_headline(row, fields, options)}")
    yield from detail_lines(fields, row.comparison, most_elements)
    if row.pair.actual and row.pair.expected and fields["place"] != fields["expected_place"]:
        yield Line(f"  on {fields['place']}, and EXPECTED on {fields['expected_place']}")
    if fields.get("map"):
        yield _map_drawing(fields["map"])


def rows_table(entries: Sequence[tuple[str, DiffRow, Fields]], sorted_by: str | None) -> Table:
    labels, rows, fields = zip(*entries, strict=True)
    keys = ["verdict", *_MEASURES, "encoding", "dtypes", "why"]
    if sorted_by and sorted_by in fields[0] and sorted_by not in (*keys, "name"):
        keys.append(sorted_by)
    if sorted_by != "max_ulp" and any((each["max_ulp"] or 0) > _MOST_ULPS_SHOWN for each in fields):
        keys.remove("max_ulp")  # steps are worth counting only between near values
    columns = {key: [_cell(each, key) for each in fields] for key in keys}
    columns = {key: cells for key, cells in columns.items() if set(cells) - {"-", ""}}
    return Table(
        ["name", *columns],
        list(zip(labels, *columns.values(), strict=True)),
        [*_MEASURES, "elements", "nbytes"],
        [None if row.passed else "bad" for row in rows],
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


def _headline(row: DiffRow, fields: Fields, options: DiffOptions) -> str:
    judge, verdict = row.comparison.judge, row.comparison.verdict
    if verdict == Verdict.SHAPE:
        return f"shape {bracketed(fields['shape'])}, expected {bracketed(fields['expected_shape'])}"
    if verdict == Verdict.DTYPE:
        return f"{fields['dtype']}, expected {fields['expected_dtype']}"
    if judge is None or not fields["mismatches"]:
        return verdict
    criteria = options.criteria(row.pair)
    limit = rel_l2_limit(judge.dtypes, criteria)
    if limit is not None and criteria.tolerance is None:
        if row.comparison.tally and (clashes := row.comparison.tally.clashes):
            return f"NaN or infinity differ in {counted(clashes, 'element')}"
        return f"rel_l2 is {number(fields['rel_l2'], 3)}, over the limit of {limit:g}"
    if judge.by_encoding:
        test = "differ by more than the encoding explains"
    elif judge.by_rounding and judge.coarser is not None:
        test = f"are not the other side rounded to {judge.dtypes[judge.coarser]}"
    elif judge.bitwise:
        test = "differ in their bits"
    elif judge.tolerance == EXACT:
        test = "differ"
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
    """What only one side has is listed by name alone, and not at all between two formats."""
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
        if names and result.one_format:
            yield Line(f"metadata only in {side}: {some(names, 2)}")


def _summary(result: Diff) -> str:
    verdicts = Counter(
        row.comparison.verdict + (" (allowed)" if row.passed and not row.comparison.passed else "")
        for row in result.rows
    )
    if not result.rows:
        return f"no tensors were compared; {settings_summary(result.settings)}"
    text = f"{counted(len(result.rows), 'tensor')}: "
    text += ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.most_common())
    tallies = [row.comparison.tally for row in result.rows if row.comparison.tally]
    if matched := sum(found.matched_nonfinite for found in tallies):
        text += f"; {counted(matched, 'NaN or infinite element')} matched"
    if flushed := sum(found.rounded_to_zero for found in tallies):
        text += f"; {counted(flushed, 'value')} rounded to zero"
    text += f"; {settings_summary(result.settings)}"
    return text if result.metadata_passed else f"{text}; the metadata differs"
