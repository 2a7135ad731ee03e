"""The families of cases that each listed call is put to."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tensorctl_engine.check.calls import consistency, order, values
from tensorctl_engine.check.calls.cases import CaseMaker
from tensorctl_engine.check.calls.scripts import Writer
from tensorctl_engine.check.calls.survey import Subject
from tensorctl_engine.check.case import Case


class Family(NamedTuple):
    cases: Callable[[CaseMaker], Iterator[Case]]
    needs: str = ""
    """What a call lacks, if it has no case here. A call of the user's then says so."""
    takes_random_calls: bool = False
    """The others compare the values of two runs that draw their random numbers differently."""
    allows_for_rounding: bool = False
    """By itself, so that a failure needs no second look."""


CALL_FAMILIES = {
    "strided": Family(consistency.strided, takes_random_calls=True),
    "out": Family(consistency.out, "an out="),
    "inplace": Family(consistency.inplace, "mutable tensors", takes_random_calls=True),
    "degenerate": Family(consistency.degenerate, takes_random_calls=True),
    "gradient": Family(consistency.gradient, "a backward"),
    "position": Family(consistency.position, "an elementwise call on tensors of one shape"),
    "across": Family(consistency.across),
    "derivative": Family(values.derivative, "a backward", allows_for_rounding=True),
    "precision": Family(values.precision, "a wider dtype that runs", allows_for_rounding=True),
    "order": Family(order.order, "an axis whose order does not matter", allows_for_rounding=True),
    "reference": Family(values.reference, "== REFERENCE on the line", allows_for_rounding=True),
}


def cases_of(name: str, writer: Writer, subject: Subject) -> Iterator[Case]:
    """The cases of the family `name`. A call that does not run has one case, which says so."""
    if not (subject.runs or name == "strided"):
        return
    family = CALL_FAMILIES[name]
    reads_ndarrays = name == "across" and writer.dialect.to_host
    maker = CaseMaker(name, replace(writer, simple=subject.simple and not reads_ndarrays), subject)
    is_too_random = subject.varies and not family.takes_random_calls
    cases = [] if is_too_random else list(family.cases(maker))
    yield from cases
    if subject.own and family.needs and not cases:
        yield maker.not_applied(consistency.VARIES if is_too_random else f"it needs {family.needs}")
