"""Running a program while its operations are checked, and gathering what its processes found."""

import json
import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tensorctl_engine.record.supervisor import how_it_ended, supervise

Row = dict[str, Any]
# Of the results with one id, the last of these stands.
MILDEST_FIRST = ("unsupported", "pass", "warn", "fail", "crash")
# Any other signal comes from outside, and is no kernel's fault.
FAULTS = ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGBUS", "SIGILL")


@dataclass(frozen=True)
class Audit:
    status: int
    """The program's. It is negative for a signal."""
    rows: Sequence[Row]
    """One for each kind of call, as the listener wrote it, with the `times` that it was checked."""
    notes: Sequence[str]


def audit_program(command: Sequence[str], with_repros: bool) -> Audit:
    """Run `command` to its end. `with_repros`, a failure has a `repro` and its `inputs`."""
    with TemporaryDirectory(prefix="audit-") as folder:
        status = supervise(command, "audit", Path(folder), {"repros": with_repros})
        journals = [_read(path) for path in sorted(Path(folder).glob("*.jsonl"))]
        lines = [line for journal in journals for line in journal]
        results = [line for line in lines if "status" in line]
        notes = [line["note"] for line in lines if "note" in line]
        unfinished = [journal[-1] for journal in journals if journal and "running" in journal[-1]]
        died_of_a_fault = any(-status == getattr(signal, name, None) for name in FAULTS)
        for line in unfinished:
            if died_of_a_fault and len(unfinished) == 1:
                results.append(_crash(line, status))
            elif line["running"] == "copies":
                notes.append(f"a process ended while {line['call']} was being checked")
        rows = _worst_of_each(results)
        for row in rows:
            row["inputs"] = Path(row["inputs"]).read_bytes() if "inputs" in row else None
    return Audit(status, rows, list(dict.fromkeys(notes)))


def _read(journal: Path) -> list[Row]:
    """A process that was killed may have left half a line."""
    *whole, _ = journal.read_text(encoding="ascii").split("\n")
    return [json.loads(line) for line in whole]


def _crash(line: Row, status: int) -> Row:
    when = "as it made this call" if line["running"] == "program" else "as audit repeated this call"
    return {**line, "status": "crash", "got": f"the program {how_it_ended(status)} {when}"}


def _worst_of_each(results: Iterable[Row]) -> list[Row]:
    kinds: dict[tuple[str, str, str], list[Row]] = {}
    for row in results:
        kinds.setdefault((row["framework"], row["place"], row["id"]), []).append(row)
    return [
        {**max(rows, key=lambda row: MILDEST_FIRST.index(row["status"])), "times": len(rows)}
        for rows in kinds.values()
    ]
