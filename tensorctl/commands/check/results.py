"""The options by which `check` and `audit` judge their results, and write them to files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

from tensorctl.commands.check.junit import write_junit
from tensorctl.commands.check.repros import write_repros
from tensorctl.options.declare import Option
from tensorctl_engine.check.baseline import Gate, judge_run, read_baseline
from tensorctl_engine.check.case import Status
from tensorctl_engine.check.result import Check
from tensorctl_engine.core.errors import UsageError, choose
from tensorctl_engine.io.atomic import refuse_overwriting

FAILABLE = ("warn", "unsupported", "skipped")


@dataclass
class Results:
    baseline: Annotated[
        str | None,
        Option(
            "--baseline",
            metavar="FILE",
            help="An earlier --json report: fail only on what has got worse.",
        ),
    ] = None
    fail_on: Annotated[
        list[str] | None,
        Option("--fail-on", metavar="|".join(FAILABLE), help="Fail on these statuses too."),
    ] = None
    junit: Annotated[
        str | None, Option("--junit", metavar="FILE", help="Write a JUnit XML report.")
    ] = None
    repro: Annotated[
        str | None,
        Option("--repro", metavar="DIR", help="Write a stand-alone script for each defect."),
    ] = None


class Judge:
    """Made before a run, so that a bad option costs no time. `inputs` must not be overwritten."""

    def __init__(self, results: Results, inputs: Sequence[str]) -> None:
        refuse_empty(results)
        statuses = (*FAILABLE, "fail", "crash")
        self._fail_on = [
            Status(choose(word, statuses, "status")) for word in words(results.fail_on)
        ]
        self._baseline = read_baseline(results.baseline) if results.baseline else None
        self._results = results
        if results.junit:
            refuse_overwriting(results.junit, [*inputs, *filter(None, [results.baseline])])

    def gate(self, checks: Sequence[Check], covers: Callable[[str, str, str], bool]) -> Gate:
        """See `judge_run`."""
        return judge_run(checks, covers, self._fail_on, self._baseline)

    def write_files(self, gate: Gate, command: str) -> None:
        if self._results.repro:
            write_repros(self._results.repro, gate)
        if self._results.junit:
            write_junit(self._results.junit, gate, command)


def refuse_empty(options: object) -> None:
    """An unset shell variable must not switch a gate off."""
    for name, value in vars(options).items():
        if value == "":
            raise UsageError(f"--{name} was given an empty value; give it a path")


def words(texts: list[str] | None) -> list[str]:
    """Of an option that may be repeated, or hold several between commas."""
    return [word for text in texts or () for word in text.strip(" ,").split(",")]
