"""A second look at a failed case of the user's: is a result only what rounding left of a zero?

Nobody has reviewed the sizes of those results, so each is judged at its own. One that is zero in
exact arithmetic has no size but its rounding, which another layout changes wholly.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod, sqrt
from textwrap import indent

from tensorctl_engine.check.calls.families import CALL_FAMILIES, cases_of
from tensorctl_engine.check.calls.scripts import USUAL_FLOOR, Writer, tolerance
from tensorctl_engine.check.calls.survey import Subject
from tensorctl_engine.check.case import Case

HALVES = {"bfloat16": "float32", "float16": "float32"}
SINGLES = {"float32": "float64", "complex64": "complex128"}
# How many times its tolerance a result may be, and still pass as rounding.
MOST_TOLERANCES = 20
# The case runs with its inputs nudged, then in a wider dtype. NaN says that the kernel takes none.
PROBES = """\
def altered(data, dtype):
    return np.array(data * (1 + {rtol} / 10 * rng.uniform(-1, 1, data.shape)), dtype)
{nudged}
nudged_found, nudged, altered = found, wanted, np.array
try:
{widened}
    wide = [np.maximum(abs(a), abs(b)) for a, b in zip(found, wanted)]
except Exception:
    wide = [np.full(each.shape, np.nan) for each in nudged]"""
# `is_residue`: a nudge changes the result wholly, and the two are no further apart than that.
MEASURES = """\
def may_be_set_aside(got, expected, nudged_got, nudged, wide):
    changes = lambda result, other: abs(result - other).sum() > abs(result).sum() / 4
    size, wide = abs(expected).max() + abs(nudged).max(), abs(wide).max()
    near = abs(got - expected).max() <= max(2 * size, {least})
    is_residue = changes(expected, nudged) and near and size < {most}
    larger = abs(np.array([got, expected])).max()
    is_small = larger < {most_of_a_sum}
    is_unsteady = changes(expected, nudged) if expected.any() else changes(got, nudged_got)
    return {criterion}"""
# A nudge changes the residue of a quantisation wholly too, but a wider dtype leaves that as large.
IS_ROUNDING = "is_residue and (size < {0} or wide < max(size / 50, {0}))"
# One layout may round far more than the other. Exact zeros may mean that the kernel did not run.
# A dense result that survives a nudge is no rounding, however small it is beside a stray value.
VANISHES = "is_small and 0 < wide < larger / 50 and (is_unsteady or not expected.any())"
# With no wider dtype, neither that residue nor a layout that rounds more can be told from a fault.
IS_UNSTEADY = "np.isnan(wide) and (is_residue or is_unsteady and is_small)"
DOUBT = "so the difference may be only rounding"
# Each criterion, with why it gives only a warning.
CRITERIA = {
    IS_ROUNDING.format(MOST_TOLERANCES * tolerance(["float32"])): None,
    VANISHES: f"this result all but vanishes in a wider dtype, {DOUBT}",
    IS_UNSTEADY: f"a nudge changes this small result wholly, {DOUBT}; the call takes no wider "
    "dtype, which would tell",
}
# The case's own verdict then judges all the rest. Some result has to be set aside, or a fault that
# comes and goes would pass by being tried again.
SET_ASIDE = """\
set_aside = False
for i, results in enumerate(zip(found, wanted, nudged_found, nudged, wide)):
    got, expected = results[:2]
    if got.dtype.kind in "fc" and len({each.shape for each in results}) == 1:
        own = (got != 1) | (expected != 1)  # the base of a view is padded with ones
        values = [each[own].astype(complex) for each in results]
        if (got != expected).any() and may_be_set_aside(*values):
            found[i], set_aside = expected.astype(got.dtype), True
np.testing.assert_equal(set_aside, True)"""


def with_second_looks(family: str, writer: Writer, subject: Subject) -> Iterator[Case]:
    """As `cases_of`, for a call of the user's."""
    if CALL_FAMILIES[family].allows_for_rounding:
        yield from cases_of(family, writer, subject)
        return
    inexact = {x.dtype: x.dtype for x in (*subject.form.tensors, *subject.results) if x.inexact}
    wider = HALVES if HALVES.keys() & inexact else SINGLES
    variants = (cases_of(family, replace(writer, altered=x), subject) for x in ({}, inexact, wider))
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
            for criterion, doubt in _criteria(case, subject).items()
        ]
        yield replace(case, second_looks=looks)


def _body(case: Case) -> str:
    return "\n".join([*case.premise, *case.steps])


def _criteria(case: Case, subject: Subject) -> dict[str, str | None]:
    rtol = subject.rtol
    # Rounding leaves no more than this of a sum over a whole tensor.
    tensors = [each for each in subject.form.tensors if each.inexact]
    norm = max((max(map(abs, x.range)) * sqrt(prod(x.shape)) for x in tensors), default=0)
    if "-broadcast-" in case.id:  # equal rows round alike, so their errors do not average out
        norm *= sqrt(max((x.shape[0] for x in tensors if x.shape), default=1))
    bounds = {
        "least": USUAL_FLOOR * rtol,
        "most": MOST_TOLERANCES * rtol,
        # The huge values of `position` make many a true result tiny.
        "most_of_a_sum": 0 if case.id.startswith("position/") else rtol * norm,
    }
    return {MEASURES.format(criterion=each, **bounds): doubt for each, doubt in CRITERIA.items()}
