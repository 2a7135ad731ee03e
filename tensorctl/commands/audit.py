"""tensorctl audit."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from tensorctl.commands.check.like_failures import grouped
from tensorctl.commands.check.repros import file_name
from tensorctl.commands.check.results import Judge, Results
from tensorctl.commands.check.view import closing_lines, entry, judged, operations
from tensorctl.options.common import ReportFile, check_report_file
from tensorctl.options.declare import Argument
from tensorctl.output.report import Line, Report, Section
from tensorctl_engine.check.baseline import Gate, Row
from tensorctl_engine.check.case import TESTED, Status
from tensorctl_engine.check.result import Check
from tensorctl_engine.core.place import Place
from tensorctl_engine.core.wording import some
from tensorctl_engine.io.atomic import atomic_write, refuse_overwriting
from tensorctl_engine.record.audit import Audit, audit_program
from tensorctl_engine.record.supervisor import NO_AGENT, how_it_ended

_ROW_TYPES = {"module": str, "file": Path, "line": int, "cause": str}
_ROW_TYPES |= {"backward_of": str, "times": int}
_MOST_UNCHECKED = 12


@dataclass(frozen=True)
class ProgramCheck(Check):
    """All the calls of one kind. It shows the first of those that fared worst."""

    module: str | None = None
    file: str | None = None
    line: int | None = None
    cause: str | None = None
    backward_of: str | None = None
    """For a kernel of PyTorch's backward pass, the operation whose gradient it is a part of."""
    times: int = 1


def run(
    command: Annotated[
        list[str], Argument(metavar="COMMAND", help="The program and its arguments, after --.")
    ],
    results: Results,
    report_file: ReportFile = None,
) -> Report:
    """Check each operation of a PyTorch or Paddle program against dense float64 on the CPU.

    The program runs unchanged, and the report goes to standard error. Exit 1 if an operation is
    wrong, or the program fails. A repro holds the program's own tensors.

    \b
    Examples:
      tensorctl audit -- python train.py --steps 2
      tensorctl audit --repro repros --report audit.txt -- python generate.py
    """
    check_report_file(report_file, command)
    if report_file and results.baseline:
        refuse_overwriting(report_file, [results.baseline])
    judge = Judge(results, [word for word in command if word != "-"])
    audit = audit_program(command, with_repros=results.repro is not None)
    checks = [_check(row) for row in audit.rows]
    was_tested = any(check.status in TESTED for check in checks)
    gate = judge.gate(checks, lambda *key: True) if was_tested else _unjudged(checks)

    def write_files(ok: bool, files: ExitStack) -> None:
        judge.write_files(gate, "audit")
        for check, row in zip(checks, audit.rows, strict=True):
            if results.repro and row["inputs"]:
                with atomic_write(os.path.join(results.repro, file_name(check, ".npz"))) as stream:
                    stream.write(row["inputs"])

    report = judged(gate, results.baseline is not None, _ROW_TYPES)
    return report._replace(
        fields={**report.fields, "exit_status": audit.status, "notes": audit.notes},
        types={**report.types, "exit_status": int, "notes": [str]},
        verdicts={**report.verdicts, "exit_status": audit.status == 0},
        sections=lambda: _sections(gate, audit, results),
        finish=write_files,
        report_to_stderr=True,
        report_file=report_file,
        no_verdict=None if was_tested or audit.status else _why_no_verdict(checks),
    )


def _check(row: Mapping[str, Any]) -> ProgramCheck:
    given = {field.name: row[field.name] for field in fields(ProgramCheck) if field.name in row}
    given.update(status=Status(row["status"]), place=str(Place.parse(row["place"])))
    return ProgramCheck(**given)


def _unjudged(checks: Sequence[Check]) -> Gate:
    return Gate([Row(check, blocks=False) for check in checks])


def _why_no_verdict(checks: Sequence[Check]) -> str:
    if checks:
        return f"no operation could be checked: {checks[0].reason}; see the rows for the others"
    return f"no operation was seen: the program ran none of PyTorch or Paddle eagerly, {NO_AGENT}"


def _sections(gate: Gate, audit: Audit, results: Results) -> Iterator[Section]:
    for rows in grouped(gate.rows, lambda row: row.check.framework):
        yield from (Line(f"audit of {rows[0].check.framework} {rows[0].check.version}"), Line(""))
        shown = [row for row in rows if row.blocks or row.check.status == Status.WARN]
        for row in sorted(shown, key=lambda row: not row.blocks):
            yield from entry(row, _site(row.check))
            yield Line("")
        yield from _unchecked(rows)
    yield from (Line(f"note: {note}", "warn") for note in audit.notes)
    if gate.rows:
        yield from closing_lines(gate, results.baseline is not None, results.repro)
    if audit.status:
        yield Line(f"the program {how_it_ended(audit.status)}", "bad")


def _site(check: Check) -> dict[str, str | None]:
    assert isinstance(check, ProgramCheck)
    file = check.file and check.file.removeprefix(os.getcwd() + os.sep)
    backward = check.backward_of and f"in the backward pass of {check.backward_of}"
    where = filter(None, [check.module, file and f"{file}:{check.line}", backward])
    return {"where": ", ".join(where), "cause": check.cause}


def _unchecked(rows: Sequence[Row]) -> Iterator[Line]:
    unchecked = [row for row in rows if row.check.status == Status.UNSUPPORTED]
    for group in grouped(unchecked, lambda row: row.check.reason):
        names = some(operations(group), _MOST_UNCHECKED)
        yield Line(f"Not checked: {names} ({group[0].check.reason})")
    if unchecked:
        yield Line("")
