"""Which results fail a run: by their status, and against an earlier run's."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tensorctl_engine.check.case import DEFECTS, ID_PATTERN, Status
from tensorctl_engine.check.result import Check
from tensorctl_engine.check.selection import named_framework
from tensorctl_engine.core.errors import FileError, UsageError
from tensorctl_engine.core.place import Place
from tensorctl_engine.io.stores import read_location

HOW_TO_SAVE = "a baseline is the JSON report of an earlier check"
Change = Literal["excused", "regressed", "new", "mended"]


class Key(NamedTuple):
    framework: str
    place: str
    id: str


Baseline = Mapping[Key, Status]


class Row(NamedTuple):
    check: Check
    blocks: bool
    was: Status | None = None
    change: Change | None = None


@dataclass(frozen=True)
class Gate:
    rows: Sequence[Row]
    lost: Sequence[Key] = ()
    """Cases that passed in the baseline and were selected now, but were not there to run."""


def read_baseline(location: str) -> Baseline:
    path, content = read_location(location)
    try:
        rows = json.loads(content)["checks"]
        vacuous = _vacuous_passes(rows)
        entries = [(_key(row), status) for row in rows if (status := _status(row))]
        entries = [(key, status) for key, status in entries if key.id not in vacuous]
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FileError(f"the baseline {path} is not JSON ({error}); {HOW_TO_SAVE}") from error
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise FileError(f"{path} is not a report of check ({cause}); {HOW_TO_SAVE}") from error
    baseline = dict(entries)
    for key, status in entries:
        if baseline[key] != status:
            raise FileError(f"the baseline {path} gives {key.id} two statuses; {HOW_TO_SAVE}")
    return baseline


def _vacuous_passes(rows: Sequence[Mapping[str, str]]) -> set[str]:
    """A report of 0.2.0, whose rows have no `tried`, passed a call that had no backward.

    Such a call has no other case in that family.
    """
    old = [row for row in rows if "tried" not in row and str(row["id"]).startswith("gradient/")]
    cases = Counter((row["framework"], row["place"], row.get("call")) for row in old)
    return {
        row["id"]
        for row in old
        if (row["status"], cases[row["framework"], row["place"], row.get("call")]) == ("pass", 1)
        and "-dense-" in row["id"]
    }


def _status(row: Mapping[str, str]) -> Status | None:
    """A report of 0.1.0, whose rows have no `call`, judged two kinds of case more leniently."""
    status = Status(row["status"])
    if "call" not in row:
        if status == Status.WARN and str(row["id"]).startswith("empty/"):
            return Status.FAIL
        if status == Status.PASS and str(row["id"]).startswith("reduce/mean-long-"):
            return None
    return status


def _key(row: Mapping[str, object]) -> Key:
    """Strictly, since a passing case under a key that matches nothing would guard nothing."""
    case_id = str(row["id"])
    if not re.fullmatch(ID_PATTERN, case_id):
        raise ValueError(f"{case_id!r} is not the id of a case")
    return Key(named_framework(str(row["framework"])).name, str(Place.parse(row["place"])), case_id)


def judge_run(
    checks: Sequence[Check],
    covers: Callable[[str, str, str], bool],
    fail_on: Collection[Status] = (),
    baseline: Baseline | None = None,
) -> Gate:
    """Which `checks` fail the run: defects and those in `fail_on`, unless `baseline` has them.

    `covers` says whether the case with this framework, place and id was asked for.
    """
    failing = {*DEFECTS, *fail_on}
    if baseline is None:
        return Gate([Row(check, check.status in failing) for check in checks])
    now = {Key(check.framework, check.place, check.id): check for check in checks}
    if not now.keys() & baseline.keys():
        raise UsageError(
            "the baseline shares no case with this run; use one of the same framework and place"
        )
    rows = []
    for key, check in now.items():
        change = _change(baseline.get(key), check.status, check.status in failing)
        rows.append(Row(check, change in ("regressed", "new"), baseline.get(key), change))
    passed = (key for key, status in baseline.items() if status == Status.PASS)
    return Gate(rows, [key for key in passed if key not in now and covers(*key)])


def _change(was: Status | None, now: Status, failing: bool) -> Change | None:
    if was == Status.PASS and now != Status.PASS:
        return "regressed"
    if failing:
        no_worse = was == now or (was in DEFECTS and now in (*DEFECTS, Status.WARN))
        return "excused" if no_worse else "new"
    return "mended" if was in DEFECTS and now == Status.PASS else None
