"""tensorctl check: search installed frameworks for tensor bugs."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated

from tensorctl.commands.check.junit import write_junit
from tensorctl.commands.check.repros import write_repros
from tensorctl.commands.check.view import listing, report
from tensorctl.options.common import Only
from tensorctl.options.declare import Argument, Option
from tensorctl.output.report import Report
from tensorctl_engine.check.baseline import judge_run, read_baseline
from tensorctl_engine.check.case import Status
from tensorctl_engine.check.cases.api_config import read_config
from tensorctl_engine.check.frameworks import FRAMEWORKS
from tensorctl_engine.check.run import list_jobs, run_checks
from tensorctl_engine.check.selection import Selection, named_framework
from tensorctl_engine.check.sweep.calls import read_calls
from tensorctl_engine.core.errors import UsageError, choose
from tensorctl_engine.core.place import Place
from tensorctl_engine.io.atomic import refuse_overwriting

FAILABLE = ("warn", "unsupported", "skipped")
LONGEST_TIMEOUT = 86_400


@dataclass
class Scope:
    python: Annotated[
        str | None,
        Option(
            "--python",
            metavar="PATH",
            help="Probe this interpreter. It needs only the framework and NumPy.",
        ),
    ] = None
    place: Annotated[
        list[str] | None,
        Option("--place", metavar="PLACE", help="Run on this place only. Repeatable."),
    ] = None
    only: Only = None
    cases: Annotated[
        str | None,
        Option("--cases", metavar="FILE", help="Also run the lines of a PaddleAPITest config."),
    ] = None
    sweep: Annotated[
        bool,
        Option("--sweep", help="Also sweep the framework's whole surface. It takes minutes."),
    ] = False
    calls: Annotated[
        str | None,
        Option(
            "--calls",
            metavar="FILE",
            help="Sweep your own calls, and run nothing else. The file is code, and is run.",
        ),
    ] = None
    timeout: Annotated[
        int,
        Option(
            "--timeout",
            metavar="SECONDS",
            min=1,
            max=LONGEST_TIMEOUT,
            help="How long a case may take before it counts as hung.",
        ),
    ] = 30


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


def run(
    scope: Scope,
    results: Results,
    frameworks: Annotated[
        list[str] | None,
        Argument(
            metavar="[FRAMEWORK...]",
            help=f"Any of {', '.join(FRAMEWORKS)}. Default: all that are installed.",
        ),
    ] = None,
    list_cases: Annotated[bool, Option("--list", help="List the cases, and run none.")] = False,
) -> Report:
    """Search installed frameworks for tensor bugs. Exit 1 if a case fails or crashes.

    \b
    Examples:
      tensorctl check torch --repro repros
      tensorctl check paddle --python .venv/bin/python --only 'empty/*'
      tensorctl check paddle --sweep --baseline before-upgrade.json
      tensorctl check torch --calls calls.txt
    """
    for name, value in {**vars(scope), **vars(results)}.items():
        if value == "":  # an unset shell variable must not switch a gate off
            raise UsageError(f"--{name} was given an empty value; give it a path")
    selection = _selection(frameworks or [], scope)
    if not list_cases:
        inputs = (scope.cases, scope.calls, results.baseline)
        return _run(selection, results, [path for path in inputs if path])
    if any(vars(results).values()):
        raise UsageError("--list runs nothing, so it has no results to judge or write; drop it")

    return listing(list_jobs(selection))


def _words(texts: list[str] | None) -> list[str]:
    return [word for text in texts or () for word in text.strip(" ,").split(",")]


def _selection(names: list[str], scope: Scope) -> Selection:
    if scope.calls and (scope.sweep or scope.cases):
        other = "--sweep" if scope.sweep else "--cases"
        raise UsageError(f"--calls runs nothing else; give {other} in a run of its own")
    frameworks = {each.name: each for each in map(named_framework, _words(names))}
    return Selection(
        frameworks=list(frameworks.values()),
        places=[Place.parse(text) for text in scope.place or ()],
        only=_words(scope.only),
        python=scope.python and os.path.expanduser(scope.python),
        config=read_config(scope.cases) if scope.cases else (),
        timeout=scope.timeout,
        sweep=scope.sweep,
        calls=read_calls(scope.calls) if scope.calls else None,
    )


def _run(selection: Selection, results: Results, inputs: list[str]) -> Report:
    statuses = (*FAILABLE, "fail", "crash")
    fail_on = [Status(choose(word, statuses, "status")) for word in _words(results.fail_on)]
    baseline = read_baseline(results.baseline) if results.baseline else None
    if results.junit:
        refuse_overwriting(results.junit, inputs)
    gate = judge_run(run_checks(selection), selection, fail_on, baseline)

    def write_files(ok: bool, files: ExitStack) -> None:
        if results.repro:
            write_repros(results.repro, gate)
        if results.junit:
            write_junit(results.junit, gate)

    shown = report(gate, baseline is not None, results.repro, selection.calls is not None)
    return shown._replace(finish=write_files)
