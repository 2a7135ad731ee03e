"""A case is a short script. The text that runs is the text that is printed as its repro."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from textwrap import indent
from typing import NamedTuple

ID_PATTERN = r"[a-z]+/[a-z0-9_-]+"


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

# A verdict compares the script's `got` with its `expected`. None uses `assert`, which -O removes,
# and those for arrays compare shapes first, because NumPy's own assertions broadcast.
EQUAL = ("np.testing.assert_equal(got, expected)",)
SAME_ARRAY = (
    "np.testing.assert_equal((got.shape, got.dtype), (expected.shape, expected.dtype))",
    "np.testing.assert_array_equal(got, expected)",
)


def close(rtol: float, atol: float = 0) -> tuple[str, ...]:
    tolerances = f"rtol={rtol:g}" + (f", atol={atol:g}" if atol else "")
    return (
        "np.testing.assert_equal(got.shape, np.shape(expected))",
        f"np.testing.assert_allclose(got, expected, {tolerances})",
    )


def raises(call: str) -> tuple[str, ...]:
    """Any exception will do, so the steps should first show that a valid call works."""
    return (
        'expected = "an error"',
        "with np.testing.assert_raises(Exception):",
        f"    got = {call}",
    )


class Question(NamedTuple):
    """What a case asks, and what it calls the two results that it compares."""

    asks: str
    expected_from: str = "expected"
    """Of two runs that disagree either may be wrong, so each is named for what it is."""
    got_from: str = "got"


@dataclass(frozen=True, slots=True)
class Case:
    id: str
    """FAMILY/OPERATION-DETAILS. Baselines are keyed by it, so it never changes meaning."""
    steps: Sequence[str] = ()
    verdict: Sequence[str] = SAME_ARRAY
    preamble: Sequence[str] = ()
    """Imports and definitions, beyond the framework's own import."""
    alone: bool = False
    """It starts processes, or depends on what its process has done, so it gets a new one."""
    cards: int = 0
    """How many cards it is about. Such a case is listed, as skipped, where they are missing."""
    skip: str | None = None
    """Why it cannot run here."""
    not_applied: str | None = None
    """Why its family has nothing to ask of this call."""
    may_refuse: str | None = None
    """Why an error is a fair answer."""
    left_open: str | None = None
    """Why a wrong result is only a warning."""
    may_be_slow: bool = False
    """It is larger than what was asked for, so running out of time is only a warning."""
    premise: Sequence[str] = ()
    """What comes before the steps, and has to work for the question to arise at all."""
    call: str | None = None
    """The line of a list that it was made from."""
    tried: str | None = None
    """That call as this case makes it: with its sizes, its layouts and its `out`."""
    question: Question | None = None
    """Where its id does not say."""
    second_looks: Sequence["Case"] = ()
    """Tried if it fails. One that passes makes it a pass, or a warning if that is `left_open`."""

    def script(self, header: Sequence[str]) -> str:
        body = "\n".join([*self.premise, *self.steps, *self.verdict])
        if self.alone:  # a spawned child imports the script again
            body = 'if __name__ == "__main__":\n' + indent(body, "    ")
        return "\n".join([*header, *self.preamble, "", body, ""])

    def verdict_starts(self, script: str) -> int:
        """The line of the script from which an AssertionError is ours, not the framework's."""
        return _first_line(script, self.verdict)

    def in_premise(self, script: str, line: int) -> bool:
        rest = [*self.steps, *self.verdict]
        return _first_line(script, [*self.premise, *rest]) <= line < _first_line(script, rest)


def _first_line(script: str, ending: Sequence[str]) -> int:
    return script.count("\n") - sum(1 + lines.count("\n") for lines in ending) + 1


def case_id(family: str, *parts: object) -> str:
    return f"{family}/" + "-".join(str(part) for part in parts if part is not None)
