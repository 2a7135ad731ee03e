"""Grouping a check's failures, so that one cause does not fill the screen."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import TypeVar

from tensorctl_engine.check.baseline import Row
from tensorctl_engine.check.case import Status

Item = TypeVar("Item")
# So many operations of a sweep that give the same wrong answer to one question share its cause.
MANY_OPERATIONS = 12


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> Collection[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()


def operation_of(case_id: str) -> str:
    return case_id.partition("-")[0]


def like_failures(rows: Iterable[Row], own_calls: bool = False) -> Iterator[list[Row]]:
    """Groups that probably have one cause each. A user's kernels are mended one by one."""
    for group in grouped(rows, _symptom):
        operations = grouped(group, lambda row: operation_of(row.check.id))
        if own_calls and len(operations) <= MANY_OPERATIONS:
            yield from operations
            continue
        if _symptom(group[0])[-1] or (group[0].check.asks and len(operations) > MANY_OPERATIONS):
            yield group
            continue
        # Wrong values: operations belong together where they fail on the very same inputs.
        for alike in grouped(operations, _inputs):
            yield [row for operation in alike for row in operation]


def _inputs(rows: Iterable[Row]) -> frozenset[str]:
    """In a sweep, the rest of an id is particular to one call."""
    details = ((row.check.id.partition("-")[2], row.check.asks) for row in rows)
    return frozenset(text.partition("-")[0] if swept else text for text, swept in details)


def _symptom(row: Row) -> tuple[Hashable, ...]:
    """It ends in what went wrong, unless that is just wrong values."""
    check = row.check
    error = re.match(r"(\w+(Error|Exception)\b|[A-Za-z_]\w*:).{0,60}", check.got or "")
    kind = re.match(r"dtype|shape|\d+ results|no answer|.*? SIG[A-Z]+", check.got or "")
    cause = (
        (check.asks and kind and kind[0])
        or check.status == Status.CRASH  # how a damaged heap ends a process is down to chance
        or check.expected == "an error"
        or re.sub(r"[\d-]+", "", check.reason or (error[0] if error else ""))
    )
    return check.status, row.change, check.family, check.asks, cause
