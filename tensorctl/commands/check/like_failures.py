"""Ordering a check's failures by their harm, and grouping those that probably have one cause."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from enum import IntEnum
from typing import TypeVar

from tensorctl_engine.check.baseline import Row
from tensorctl_engine.check.case import DEFECTS, Status
from tensorctl_engine.check.result import Check

Item = TypeVar("Item")
# So many operations that fail alike on one layout share the code that handles it.
MANY_OPERATIONS = 12
ABOUT_LAYOUTS = ("strided", "out", "inplace")
# Any program can meet the first of these. The last need an unusual call.
LIKELIEST_FIRST = (
    *("gradient", "derivative", "reference", "precision", "order", "across", "strided", "view"),
    *("copy", "reduce", "position", "inplace"),
)
ERROR = r"(\w+(Error|Exception)\b|[A-Za-z_]\w*:).{0,60}"
# How a method, an in-place form or a second namespace spells the same operation.
SPELLING = r"(?<=/)(tensor|nn_functional|linalg|special)_|_$"


class Harm(IntEnum):
    """The worst first."""

    SILENT = 0
    LOUD = 1
    ODD_INPUT = 2
    NO_DEFECT = 3


def is_loud(check: Check) -> bool:
    return check.status == Status.CRASH or re.match(ERROR, check.got or "") is not None


def harm(check: Check) -> Harm:
    if check.status not in DEFECTS:
        return Harm.NO_DEFECT
    if check.family in ("degenerate", "empty") or check.expected == "an error":
        return Harm.ODD_INPUT
    return Harm.LOUD if is_loud(check) else Harm.SILENT


def urgency(check: Check) -> tuple[Harm, int]:
    """A key that sorts the most urgent first."""
    order = (*LIKELIEST_FIRST, check.family)
    return harm(check), order.index(check.family)


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> Collection[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()


def operation_of(case_id: str) -> str:
    return case_id.partition("-")[0]


def like_failures(rows: Iterable[Row], own_calls: bool = False) -> Iterator[list[Row]]:
    """Groups that probably have one cause each. With `own_calls`, no two names are one kernel."""

    def kernel(row: Row) -> str:
        name = operation_of(row.check.id)
        return name if own_calls else re.sub(SPELLING, "", name)

    for group in grouped(rows, _symptom):
        first, operations = group[0].check, grouped(group, kernel)
        if first.asks:  # of a listed call
            are_many = len(operations) > MANY_OPERATIONS and first.family in ABOUT_LAYOUTS
            have_one_excuse = first.reason and not own_calls
            yield from [group] if are_many or have_one_excuse else operations
        elif _cause(first):
            yield group
        else:  # wrong values: operations belong together where they fail on the very same inputs
            for alike in grouped(operations, _inputs):
                yield [row for operation in alike for row in operation]


def _inputs(rows: Iterable[Row]) -> frozenset[str]:
    return frozenset(row.check.id.partition("-")[2] for row in rows)


def _symptom(row: Row) -> tuple[Hashable, ...]:
    return row.check.status, row.change, row.check.family, row.check.asks, _cause(row.check)


def _cause(check: Check) -> str:
    """What went wrong, or nothing if that is just wrong values."""
    if check.asks and (kind := re.match(r"dtype|shape|\d+ results", check.got or "")):
        return kind[0]
    if check.status == Status.CRASH:  # how a damaged heap ends a process is down to chance
        return "a crash"
    if check.expected == "an error":
        return "no error"
    error = re.match(ERROR, check.got or "")
    return re.sub(r"[\d-]+", "", check.reason or (error[0] if error else ""))
