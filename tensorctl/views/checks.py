"""The report of a check: a summary by family, then the failures with like ones grouped."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from tensorctl.output.report import Drawing, Fields, Line, Report, Section, Table
from tensorctl.output.text import counted
from tensorctl_engine.conformance.gate import Gate, Row
from tensorctl_engine.conformance.result import Check, Job
from tensorctl_engine.conformance.status import DEFECTS, Status

Item = TypeVar("Item")
LOST = "passed in the baseline, and was not there to run now"
LONGEST_VALUE = 140
MOST_NAMED = 6


def listing(jobs: Sequence[Job]) -> Report:
    rows = [
        {
            "framework": job.target.framework.name,
            "version": job.version,
            "place": str(job.target.place),
            "id": job.case.id,
            "reason": job.case.skip,
            "script": job.script if job.case.steps else None,
        }
        for job in jobs
    ]
    headers = ["framework", "place", "id"]
    table = Table(headers, [[str(row[key]) for key in headers] for row in rows])
    skipped = sum(job.case.skip is not None for job in jobs)
    total = Line(f"{counted(len(jobs), 'case')}, of which {skipped:,} would be skipped")
    return Report({"checks": rows}, lambda: [table, total], "checks")


def report(gate: Gate, has_baseline: bool, repro_folder: str | None) -> Report:
    fields: Fields = {
        "checks": [
            vars(row.check) | ({"was": row.was, "change": row.change} if has_baseline else {})
            for row in gate.rows
        ]
    }
    clear = not any(row.blocks for row in gate.rows)
    # Under a key that is no field, so that no --expect can replace a baseline's judgement.
    verdicts = {"against baseline": clear and not gate.lost} if has_baseline else {"status": clear}
    if has_baseline:
        changes = Counter(row.change for row in gate.rows)
        counts = {change: changes[change] for change in ("excused", "regressed", "new", "mended")}
        fields["baseline"] = {**counts, "lost": [key._asdict() for key in gate.lost]}
    return Report(fields, lambda: _sections(gate, has_baseline, repro_folder), "checks", verdicts)


def finding(check: Check) -> str:
    """What a case that did not pass has to say, in one line."""
    seen = check.got and (f"expected {check.expected}, got " if check.expected else "") + check.got
    return "; ".join(part for part in (check.reason, seen) if part)


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> Iterable[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()


def _sections(gate: Gate, has_baseline: bool, repro_folder: str | None) -> Iterator[Section]:
    for rows in _grouped(gate.rows, lambda row: (row.check.framework, row.check.place)):
        first = rows[0].check
        title = f"{first.framework} {first.version} on {first.place}"
        if all(row.check.status == Status.SKIPPED and not row.blocks for row in rows):
            yield Line(f"{title}: {counted(len(rows), 'case')} skipped ({first.reason})")
            continue
        yield _summary(title, rows)
        shown = (row for row in rows if row.blocks or row.check.status == Status.WARN)
        groups = _grouped(shown, _likeness)
        for group in sorted(groups, key=lambda group: not group[0].blocks):
            yield from _group_lines(group)
        if mended := [row.check.id for row in rows if row.change == "mended"]:
            yield Drawing(["Mended since the baseline:", *_by_operation(mended)])
    for keys in _grouped(gate.lost, lambda key: key[:2]):
        where = f"{keys[0].framework} on {keys[0].place}"
        yield Line(f"{where}: {counted(len(keys), 'case')} {LOST}: {keys[0].id}", "bad")
    yield from _closing_lines(gate, has_baseline, repro_folder)


def _summary(title: str, rows: Sequence[Row]) -> Table:
    families = list(_grouped(rows, lambda row: row.check.family))
    cells = []
    for family in families:
        counts = Counter(row.check.status for row in family)
        cells.append([family[0].check.family, *(str(counts[each] or "") for each in Status)])
    tones = ["bad" if any(row.blocks for row in family) else None for family in families]
    headers = [title, *(each.value.replace("unsupported", "unsupp.") for each in Status)]
    return Table(headers, cells, headers[1:], None, tones)


def _operation(case_id: str) -> str:
    return case_id.partition("-")[0]


def _likeness(row: Row) -> Hashable:
    """One error message is one cause, whatever its numbers. Wrong values go by operation."""
    check = row.check
    error = re.match(r"(\w+(Error|Exception)\b|the process).{0,60}", check.got or "")
    cause = check.reason or (error and re.sub(r"[\d-]+", "", error[0]))
    return (
        check.status,
        row.change,
        check.family,
        cause or check.expected == "an error" or _operation(check.id),
    )


def _group_lines(group: Sequence[Row]) -> Iterator[Line]:
    row, check = group[0], group[0].check
    was = f" (was {row.was})" if row.was and row.was != check.status else ""
    yield Line(f"{check.status.upper()}{was}  {check.id}", "bad" if row.blocks else "warn")
    for label, text in (("expected", check.expected), ("got", check.got), ("note", check.reason)):
        if text:
            shortened = text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}..."
            yield Line(f"  {label:8}  {shortened}")
    if len(group) > 1:
        operations = list(dict.fromkeys(_operation(each.check.id) for each in group))
        names = [name.partition("/")[2] for name in operations[:MOST_NAMED]]
        spread = ", ".join(names) + (", ..." if len(operations) > MOST_NAMED else "")
        yield Line(f"  and {len(group) - 1:,} more like it, in {spread}")


def _by_operation(ids: Iterable[str]) -> list[str]:
    return [
        f"  {group[0]}" + (f" and {len(group) - 1:,} more" if len(group) > 1 else "")
        for group in _grouped(ids, _operation)
    ]


def _closing_lines(gate: Gate, has_baseline: bool, repro_folder: str | None) -> Iterator[Section]:
    counts = Counter(row.check.status for row in gate.rows)
    totals = ", ".join(f"{counts[each]:,} {each}" for each in Status if counts[each])
    bad = bool(gate.lost) or any(row.blocks for row in gate.rows)
    yield Line(f"{counted(len(gate.rows), 'case')}: {totals}", "bad" if bad else "good")
    if has_baseline:
        changes = Counter(row.change for row in gate.rows)
        yield Line(
            f"Against the baseline: {changes['regressed'] + len(gate.lost):,} regressed, "
            f"{changes['new']:,} new, {changes['excused']:,} excused, {changes['mended']:,} mended"
        )
    if defects := sum(counts[each] for each in DEFECTS):
        yield Line(
            f"Wrote {counted(defects, 'script')} to {repro_folder}"
            if repro_folder
            else "Add --repro DIR for a script that reproduces each defect."
        )
