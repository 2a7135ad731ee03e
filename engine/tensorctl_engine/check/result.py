"""The result of a case: its status, judged from what its script did and from the docs alone."""

import sys
from dataclasses import dataclass
from typing import Any

from tensorctl_engine.check.case import DEFECTS, Case, Status
from tensorctl_engine.check.difference import Difference
from tensorctl_engine.check.framework import Target
from tensorctl_engine.check.runner.interpreter import Outcome

LONGEST_TEXT = 400
# Errors that come from a slip in code, and so are never a clean refusal.
SLIPS = ("NameError", "UnboundLocalError", "AttributeError", "KeyError", "IndexError", "SystemExit")
QUIET_ENDS = ("the process exited with status 0", "SystemExit")
# What no framework is to blame for.
COMMON_DIFFERENCES = (
    Difference(
        "reduce/mean-long-*",
        "too little memory is free",
        "MemoryError|allocate memory|out of memory|RESOURCE_EXHAUSTED",
        Status.SKIPPED,
    ),
    Difference(
        "*/argm*", "this NumPy has no keepdims there", r"argm..(_dispatcher)?\(\) got an unexpected"
    ),
    Difference(
        "dlpack/*",
        "NumPy or the framework predates __dlpack__",
        "no attribute '(from_dlpack|__dlpack__)'",
    ),
)
# A library that ends the process with status 0, as LAPACK does, would make a repro pass.
MUST_REACH_THE_END = """\
import os, subprocess, sys
if "REPRO_IS_CHILD" not in os.environ:
    child = subprocess.run([sys.executable, __file__], env={**os.environ, "REPRO_IS_CHILD": "1"})
    sys.exit(0 if child.returncode == 77 else "the script did not reach its end")"""
REACHED_THE_END = """\
if __name__ == "__main__":
    sys.exit(77)
"""


@dataclass(frozen=True)
class Check:
    framework: str
    version: str
    place: str
    id: str
    status: Status
    expected: str | None = None
    got: str | None = None
    repro: str | None = None
    reason: str | None = None
    """Why it was skipped, or why it is not counted as a defect."""
    call: str | None = None
    """The line of a list that the case was made from."""
    asks: str | None = None
    tried: str | None = None
    """That call as the case made it."""
    expected_from: str = "expected"
    """What gave `expected`. Where that is just another run, it may be the wrong one of the two."""
    got_from: str = "got"

    @property
    def family(self) -> str:
        return self.id.partition("/")[0]


@dataclass(frozen=True, slots=True)
class Job:
    """A case, bound to the framework and place that it runs on."""

    target: Target
    version: str
    case: Case

    @property
    def script(self) -> str:
        return self.case.script(self.target.header)

    def check(self, status: Status, **details: Any) -> Check:
        name, place = self.target.framework.name, sys.intern(str(self.target.place))
        details |= {"call": self.case.call, "tried": self.case.tried}
        details |= self.case.question._asdict() if self.case.question else {}
        return Check(name, self.version, place, self.case.id, status, **details)

    def judge(self, outcome: Outcome, timeout: float) -> Check:
        if self.case.premise and not (outcome.died or outcome.error):
            return self.check(Status.PASS)  # listed calls have too many to keep their values
        script = self.script
        wrong = outcome.assertion and outcome.line >= self.case.verdict_starts(script)
        error = None if wrong else outcome.error
        reason: str | None
        if outcome.hung and self.case.may_be_slow:
            status, reason = Status.WARN, "it hangs at this size, or is only slow"
        elif outcome.died:
            status, reason = Status.CRASH, None
        elif outcome.error is None:
            status, reason = Status.PASS, None
        else:
            in_premise = self.case.in_premise(script, outcome.line)
            status, reason = self._excuse(error, outcome.got or "", in_premise)
        got = outcome.died or error or outcome.got
        expected = outcome.expected or "no error"
        repro = self._repro(outcome, timeout) if status in DEFECTS else None
        return self.check(
            status, expected=_cut(expected), got=_cut(got), repro=repro, reason=reason
        )

    def _excuse(self, error: str | None, got: str, in_premise: bool) -> tuple[Status, str | None]:
        """The status of an error, or of a wrong result where there is none."""
        for difference in (*self.target.framework.differences, *COMMON_DIFFERENCES):
            if difference.covers(self.case.id, error, got):
                return difference.status, difference.reason
        if in_premise:
            return Status.UNSUPPORTED, "the call is refused"
        if self.target.framework.leaves_nothing_open:
            return Status.FAIL, None
        if error and self.case.may_refuse and not error.startswith(SLIPS):
            return Status.UNSUPPORTED, self.case.may_refuse
        if not error and self.case.left_open:
            return Status.WARN, self.case.left_open
        return Status.FAIL, None

    def _repro(self, outcome: Outcome, time_limit: float) -> str:
        # Escaped, so that nothing in a version can end the comment.
        title = (
            f"{self.case.id} on {self.target.framework.name} {self.version}, {self.target.place}"
        )
        asks = self.case.question and self.case.question.asks
        comments = filter(None, [title, self.case.tried or self.case.call, asks])
        lines = [f"# {comment.encode('unicode_escape').decode()}" for comment in comments]
        ends_quietly = (outcome.died or outcome.error or "").startswith(QUIET_ENDS)
        if ends_quietly:
            lines.append(MUST_REACH_THE_END)
        if outcome.died:  # so that a repro that hangs, or whose death does, ends and fails
            lines += [
                "import faulthandler",
                f"faulthandler.dump_traceback_later({time_limit:g}, exit=True)",
            ]
        return "\n".join([*lines, self.script + REACHED_THE_END * ends_quietly])


def _cut(text: str | None) -> str | None:
    return text if text is None or len(text) <= LONGEST_TEXT else text[:LONGEST_TEXT] + "..."
