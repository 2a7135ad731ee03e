"""Trying each call on ordinary tensors, to learn which rules can be asked of it."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from tensorctl_engine.check.cases.operand import ALL_DTYPES, NUMPY_DTYPES
from tensorctl_engine.check.runner.interpreter import Outcome
from tensorctl_engine.check.sweep.calls import Argument, Call
from tensorctl_engine.check.sweep.scripts import (
    USUAL_FLOOR,
    Form,
    Writer,
    fill_new_memory,
    names,
    tolerance,
)
from tensorctl_engine.core.tolerance import MASKED_BELOW

Ask = Callable[[Sequence[str]], Sequence[Outcome]]
# Scripts, each with the field of a subject that its answer is.
Questions = Iterator[tuple[str, str]]

ORDINARY = """\
inputs = [{tensors}]
before = read(inputs)
result = call(*inputs)
first, second = read(result), read(call({tensors}))
if any(each.dtype.kind not in "biufc" for each in first):
    raise TypeError("its result is not tensors or numbers, nor a tuple, list or dict of them")
changed = [i for i, (a, b) in enumerate(zip(before, read(inputs))) if a.tobytes() != b.tobytes()]
if not first and not changed:
    raise ValueError("it returns nothing, and changes none of its tensors")
same = lambda a, b: a.shape == b.shape and np.allclose(a, b, {rtol}, {rtol} / 100, equal_nan=True)
dtypes = [str(getattr(x, "dtype", a.dtype)).split(".")[-1] for x, a in zip(parts(result), first)]
got = dict(
    results=[(dtype, a.shape) for dtype, a in zip(dtypes, first)],
    changed=changed,
    bare={is_tensor},
    numbers=[i for i, x in enumerate(parts(result)) if not hasattr(x, "dtype")],
    varies=not all(map(same, first, second)),
    finite=all(np.isfinite(a).all() for a in first),
    all_nan=any(a.size for a in first) and all(np.isnan(a).all() for a in first),
)"""
# A result has a gradient for all of the inexact tensors, or else for those that work alone.
DIFFERENTIABLE = """\
def has_gradients(output, indices):
    tensors = [{tensors}]
    def function(*inputs):
        given = dict(zip(indices, inputs))
        return parts(call(*[given.get(i, x) for i, x in enumerate(tensors)]))[output]
    try:
        found = gradients(function, [tensors[i] for i in indices])
    except Exception:
        return []
    return [i for i, gradient in zip(indices, found) if gradient is not None]
got = None
for output in {outputs}:
    inputs = has_gradients(output, {inputs}) or [i for i in {inputs} if has_gradients(output, [i])]
    if inputs:
        got = [output, inputs]
        break"""
# Only an elementwise call gives, for elements picked at random, the results that were theirs. One
# that scales by the length of an axis does too, but not when a few are picked.
ELEMENTWISE = """\
usual, got = read(call({tensors})), True
for shape in data0.shape, *[(1,) * (data0.ndim - 1) + (size,) for size in (1, 3)]:
    picks = rng.integers(0, data0.size, shape)
    for a, b in zip(usual, read(call({picked}))):
        got = got and bool(np.allclose(a.take(picks), b, {rtol}, {rtol}, equal_nan=True))"""
SIZE = """\
results = [a for a in read(call({tensors})) if a.dtype.kind in "fc"]
got = max([0, *(float(abs(a).max(initial=0)) for a in results)])"""
MASKS = """\
results = [a[np.isfinite(a)] for a in read(call({tensors})) if a.dtype.kind == "f"]
got = any(a.min() < {below} and a.max() < -{below} for a in results if a.size)"""
# Some steps of float16's subnormals, once multiplied by its tolerance.
FLOAT16_FLOOR = 2e-5
HAS_PLAIN = "call({tensors})\ngot = True"
# A function that swallows any keyword has no `out`, unless it writes there.
TAKES_OUT = """\
inputs = [{tensors}]
before = read(inputs)
call(*inputs)
got = any(a.tobytes() != b.tobytes() for a, b in zip(before, read(inputs)))
try:
    (lambda {names}: {with_nonsense})(*inputs)
except Exception:
    got = True"""


class Backward(NamedTuple):
    output: int
    """The first of the results that has a gradient."""
    inputs: Sequence[int]
    works: bool = True
    """If not, these are the ones that were tried."""


@dataclass(frozen=True)
class Subject:
    """A call, and what is known of it."""

    call: Call
    form: Form
    results: tuple[Argument, ...] = ()
    runs: bool = True
    """On ordinary tensors. If not, it has died of them, or has an `error`."""
    error: str | None = None
    varies: bool = False
    finite: bool = True
    all_nan: bool = False
    bare: bool = False
    """It returns one tensor, and not a number or a collection."""
    numbers: Sequence[int] = ()
    """The results that are Python's numbers."""
    has_plain: bool = False
    takes_out: bool = False
    elementwise: bool = False
    backward: Backward | None = None
    floor: float = USUAL_FLOOR
    size: float = USUAL_FLOOR
    """Of its ordinary results, up to 1: the floor where other values make them cancel."""
    masks: bool = False
    """It fills part of a result with a hugely negative number."""

    @property
    def dtypes(self) -> set[str]:
        return {each.dtype for each in (*self.form.tensors, *self.results)}

    @property
    def rtol(self) -> float:
        return tolerance(self.dtypes)

    @property
    def simple(self) -> bool:
        return self.bare and self.dtypes.issubset(NUMPY_DTYPES)

    @property
    def differentiable_results(self) -> list[int]:
        return [index for index in _inexact(self.results) if index not in self.numbers]

    @property
    def plain(self) -> Form:
        return Form(self.call.plain or "", self.form.tensors)


