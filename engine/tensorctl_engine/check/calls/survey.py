"""Trying each call on ordinary tensors, to learn which families have cases for it."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from tensorctl_engine.check.calls.call_list import Argument, Call
from tensorctl_engine.check.calls.judges import REORDERED
from tensorctl_engine.check.calls.scripts import (
    USUAL_FLOOR,
    Form,
    Writer,
    fill_new_memory,
    names,
    tolerance,
)
from tensorctl_engine.check.calls.variations import axes_by_size, can_resize, resized
from tensorctl_engine.check.cases.operand import ALL_DTYPES, NUMPY_DTYPES
from tensorctl_engine.check.runner.interpreter import Outcome
from tensorctl_engine.core.tolerance import MASKED_BELOW

Ask = Callable[[Sequence[str]], Sequence[Outcome]]
# Scripts, each with the field of a subject that its answer is.
Probes = Iterator[tuple[str, str]]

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
got = []
for output in {outputs}:
    inputs = has_gradients(output, {inputs}) or [i for i in {inputs} if has_gradients(output, [i])]
    got += [[output, inputs]] * bool(inputs)
    if len(got) == {most}:
        break"""
MOST_BACKWARDS = 4
LONG_AXIS = 4096
# Whether reordering the axes of one size only reorders the results. It is asked on three values,
# whose ties expose a call that picks the first of equals, and whose short sums are exact.
UNORDERED = """\
def ignores(order, data, function=call):
    def run({inputs}):
        return read(function({tensors}))
    usual = reordered(run(*data), result_axes, order)
    for a, b in zip(usual, run(*reordered(data, input_axes, order))):
        atol = {rtol} * abs(a[np.isfinite(a) & (a.real > {below})] + 0j).max(initial=0)
        if np.isnan(a).any() or not np.allclose(a + 0j, b, {rtol}, atol):
            return False
    return True
def coarse(data, bounds):
    return rng.choice(np.linspace(*bounds, 9)[[1, 3, 7]], data.shape).astype(data.dtype)
got = {{}}
for size, bounds, (input_axes, result_axes), draw, draw_long, shapes in [{axes}]:
    tied = lambda data: [coarse(x, b) if b else x for x, b in zip(data, bounds)]
    orders = [np.roll(np.arange(size), 1), *(rng.permutation(size) for _ in range(7))]
    try:
        if all(ignores(order, tied(draw())) for order in orders):
            [{inputs}] = long = draw_long()
            anyhow = rng.permutation({long})
            follows = [a.shape for a in read(call({tensors}))] == shapes
            if follows and (not reference or ignores(anyhow, long, reference)):
                got[size] = ignores(anyhow, long)
    except Exception:
        pass"""
# Only an elementwise call gives, for elements picked at random, the results that were theirs. One
# that scales by the length of an axis does too, but not when a few are picked. A kernel whose tail
# is wrong fails that test, so the user's get a second one in whole blocks. Equal elements there
# expose a norm or a softmax, which change little from one large sample to the next.
ELEMENTWISE = """\
def is_elementwise(first, samples):
    picks = first
    usual = read(call({picked}))
    for sample in samples:
        picks = first.take(sample)
        for a, b in zip(usual, read(call({picked}))):
            atol = {rtol} * abs(a[np.isfinite(a)] + 0j).max(initial=0) if {own} else {rtol}
            if not np.allclose(a.take(sample), b, {rtol}, atol, equal_nan=True):
                return False
    return True
row = lambda length: (1,) * (data0.ndim - 1) + (length,)
drawn = lambda shape, below=data0.size: rng.integers(0, below, shape)
listed = np.arange(data0.size).reshape(data0.shape)
got = is_elementwise(listed, [drawn(data0.shape), *(drawn(row(n)) for n in (1, 3, 67))])
if {own} and not got:
    equal = [np.full(row(2048), pick) for pick in range(8)]
    got = is_elementwise(drawn(row(4096)), [drawn(row(2048), 4096), *equal])"""
# A kernel that takes any pointer for a float32's misreads float64, and says nothing of precision.
WIDER = """\
altered, got = np.array, {{}}
usual = read(call({tensors}))
def is_alike(a, b):
    near = abs(a + 0j - b) <= abs(a[np.isfinite(a)] + 0j).max(initial=0) / 4
    return a.shape == b.shape and 4 * np.sum(near | (a == b)) >= 3 * a.size
for dtypes, must_be_alike, tensors in [{widenings}]:
    try:
        wide = read(call(*tensors()))
        if not must_be_alike or all(map(is_alike, usual, wide)):
            got = dtypes
            break
    except Exception:
        pass"""
