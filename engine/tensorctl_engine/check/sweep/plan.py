"""From a list of calls to its cases."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tensorctl_engine.check.case import Case
from tensorctl_engine.check.framework import Framework, Target
from tensorctl_engine.check.runner.isolation import Workers
from tensorctl_engine.check.sweep.calls import Call, CallList, read_calls
from tensorctl_engine.check.sweep.dialects import DIALECTS, Dialect
from tensorctl_engine.check.sweep.differences import OWN_CALLS
from tensorctl_engine.check.sweep.rounding import with_second_looks
from tensorctl_engine.check.sweep.rules import RULES, cases_of
from tensorctl_engine.check.sweep.scripts import Form, Writer
from tensorctl_engine.check.sweep.survey import Subject, survey
from tensorctl_engine.core.errors import UsageError

LISTS = Path(__file__).with_name("lists")
ENVIRONMENT = {
    # M_PERTURB does not reach what comes from glibc's thread cache.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
    # Small tensors gain nothing from threads, and OpenMP hangs in a fork once it has used them.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


@dataclass
class Sweep:
    """A list of calls, on one framework."""

    framework: Framework
    dialect: Dialect
    calls: Sequence[Call]
    own: bool
    """The calls are the user's."""

    @classmethod
    def of(cls, framework: Framework, own: CallList | None = None) -> "Sweep":
        if framework.name not in DIALECTS:
            raise UsageError(f"{framework.name} has no sweep; those of {', '.join(DIALECTS)} do")
        dialect = DIALECTS[framework.name]
        listed = own or read_calls(LISTS / dialect.calls)
        listed_imports = dialect.imports or listed.imports
        if own:  # the user's modules may lie beside the list, or where the command runs
            folders = list(dict.fromkeys([own.folder, os.getcwd()]))
            listed_imports = [f"import sys\nsys.path[:0] = {folders}", *own.imports]
        for call in listed.calls:
            if "bfloat16" not in framework.dtypes and any(
                tensor.dtype == "bfloat16" for tensor in call.tensors
            ):
                raise UsageError(f"line {call.line}: {framework.name} has no bfloat16")
        imports = [framework.imports, *listed_imports]
        if dialect.environment:
            imports.insert(0, f"import os\nos.environ.update({dialect.environment})")
        adapter = replace(
            framework,
            imports="\n".join(dict.fromkeys(imports)),
            environment={**framework.environment, **ENVIRONMENT, **dialect.environment},
            # The frameworks' docs say nothing of the user's functions, whatever those are called.
            differences=OWN_CALLS if own else dialect.differences,
        )
        return cls(adapter, dialect, listed.calls, own is not None)

    @property
    def setup(self) -> str:
        """What the worker runs once, before it forks."""
        lazy = [
            f"try: import {name}\nexcept ImportError: pass" for name in self.dialect.lazy_modules
        ]
        return "\n".join([self.framework.imports, *lazy])

    def cases(
        self, targets: Sequence[Target], workers: Workers, only: Sequence[str]
    ) -> list[Iterator[Case]]:
        """Those of each target. `only` spares work; it leaves the exact choice to the caller."""
        selected = {rule: {c for c in self.calls if _may_match(only, rule, c)} for rule in RULES}
        rules = [rule for rule in RULES if selected[rule]]
        calls = [call for call in self.calls if any(call in selected[rule] for rule in rules)]
        ask = partial(workers.ask, "survey")
        surveys = {
            target.place: survey(Writer(target, self.dialect), calls, rules, ask, self.own)
            for target in targets
            if target.place in target.present
        }
        for tries in zip(*surveys.values(), strict=True) if self.own else ():
            _require_checkable(tries)
        write = with_second_looks if self.own else cases_of

        def cases_on(target: Target) -> Iterator[Case]:
            writer = Writer(target, self.dialect)
            untried = (Subject(call, Form(call.source, call.tensors)) for call in calls)
            subjects = surveys.get(target.place) or list(untried)
            for rule in rules if target.place in surveys else ["across"]:
                for subject in subjects:
                    if subject.call in selected[rule]:
                        yield from write(rule, writer, subject)

        return [cases_on(target) for target in targets]


def _require_checkable(on_each_place: Sequence[Subject]) -> None:
    """Or a line of the user's would be passed over, and the run would pass."""
    first = on_each_place[0]
    line = f"line {first.call.line} of the calls, {first.call.text},"
    if all(subject.error for subject in on_each_place):
        raise UsageError(
            f"{line} does not run even on dense tensors: {(first.error or '')[:300]}; "
            "mend it, or make it a comment"
        )
    if all(subject.error or subject.all_nan for subject in on_each_place):
        raise UsageError(
            f"{line} gives nothing but NaN, which would agree with itself on any layout; "
            "give its tensors values that it takes, as in float32[4,64](0.1, 0.9)"
        )


def _may_match(globs: Sequence[str], rule: str, call: Call) -> bool:
    """Whether a glob might match an id of this rule and call. It spares trying all the others."""

    def fits(glob: str, start: str) -> bool:
        literal = re.split(r"[*?[]", glob)[0]
        return start.startswith(literal) or literal.startswith(start)

    halves = (glob.strip().lower().partition("/") for glob in globs)
    return not globs or any(
        fits(family, f"{rule}/") and fits(rest, f"{call.operation}-") for family, _, rest in halves
    )
