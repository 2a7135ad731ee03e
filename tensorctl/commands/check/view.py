"""The report of a check: a summary by family, then the failures with like ones grouped."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import get_args

from tensorctl.commands.check.like_failures import (
    Harm,
    grouped,
    harm,
    is_loud,
    like_failures,
    operation_of,
    urgency,
)
from tensorctl.output.fields import Sometimes
from tensorctl.output.report import Fields, Line, Report, Section, Table, Types
from tensorctl.output.text import counted
from tensorctl_engine.check.baseline import Change, Gate, Row
from tensorctl_engine.check.calls.cases import NOT_APPLIED
from tensorctl_engine.check.case import DEFECTS, Status
from tensorctl_engine.check.result import Check, Job
from tensorctl_engine.core.place import Place
from tensorctl_engine.core.wording import some

LOST = "passed in the baseline, and was not there to run now"
LONGEST_VALUE = 140
MOST_NAMED = 6
MOST_SWEPT = 40
HEADINGS = {
    Harm.SILENT: "Silent wrong answers",
    Harm.LOUD: "Crashes and errors",
    Harm.ODD_INPUT: "On empty, 0-d or invalid input",
    Harm.NO_DEFECT: "Not counted as defects",
}

_CASE_TYPES = {"framework": str, "version": str, "place": Place, "id": str}
_CASE_TYPES |= {"reason": str, "call": str}
_WITH_BASELINE = "with --baseline"
_CHANGES = get_args(Change)
_ROW_TYPES = (
    _CASE_TYPES
    | {"status": Status, "expected": str, "got": str, "repro": str, "asks": str}
    | {"tried": str, "expected_from": str, "got_from": str}
    | {"was": Sometimes(Status, _WITH_BASELINE), "change": Sometimes(_CHANGES, _WITH_BASELINE)}
)
_BASELINE_TYPES = {**dict.fromkeys(_CHANGES, int), "lost": [_CASE_TYPES]}


def listing(jobs: Sequence[Job]) -> Report:
    rows = [
        {
            "framework": job.target.framework.name,
            "version": job.version,
            "place": str(job.target.place),
            "id": job.case.id,
            "reason": job.case.skip or job.case.not_applied,
            "script": job.script if job.case.steps or job.case.premise else None,
            "call": job.case.call,
        }
        for job in jobs
    ]
    headers = ["framework", "place", "id"]
    table = Table(headers, [[str(row[key]) for key in headers] for row in rows])
    skipped = sum(job.case.skip is not None for job in jobs)
    total = Line(f"{counted(len(jobs), 'case')}, of which {skipped:,} would be skipped")
    types = {"checks": [{**_CASE_TYPES, "script": str}]}
    return Report(
        {"checks": rows}, types, lambda: [table, total], "checks", row_name=itemgetter("id")
    )


def report(gate: Gate, has_baseline: bool, repro_folder: str | None, own_calls: bool) -> Report:
    """The results in `gate`. `own_calls` says that they are of the user's list of calls."""
    shown = judged(gate, has_baseline, {})
    return shown._replace(sections=lambda: _sections(gate, has_baseline, repro_folder, own_calls))


def judged(gate: Gate, has_baseline: bool, more_row_types: Types) -> Report:
    """The fields and the verdict, with nothing yet for people to read."""
    fields: Fields = {
        "checks": [
            vars(row.check) | {"was": row.was, "change": row.change}
            if has_baseline
            else vars(row.check)
            for row in gate.rows
        ]
    }
    clear = not any(row.blocks for row in gate.rows)
    # Under a key that is no field, so that no --expect can replace a baseline's judgement.
    verdicts = {"against baseline": clear and not gate.lost} if has_baseline else {"status": clear}
    if has_baseline:
        changes = Counter(row.change for row in gate.rows)
        counts = {change: changes[change] for change in _CHANGES}
        fields["baseline"] = {**counts, "lost": [key._asdict() for key in gate.lost]}
    types = {
        "checks": [{**_ROW_TYPES, **more_row_types}],
        "baseline": Sometimes(_BASELINE_TYPES, _WITH_BASELINE),
    }
    return Report(fields, types, list, "checks", verdicts, row_name=itemgetter("id"))


def finding(check: Check) -> str:
    """What a case that did not pass has to say, in one line."""
    seen = ", ".join(f"{label} {text}" for label, text in _results(check).items())
    return "; ".join(part for part in (check.tried or check.call, check.reason, seen) if part)


def _results(check: Check) -> dict[str, str]:
    """Each by what gave it."""
    if check.asks and is_loud(check):
        return {"got": check.got or ""}
    results = {check.expected_from: check.expected, check.got_from: check.got}
    return {label: text for label, text in results.items() if text}


def _sections(
    gate: Gate, has_baseline: bool, repro_folder: str | None, own_calls: bool
) -> Iterator[Section]:
    for rows in grouped(gate.rows, lambda row: (row.check.framework, row.check.place)):
        first = rows[0].check
        title = f"{first.framework} {first.version} on {first.place}"
        if all(row.check.status == Status.SKIPPED and not row.blocks for row in rows):
            yield Line(f"{title}: {counted(len(rows), 'case')} skipped ({first.reason})")
            yield Line("")
            continue
        yield Line(title)
        yield _summary(rows)
        yield from _failures(rows, own_calls)
        yield from _not_applied(rows) if own_calls else ()
        yield from _skips(rows)
        yield from _mended(rows)
    yield from closing_lines(gate, has_baseline, repro_folder)