WIDENINGS = (
    {"bfloat16": "float64", "float16": "float64", "float32": "float64", "complex64": "complex128"},
    {"bfloat16": "float32", "float16": "float32"},
)
# Whether its docs leave `out` unlisted. What follows the arguments often calls the result so.
HIDES_OUT = r"""import re
arguments = re.split(r"\n\s*(?:Returns?|Examples?) *[:\n]", {function}.__doc__ or "")[0]
got = not re.search(r"(?m)\bout=None|^\s*out\s*[(:]", arguments)"""
SIZE = """\
results = [a for a in read(call({tensors})) if a.dtype.kind in "fc"]
got = max([0, *(float(abs(a).max(initial=0)) for a in results)])"""
MASKS = """\
results = [a[np.isfinite(a)] for a in read(call({tensors})) if a.dtype.kind == "f"]
got = any(a.min() < {below} and a.max() < -{below} for a in results if a.size)"""
# Some steps of float16's subnormals, once multiplied by its tolerance.
FLOAT16_FLOOR = 2e-5
RUNS = "call({tensors})\ngot = True"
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
    """The result that the gradients are of."""
    inputs: Sequence[int]
    works: bool = True
    """If not, these are the ones that were tried."""


@dataclass(frozen=True)
class Subject:
    """A call, and what is known of it."""

    call: Call
    form: Form
    results: tuple[Argument, ...] = ()
    own: bool = False
    """The call is the user's."""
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
    hides_out: bool = False
    """Its docs list no `out`."""
    wider: Mapping[str, str] = field(default_factory=dict)
    """The widest dtypes that it takes, by the listed ones that they replace."""
    wider_reference: Mapping[str, str] = field(default_factory=dict)
    reference_error: str | None = None
    elementwise: bool = False
    unordered: Mapping[int, bool] = field(default_factory=dict)
    """The sizes of the axes whose order does not matter, and whether that holds of a long one."""
    backwards: Sequence[Backward] = ()
    """From each result that has a gradient. A shipped call has only the first."""
    floor: float = USUAL_FLOOR
    size: float = USUAL_FLOOR
    """Of its ordinary results, up to 1: the floor where other values make them cancel."""
    masks: bool = False
    """It fills part of a result with a hugely negative number."""

    @property
    def backward(self) -> Backward | None:
        return self.backwards[0] if self.backwards else None

    def axes_of(self, size: int) -> tuple[list[list[int]], list[list[int]]]:
        """Those that have this size: of each tensor, and of each result with what is written."""

        def axes(tensors: Sequence[Argument]) -> list[list[int]]:
            return [[axis for axis, n in enumerate(x.shape) if n == size] for x in tensors]

        return axes(self.form.tensors), axes(self.outcomes)

    @property
    def outcomes(self) -> tuple[Argument, ...]:
        """Its results, then the tensors that it writes."""
        return *self.results, *(self.form.tensors[index] for index in self.form.written)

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
    writer: Writer, calls: Sequence[Call], families: Collection[str], ask: Ask, own: bool
) -> list[Subject]:
    """What the cases of these `families` need to know of each call. `ask` runs scripts.

    `own` calls are the user's, whose tiny results may be all their signal.
    """
    subjects = [replace(each, own=own) for each in try_ordinary(writer, calls, ask)]
    subjects = _learn(subjects, lambda subject: _probes(writer, subject, families), ask)
    if not own:
        return subjects
    subjects = [
        replace(each, floor=FLOAT16_FLOOR * (each.rtol == tolerance(["float16"])), size=1)
        for each in subjects
    ]
    return _learn(subjects, lambda subject: _sizes(writer, subject), ask)


def _learn(subjects: list[Subject], probes: Callable[[Subject], Probes], ask: Ask) -> list[Subject]:
    asked = [
        (index, fact, script)
        for index, subject in enumerate(subjects)
        if subject.runs
        for fact, script in probes(subject)
    ]
    outcomes = ask([script for _, _, script in asked])
    for (index, fact, _), outcome in zip(asked, outcomes, strict=True):
        subjects[index] = replace(subjects[index], **{fact: _fact(subjects[index], fact, outcome)})
    return subjects


def _fact(subject: Subject, fact: str, outcome: Outcome) -> Any:
    """A call that dies of a probe is taken to have said yes, so that a case shows the death."""
    if fact == "reference_error":
        return outcome.error or outcome.died
    answer = None if outcome.error or outcome.died else json.loads(outcome.got or "")
    if fact == "size":
        return subject.size if answer is None else min(subject.size, answer)
    if fact in ("wider", "wider_reference"):
        return answer or {}
    if fact == "unordered":
        return {int(size): holds for size, holds in (answer or {}).items()}
    if fact != "backwards":
        return answer or bool(outcome.died)
    tried = subject.differentiable_results[0], _inexact(subject.form.tensors), False
    return [Backward(*each) for each in answer or [tried]]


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


