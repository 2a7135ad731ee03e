"""What can be said of a case."""

from enum import StrEnum


class Status(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    CRASH = "crash"
    WARN = "warn"
    UNSUPPORTED = "unsupported"
    SKIPPED = "skipped"


DEFECTS = frozenset({Status.FAIL, Status.CRASH})
# The statuses of cases that were really put to the test. A run needs at least one.
TESTED = frozenset({Status.PASS, Status.WARN, *DEFECTS})
