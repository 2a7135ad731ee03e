"""tensorctl check: search installed frameworks for tensor bugs."""

import os
from dataclasses import dataclass
from typing import Annotated

from tensorctl.commands.check.results import Judge, Results, refuse_empty, words
from tensorctl.commands.check.view import listing, report
from tensorctl.options.common import Only
from tensorctl.options.declare import Argument, Option
from tensorctl.output.report import Report
from tensorctl_engine.check.calls.call_list import read_calls
from tensorctl_engine.check.cases.api_config import read_config
from tensorctl_engine.check.execute import list_jobs, run_checks
from tensorctl_engine.check.frameworks import FRAMEWORKS
from tensorctl_engine.check.selection import Selection, named_framework
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.place import Place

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
            help="Check your own calls, and run nothing else. The file is code, and is run.",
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
    refuse_empty(scope)
    selection = _selection(frameworks or [], scope)
    judge = Judge(results, [path for path in (scope.cases, scope.calls) if path])
    if list_cases:
        if any(vars(results).values()):
            raise UsageError("--list runs nothing, so it has no results to judge or write; drop it")
        return listing(list_jobs(selection))
    gate = judge.gate(run_checks(selection), selection.covers)
    shown = report(gate, results.baseline is not None, results.repro, selection.calls is not None)
    return shown._replace(finish=lambda ok, files: judge.write_files(gate, "check"))


def _selection(names: list[str], scope: Scope) -> Selection:
    if scope.calls and (scope.sweep or scope.cases):
        other = "--sweep" if scope.sweep else "--cases"
        raise UsageError(f"--calls runs nothing else; give {other} in a run of its own")
    frameworks = {each.name: each for each in map(named_framework, words(names))}
    return Selection(
        frameworks=list(frameworks.values()),
        places=[Place.parse(text) for text in scope.place or ()],
        only=words(scope.only),
        python=scope.python and os.path.expanduser(scope.python),
        config=read_config(scope.cases) if scope.cases else (),
        timeout=scope.timeout,
        shipped_calls=scope.sweep,
        calls=read_calls(scope.calls) if scope.calls else None,
    )
