"""From a list of calls to its cases."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tensorctl_engine.check.calls.call_list import Call, CallList, read_calls
from tensorctl_engine.check.calls.excuses import FOR_ANY_CALL, FOR_OWN_CALLS
from tensorctl_engine.check.calls.families import CALL_FAMILIES, cases_of
from tensorctl_engine.check.calls.rounding import with_second_looks
from tensorctl_engine.check.calls.scripts import Form, Writer
from tensorctl_engine.check.calls.survey import Subject, survey
from tensorctl_engine.check.case import Case
from tensorctl_engine.check.dialect import Dialect
from tensorctl_engine.check.framework import Framework, Target
from tensorctl_engine.check.globs import may_match
from tensorctl_engine.check.runner.isolation import Workers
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
class CallPlan:
    """A list of calls, on one framework."""

    framework: Framework
    dialect: Dialect
    calls: Sequence[Call]
    own: bool
    """The calls are the user's."""

    @classmethod
    def of(cls, framework: Framework, own: CallList | None = None) -> "CallPlan":
        """For the user's `own` list, or else for the one that is shipped."""
        dialect = framework.dialect
        if dialect is None:
            raise UsageError(f"{framework.name} has no sweep; name another framework")
        listed = own or read_calls(LISTS / dialect.call_list)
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
            differences=[*FOR_ANY_CALL, *(FOR_OWN_CALLS if own else dialect.differences)],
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
        selected = {
            family: {c for c in self.calls if may_match(only, family, c.operation)}
            for family in CALL_FAMILIES
        }
        families = [family for family in CALL_FAMILIES if selected[family]]
        calls = [
            call for call in self.calls if any(call in selected[family] for family in families)
        ]
        ask = partial(workers.ask, "survey")
        surveys = {
            target.place: survey(Writer(target, self.dialect), calls, families, ask, self.own)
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
            for family in families if target.place in surveys else ["across"]:
                for subject in subjects:
                    if subject.call in selected[family]:
                        yield from write(family, writer, subject)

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
    if all(subject.error or subject.reference_error for subject in on_each_place):
        cause = next(each.reference_error for each in on_each_place if each.reference_error)
        raise UsageError(
            f"{line} has a reference that does not run: {cause[:300]}; "
            "mend it, with x0, x1... for the call's tensors"
        )
    if all(subject.error or subject.all_nan for subject in on_each_place):
        raise UsageError(
            f"{line} gives nothing but NaN, which would agree with itself on any layout; "
            "give its tensors values that it takes, as in float32[4,64](0.1, 0.9)"
        )
