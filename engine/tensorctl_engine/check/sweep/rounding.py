"""A second look at a failed case of the user's: is a result only what rounding left of a zero?

Nobody has reviewed the sizes of those results, so each is judged at its own. One that is zero in
exact arithmetic has no size but its rounding, which another layout changes wholly.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod, sqrt
from textwrap import indent

from tensorctl_engine.check.case import Case
from tensorctl_engine.check.sweep.rules import cases_of
from tensorctl_engine.check.sweep.scripts import USUAL_FLOOR, Writer, tolerance
from tensorctl_engine.check.sweep.survey import Subject

HALVES = {"bfloat16": "float32", "float16": "float32"}
SINGLES = {"float32": "float64", "complex64": "complex128"}
# The case runs with its inputs nudged, then in a wider dtype if the kernel takes one.
PROBES = """\
def altered(data, dtype):
    return np.array(data * (1 + {rtol} / 10 * rng.uniform(-1, 1, data.shape)), dtype)
{nudged}
nudged, altered = wanted, np.array
try:
{widened}
    wide = [np.maximum(abs(a), abs(b)) for a, b in zip(found, wanted)]
except Exception:
    wide = list(map(np.zeros_like, nudged))"""
# A nudge changes the result wholly, and the two are no further apart than that. A nudge does so to
# the residue of a quantisation too, but a wider dtype leaves that as large as it was.
IS_ROUNDING = """\
def may_be_set_aside(got, expected, nudged, wide):
    size = abs(expected).max() + abs(nudged).max()
    changes = abs(expected - nudged).sum() > abs(expected).sum() / 4
    near = abs(got - expected).max() <= max(2 * size, {least})
    return changes and near and size < {most} and abs(wide).max() < max(size / 50, {most_wide})"""
# One layout may round far more than the other. Exact zeros may mean that the kernel did not run.
VANISHES = """\
def may_be_set_aside(got, expected, nudged, wide):
    size = abs(np.array([got, expected])).max()
    return 0 < abs(wide).max() < size / 50 and size < {most}"""
DOUBT = "this result all but vanishes in a wider dtype, so the difference may be only rounding"
# The case's own verdict then judges all the rest. Some result has to be set aside, or a fault that
# comes and goes would pass by being tried again.
SET_ASIDE = """\
set_aside = False
for i, results in enumerate(zip(found, wanted, nudged, wide)):
    got, expected = results[:2]
    if got.dtype.kind in "fc" and len({each.shape for each in results}) == 1:
        own = (got != 1) | (expected != 1)  # the base of a view is padded with ones
        values = [each[own].astype(complex) for each in results]
        if (got != expected).any() and may_be_set_aside(*values):
            found[i], set_aside = expected.astype(got.dtype), True
np.testing.assert_equal(set_aside, True)"""
# How many times its tolerance a result may be, and still pass as rounding.
MOST_TOLERANCES = 20


def with_second_looks(rule: str, writer: Writer, subject: Subject) -> Iterator[Case]:
    inexact = {x.dtype: x.dtype for x in (*subject.form.tensors, *subject.results) if x.inexact}
    wider = HALVES if HALVES.keys() & inexact else SINGLES
    variants = (cases_of(rule, replace(writer, altered=x), subject) for x in ({}, inexact, wider))
    criteria = _criteria(rule, subject)
    for case, nudged, widened in zip(*variants, strict=True):
        probes = PROBES.format(
            rtol=subject.rtol, nudged=_body(nudged), widened=indent(_body(widened), "    ")
        )
        looks = [
            replace(
                case,
                premise=[criterion, probes, *case.premise],
                steps=[*case.steps, SET_ASIDE],
                left_open=doubt,
            )
            for criterion, doubt in criteria.items()
        ]
        yield replace(case, second_looks=looks)


def _body(case: Case) -> str:
    return "\n".join([*case.premise, *case.steps])


def _criteria(rule: str, subject: Subject) -> dict[str, str | None]:
    """Each, with why it gives only a warning."""
    rtol = subject.rtol
    is_rounding = IS_ROUNDING.format(
        least=USUAL_FLOOR * rtol,
        most=MOST_TOLERANCES * rtol,
        most_wide=MOST_TOLERANCES * tolerance(["float32"]),
    )
    if rule == "position":  # its huge values make many a true result tiny
        return {is_rounding: None}
    # Rounding leaves no more than this of a sum over a whole tensor.
    tensors = (each for each in subject.form.tensors if each.inexact)
    norm = max((max(map(abs, x.range)) * sqrt(prod(x.shape)) for x in tensors), default=0)
    return {is_rounding: None, VANISHES.format(most=rtol * norm): DOUBT}