def try_ordinary(writer: Writer, calls: Sequence[Call], ask: Ask) -> list[Subject]:
    subjects = [Subject(call, Form(call.source, call.tensors)) for call in calls]
    is_tensor = writer.is_tensor("result")
    scripts = [_script(writer, each, each.form, ORDINARY, is_tensor=is_tensor) for each in subjects]
    return list(map(_after_ordinary, subjects, ask(scripts)))


def survey(
    writer: Writer, calls: Sequence[Call], rules: Collection[str], ask: Ask, own: bool
) -> list[Subject]:
    """`own` calls are the user's, whose tiny results may be all their signal."""
    subjects = try_ordinary(writer, calls, ask)
    subjects = _learn(subjects, lambda subject: _questions(writer, subject, rules), ask)
    if not own:
        return subjects
    subjects = [
        replace(each, floor=FLOAT16_FLOOR * (each.rtol == tolerance(["float16"])), size=1)
        for each in subjects
    ]
    return _learn(subjects, lambda subject: _sizes(writer, subject), ask)


def _learn(
    subjects: list[Subject], questions: Callable[[Subject], Questions], ask: Ask
) -> list[Subject]:
    asked = [
        (index, field, script)
        for index, subject in enumerate(subjects)
        if subject.runs
        for field, script in questions(subject)
    ]
    outcomes = ask([script for _, _, script in asked])
    for (index, field, _), outcome in zip(asked, outcomes, strict=True):
        subjects[index] = replace(
            subjects[index], **{field: _fact(subjects[index], field, outcome)}
        )
    return subjects


def _fact(subject: Subject, field: str, outcome: Outcome) -> Any:
    """A call that dies of a question is taken to have said yes, so that a case shows the death."""
    answer = None if outcome.error or outcome.died else json.loads(outcome.got or "")
    if field == "size":
        return subject.size if answer is None else min(subject.size, answer)
    if field != "backward":
        return answer or bool(outcome.died)
    tried = subject.differentiable_results[0], _inexact(subject.form.tensors), False
    return Backward(*answer or tried)


def _after_ordinary(subject: Subject, outcome: Outcome) -> Subject:
    if outcome.died or outcome.error:
        return replace(subject, runs=False, error=outcome.error)
    call, facts = subject.call, json.loads(outcome.got or "")
    results = tuple(Argument(dtype, tuple(shape)) for dtype, shape in facts["results"])
    if call.outs:
        written = call.outs
    elif call.plain and call.is_method:
        written = (0,)
    elif call.plain or not results:  # nothing else would come of the call
        written = tuple(facts["changed"]) or (0,)
    else:
        written = ()
    form = replace(subject.form, written=written)
    fields = ("varies", "finite", "all_nan", "bare", "numbers")
    return Subject(call, form, results, **{name: facts[name] for name in fields})


def _inexact(tensors: Sequence[Argument]) -> list[int]:
    return [i for i, each in enumerate(tensors) if each.inexact and each.dtype in ALL_DTYPES]


def _questions(writer: Writer, subject: Subject, rules: Collection[str]) -> Questions:
    call, form = subject.call, subject.form
    script = partial(_script, writer, subject)
    if call.plain:
        yield "has_plain", script(subject.plain, HAS_PLAIN)
    can_be_made = all(each.dtype in writer.target.framework.dtypes for each in subject.results)
    mutable = writer.dialect.has_views
    if "out" in rules and mutable and can_be_made and not (form.written or call.is_method):
        with_out = form.with_out(subject.results)
        every = names(range(len(with_out.tensors)))
        nonsense = f"{form.source[:-1]}, no_such_option=None)"
        yield "takes_out", script(with_out, TAKES_OUT, names=every, with_nonsense=nonsense)
    shapes = {each.shape for each in (*form.tensors, *subject.results)}
    if "position" in rules and len(shapes) == 1 and not any(each.values for each in form.tensors):
        picked = writer.tensors(form, "data{}.take(picks)")
        yield "elementwise", script(form, ELEMENTWISE, picked=picked)
    inputs, outputs = _inexact(form.tensors), subject.differentiable_results
    needed = {"gradient", "degenerate", "across"}.intersection(rules)
    if needed and writer.dialect.gradients and inputs and outputs and not form.written:
        question = script(form, DIFFERENTIABLE, inputs=inputs, outputs=outputs)
        yield "backward", writer.dialect.gradients + question


def _sizes(writer: Writer, subject: Subject) -> Questions:
    if subject.varies:
        return
    yield "size", _script(writer, subject, subject.form, SIZE)
    yield "masks", _script(writer, subject, subject.form, MASKS, below=MASKED_BELOW)
    if (backward := subject.backward) and backward.works:
        upstream = subject.results[backward.output]
        form = subject.form.backward(backward.output, backward.inputs, upstream)
        yield "size", _script(writer, subject, form, SIZE)


def _script(writer: Writer, subject: Subject, form: Form, question: str, **fields: object) -> str:
    body = question.format(tensors=writer.tensors(form), rtol=subject.rtol, **fields)
    start = [*writer.target.header, "import json", *writer.preamble(form), fill_new_memory()]
    return "\n".join([*start, form.data, body, "got = json.dumps(got)"])