def _probes(writer: Writer, subject: Subject, families: Collection[str]) -> Probes:
    call, form = subject.call, subject.form
    script = partial(_script, writer, subject)
    if call.plain:
        yield "has_plain", script(subject.plain, RUNS)
    can_be_made = all(each.dtype in writer.target.framework.dtypes for each in subject.results)
    mutable = writer.dialect.has_views
    if "out" in families and mutable and can_be_made and not (form.written or call.is_method):
        with_out = form.with_out(subject.results)
        every = names(range(len(with_out.tensors)))
        nonsense = f"{form.source[:-1]}, no_such_option=None)"
        yield "takes_out", script(with_out, TAKES_OUT, names=every, with_nonsense=nonsense)
        if not subject.own:
            yield "hides_out", script(form, HIDES_OUT, function=form.source.partition("(")[0])
    shapes = {each.shape for each in (*form.tensors, *subject.results)}
    if (
        "position" in families
        and len(shapes) == 1
        and not any(each.values for each in form.tensors)
    ):
        picked = writer.tensors(form, "data{}.take(picks)")
        yield "elementwise", script(form, ELEMENTWISE, picked=picked, own=subject.own)
    if {"precision", "derivative"}.intersection(families):
        yield from _widening(writer, subject, "wider", form)
    if call.reference:
        reference = Form(call.reference, form.tensors)
        yield "reference_error", script(reference, RUNS)
        yield from _widening(writer, subject, "wider_reference", reference)
    if "order" in families and subject.own and not subject.varies:
        yield "unordered", _unordered(writer, subject)
    inputs, outputs = _inexact(form.tensors), subject.differentiable_results
    needed = set(families) - {"strided", "out", "inplace", "position"}
    if needed and writer.dialect.gradients and inputs and outputs and not form.written:
        most = MOST_BACKWARDS if subject.own else 1
        probe = script(form, DIFFERENTIABLE, inputs=inputs, outputs=outputs, most=most)
        yield "backwards", writer.dialect.gradients + probe


def _unordered(writer: Writer, subject: Subject) -> str:
    form, rows = subject.form, []
    bounds = [each.range if each.inexact and not each.values else None for each in form.tensors]
    for size in axes_by_size(form.tensors):
        has_chosen_order = any(each.values and size in each.shape for each in form.tensors)
        if has_chosen_order or not can_resize(form, size, LONG_AXIS):
            continue
        draws = ", ".join(
            f"lambda: [{', '.join(x.data() for x in each.tensors)}]"
            for each in (form, resized(form, size, LONG_AXIS))
        )
        shapes = [tuple(LONG_AXIS if n == size else n for n in x.shape) for x in subject.outcomes]
        rows.append(f"({size}, {bounds}, {subject.axes_of(size)}, {draws}, {shapes})")
    source = subject.call.reference
    reference = Form(source, form.tensors).definition("reference") if source else "reference = None"
    inputs = names(range(len(form.tensors)), "data")
    fields = {"inputs": inputs, "axes": ", ".join(rows), "long": LONG_AXIS, "below": MASKED_BELOW}
    return "\n".join([REORDERED, reference, _script(writer, subject, form, UNORDERED, **fields)])


def _widening(writer: Writer, subject: Subject, fact: str, form: Form) -> Probes:
    listed = {each.dtype for each in form.tensors}
    rows = []
    for widening in WIDENINGS:
        dtypes = {old: new for old, new in widening.items() if old in listed}
        if dtypes and set(dtypes.values()) <= set(writer.target.framework.dtypes):
            must_be_alike = subject.own and fact == "wider" and widening is WIDENINGS[0]
            tensors = replace(writer, altered=dtypes).tensors(form)
            rows.append(f"({dtypes}, {must_be_alike}, lambda: [{tensors}])")
    if rows:
        yield fact, _script(writer, subject, form, WIDER, widenings=", ".join(rows))


def _sizes(writer: Writer, subject: Subject) -> Probes:
    if subject.varies:
        return
    yield "size", _script(writer, subject, subject.form, SIZE)
    yield "masks", _script(writer, subject, subject.form, MASKS, below=MASKED_BELOW)
    if (backward := subject.backward) and backward.works:
        upstream = subject.results[backward.output]
        form = subject.form.backward(backward.output, backward.inputs, upstream)
        yield "size", _script(writer, subject, form, SIZE)


def _script(writer: Writer, subject: Subject, form: Form, probe: str, **fields: object) -> str:
    body = probe.format(tensors=writer.tensors(form), rtol=subject.rtol, **fields)
    start = [*writer.target.header, "import json", *writer.preamble(form), fill_new_memory()]
    return "\n".join([*start, form.data, body, "got = json.dumps(got)"])