def _summary(rows: Sequence[Row]) -> Table:
    families = list(grouped(rows, lambda row: row.check.family))
    cells = []
    for family in families:
        counts = Counter(row.check.status for row in family)
        cells.append([family[0].check.family, *(str(counts[each] or "") for each in Status)])
    tones = ["bad" if any(row.blocks for row in family) else None for family in families]
    headers = ["family", *Status]
    return Table(headers, cells, right_aligned=headers[1:], tones=tones)


def _failures(rows: Iterable[Row], own_calls: bool) -> Iterator[Line]:
    shown = (row for row in rows if row.blocks or row.check.status == Status.WARN)
    ordered = sorted(shown, key=lambda row: (not row.blocks, urgency(row.check)))
    sections = grouped(ordered, lambda row: harm(row.check))
    for section in sections:
        if len(sections) > 1:
            yield from (Line(f"== {HEADINGS[harm(section[0].check)]} =="), Line(""))
        for group in like_failures(section, own_calls):
            yield from _group_lines(group)
            yield Line("")


def _not_applied(rows: Iterable[Row]) -> Iterator[Line]:
    """Many a call refuses an empty or 0-d tensor, which is no gap in what was checked."""
    left_out = [
        row
        for row in rows
        if row.check.status == Status.UNSUPPORTED and row.check.family != "degenerate"
    ]
    for group in grouped(left_out, lambda row: (row.check.family, row.check.reason)):
        check, names = group[0].check, some(operations(group), MOST_NAMED)
        extent = "to" if NOT_APPLIED in check.id or "-dense-" in check.id else "in some cases of"
        yield Line(f"Not applied: {check.family}, {extent} {names} ({check.reason})")
    if left_out:
        yield Line("")


def _skips(rows: Iterable[Row]) -> Iterator[Line]:
    skipped = [row.check for row in rows if row.check.status == Status.SKIPPED and not row.blocks]
    # A config's lines are skipped one by one, under their numbers and the names of their APIs.
    groups = grouped(skipped, lambda check: re.sub(r"\d+|paddle\.\S+", "", check.reason or ""))
    for group in list(groups)[:MOST_NAMED]:
        call = f"{group[0].call}: " if group[0].asks else ""
        yield Line(f"Skipped: {call}{group[0].reason}{_and_more(group)}")
    if skipped:
        yield Line("")


def _and_more(group: Sequence[object]) -> str:
    return f" (and {len(group) - 1:,} more)" if len(group) > 1 else ""


def entry(row: Row, more: Mapping[str, str | None]) -> Iterator[Line]:
    """A case that did not pass, with `more` texts by their labels."""
    check = row.check
    was = f" (was {row.was})" if row.was and row.was != check.status else ""
    yield Line(f"{check.status.upper()}{was}  {check.id}", "bad" if row.blocks else "warn")
    texts = {"call": check.tried or check.call, "asks": check.asks, **_results(check)}
    for label, text in {**texts, **more, "note": check.reason}.items():
        if text:
            is_whole = label not in _results(check) or len(text) <= LONGEST_VALUE
            shortened = text if is_whole else f"{text[:LONGEST_VALUE]}..."
            yield Line(f"  {label:9} {shortened}")


def _group_lines(group: Sequence[Row]) -> Iterator[Line]:
    yield from entry(group[0], {})
    if len(group) > 1:
        spread = (
            (_spread(group, MOST_SWEPT) or _details(group))
            if group[0].check.asks
            else _spread(group)
        )
        yield Line(f"  and {len(group) - 1:,} more like it{spread}")


def operations(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(operation_of(row.check.id).partition("/")[2] for row in rows))


def _spread(rows: Iterable[Row], most: int = MOST_NAMED) -> str:
    names = operations(rows)
    return f", in {some(names, most)}" if len(names) > 1 else ""


def _details(group: Sequence[Row]) -> str:
    """How else one operation of a sweep fails."""
    _, *others = dict.fromkeys("-".join(row.check.id.split("-")[1:-1]) for row in group)
    return f", with {some(others, MOST_NAMED)}" if others else ""


def _mended(rows: Iterable[Row]) -> Iterator[Line]:
    mended = [row for row in rows if row.change == "mended"]
    for group in grouped(mended, lambda row: row.check.family):
        yield Line(f"MENDED  {group[0].check.id}{_and_more(group)}{_spread(group)}", "good")
    if mended:
        yield Line("")


def closing_lines(gate: Gate, has_baseline: bool, repro_folder: str | None) -> Iterator[Section]:
    for keys in grouped(gate.lost, lambda key: (key.framework, key.place)):
        where = f"{keys[0].framework} on {keys[0].place}"
        yield Line(f"{where}: {counted(len(keys), 'case')} {LOST}: {keys[0].id}", "bad")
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
    if any(counts[each] for each in DEFECTS):
        scripts = sum(row.check.repro is not None for row in gate.rows)
        yield Line(
            f"Wrote {counted(scripts, 'script')} to {repro_folder}"
            if repro_folder
            else "Add --repro DIR for a script that reproduces each defect."
        )
