"""The rules of a sweep. None needs an oracle: each asks a call to agree with itself."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tensorctl_engine.check.case import EQUAL, Case, case_id
from tensorctl_engine.check.cases.operand import Shape
from tensorctl_engine.check.sweep.calls import Argument
from tensorctl_engine.check.sweep.scripts import (
    Form,
    Writer,
    agreement,
    fill_new_memory,
    one_agrees,
)
from tensorctl_engine.check.sweep.survey import Backward, Subject

READ_LAYOUTS = (
    *("transposed", "stepped", "padded", "tail", "reversed"),
    *("channels_last", "broadcast", "conjugated"),
)
WRITE_LAYOUTS = ("transposed", "stepped", "tail", "channels_last")
BACKWARD_LAYOUTS = ("transposed", "stepped", "channels_last", "broadcast")
# Several vectors of any width, and a remainder.
LONG = 67
# TF32, which cards may use for float32, keeps ten bits.
ACROSS_RTOL = 1e-2
HUGE = {"float16": "6e4", "float64": "1e300"}
SUBNORMAL = {"float16": "1e-6", "float64": "1e-310"}
# How many results there are may follow a size, and a Python number has no dtype.
SAME_DTYPES = (
    "for got, expected in zip(dtypes, usual):",
    "    if got is not None and expected is not None:",
    '        got, expected = f"dtype {got}", f"dtype {expected}"',
    "        np.testing.assert_equal(got, expected)",
)
SAME_DTYPE = ('got, expected = f"dtype {dtypes}", f"dtype {usual}"', *EQUAL)
REPEATABLE = "Does it run, and give the same twice, whatever new memory holds?"
SEED = "import random; random.seed(0); np.random.seed(0)"
VARIES = "its results vary from run to run, so they cannot be compared"


@dataclass(frozen=True)
class Cases:
    """Makes the cases of one rule for one call."""

    rule: str
    writer: Writer
    subject: Subject

    def case(
        self,
        asks: str,
        details: Sequence[object],
        form: Form,
        premise: Sequence[str],
        steps: Sequence[str] = (),
        reference: Form | None = None,
    ) -> Case:
        call = self.subject.call
        return Case(
            case_id(self.rule, call.operation, *details, call.digest),
            _shared(steps),
            self.verdict(form),
            _shared(self.writer.preamble(form, reference)),
            premise=_shared([fill_new_memory(), form.data, *premise]),
            call=call.text,
            asks=asks,
        )

    def on_other_values(self) -> "Cases":
        """The floor was measured on ordinary ones. Equal rows, for one, may cancel."""
        floor = max(self.subject.floor, self.subject.size)
        return replace(self, subject=replace(self.subject, floor=floor))

    def verdict(self, form: Form) -> tuple[str, ...]:
        subject = self.subject
        if self.writer.simple and not (form.written or form.is_backward):
            rtol = subject.rtol if subject.results[0].inexact else 0
            return one_agrees(rtol, subject.floor, subject.masks)
        return agreement(subject.rtol, subject.floor, subject.masks)

    def run(self, form: Form, function: str = "call", **given: str) -> str:
        return f"read({function}({self.writer.tensors(form, **given)}))"

    def twice(self, form: Form) -> list[str]:
        """The same call over two kinds of stray memory."""
        seed = [self.writer.dialect.seed, SEED] if self.subject.varies else []
        drain = self.writer.dialect.drain
        first, second = (
            [*seed, *([f"before_{name} = {drain}"] if drain else []), f"{name} = {self.run(form)}"]
            for name in ("wanted", "found")
        )
        return [*first, fill_new_memory(0x38), *second]

    def on_views(self, asks: str, form: Form, layouts: Sequence[str]) -> Iterator[Case]:
        """Each tensor that is only read, as a view in each layout."""
        for index, tensor in enumerate(form.tensors):
            name = f"x{index}"
            label = name if index < len(self.subject.form.tensors) else "upstream"
            for view in self.writer.views(tensor, () if index in form.written else layouts):
                premise = [*self.writer.view(view, index), f"wanted = {self.run(form)}"]
                steps = [f"found = {self.run(form, **{name: 'view'})}"]
                cases = self.on_other_values() if view.layout == "broadcast" else self
                yield cases.case(asks, [view.layout, label], form, premise, steps)

    def into_views(self, form: Form, plain: Form | None) -> Iterator[Case]:
        """Each tensor that is written: it gets the plain result, and as a view, only it does."""
        if plain:
            last = f"[-{len(form.written)}:]"
            premise = [f"wanted = {self.run(plain, 'reference')}"]
            steps = [f"found = {self.run(form)}{last}"]
            case = self.case(
                "Does it write what its plain form returns?", ["dense"], form, premise, steps, plain
            )
            # A comparison in place, for one, stores its truth values as floats.
            subject = self.subject
            verdict = agreement(subject.rtol, subject.floor, subject.masks, dtypes=False)
            yield replace(case, verdict=verdict)
        for position, index in enumerate(form.written, -len(form.written)):
            for view in self.writer.views(form.tensors[index], WRITE_LAYOUTS, writable=True):
                premise = [
                    *self.writer.view(view, index),
                    "wanted = read(base)",
                    f"{view.view('wanted[0]')}[...] = {self.run(form)}[{position}]",
                ]
                tensors = self.writer.tensors(form, **{f"x{index}": "view"})
                steps = [f"call({tensors})", "found = read(base)"]
                asks = "Does a write to a view fill its cells of the base, and no others?"
                yield self.case(asks, [view.layout, f"x{index}"], form, premise, steps)

    def gradients(self, backward: Backward, upstream: bool = True) -> Form:
        gradient = self.subject.results[backward.output] if upstream else None
        output = None if self.writer.simple else backward.output
        return self.subject.form.backward(output, backward.inputs, gradient)


def _shared(lines: Sequence[str]) -> tuple[str, ...]:
    """Tens of thousands of cases are held at once, and most of their lines are alike."""
    return tuple(map(sys.intern, lines))


def strided(cases: Cases) -> Iterator[Case]:
    subject, form = cases.subject, cases.subject.form
    asks = "Does a view give what its dense copy gives?"
    yield cases.case(REPEATABLE, ["dense"], form, cases.twice(form))
    if subject.varies:
        yield replace(cases.case(asks, ["views"], form, ()), skip=VARIES)
    else:
        yield from cases.on_views(asks, form, READ_LAYOUTS if subject.runs else ())


def out(cases: Cases) -> Iterator[Case]:
    subject, form = cases.subject, cases.subject.form
    if subject.call.outs:
        yield from cases.into_views(form, subject.plain if subject.has_plain else None)
    elif subject.takes_out:
        yield from cases.into_views(form.with_out(subject.results), form)


def inplace(cases: Cases) -> Iterator[Case]:
    subject, form = cases.subject, cases.subject.form
    if not cases.writer.dialect.has_views:
        return
    kept = [index for index in range(len(form.tensors)) if index not in form.written]
    if kept:
        chosen = f"read([inputs[i] for i in {kept}])" if form.written else "read(inputs)"
        premise = [
            f"inputs = [{cases.writer.tensors(form)}]",
            f"wanted = {chosen}",
            "call(*inputs)",
        ]
        asks = "Are the inputs left as they were?"
        case = cases.case(asks, ["inputs_kept"], form, premise, [f"found = {chosen}"])
        yield replace(case, verdict=agreement(0))
    if form.written and not (subject.call.outs or subject.varies):
        comparable = subject.has_plain and len(form.written) == 1
        yield from cases.into_views(form, subject.plain if comparable else None)


def degenerate(cases: Cases) -> Iterator[Case]:
    writer, ordinary, backward = cases.writer, cases.subject.form, cases.subject.backward
    asks = "When empty or 0-d, is there no stray memory, and the usual dtype?"
    dtypes = "[getattr(x, 'dtype', None) for x in parts(call({}))]"
    same_dtypes: Sequence[str] = SAME_DTYPES
    if writer.simple:
        dtypes = "call({})[0].dtype" if ordinary.written else "call({}).dtype"
        same_dtypes = SAME_DTYPE
    for name, shapes in _degenerate_shapes(ordinary.tensors).items():
        form = ordinary.reshaped(shapes)
        premise = [
            f"usual = {dtypes.format(writer.tensors(ordinary))}",
            form.data,
            *cases.twice(form),
            f"dtypes = {dtypes.format(writer.tensors(form))}",
        ]
        case = cases.case(asks, [name], ordinary, premise)
        yield replace(case, verdict=(*case.verdict, *same_dtypes))
        if backward and backward.works:
            form = cases.gradients(backward, upstream=False).reshaped(shapes)
            yield cases.case(asks, [name, "backward"], form, cases.twice(form))


def _degenerate_shapes(tensors: Sequence[Argument]) -> dict[str, list[Shape]]:
    """Axes of one size are taken to belong together, so they become empty together."""
    first_axes: dict[int, str] = {}
    for index, tensor in enumerate(tensors):
        for axis, size in enumerate(tensor.shape):
            first_axes.setdefault(size, f"empty-x{index}_axis{axis}")
    emptied = {
        name: [tuple(0 if each == size else each for each in tensor.shape) for tensor in tensors]
        for size, name in first_axes.items()
    }
    return {**emptied, "0d": [()] * len(tensors)}


def gradient(cases: Cases) -> Iterator[Case]:
    backward = cases.subject.backward
    if not backward:
        return
    every = cases.gradients(backward)
    yield cases.case(REPEATABLE, ["dense"], every, cases.twice(every))
    if not backward.works:
        return
    yield from cases.on_views("Are the gradients the same for a view?", every, BACKWARD_LAYOUTS)
    asks = "Is a gradient the same when the other inputs are frozen?"
    for position, index in enumerate(backward.inputs if len(backward.inputs) > 1 else ()):
        alone = cases.gradients(backward._replace(inputs=[index]))
        reference = replace(every, source=f"{every.source}[{position}]")
        premise = [f"wanted = {cases.run(reference, 'reference')}"]
        steps = [f"found = {cases.run(alone)}"]
        yield cases.case(asks, ["alone", f"x{index}"], alone, premise, steps, reference)


def position(cases: Cases) -> Iterator[Case]:
    if not cases.subject.elementwise:
        return
    cases = cases.on_other_values()
    ordinary = cases.subject.form
    one = (1,) * max(len(ordinary.tensors[0].shape), 1)
    form = ordinary.reshaped([one] * len(ordinary.tensors))
    compared = [
        f"wanted = [alone.repeat({LONG}, -1) for alone in {cases.run(form)}]",
        f"found = {cases.run(form, data=f'data{{}}.repeat({LONG}, -1)')}",
    ]
    asks = "Does an element give in a long tensor what it gives alone?"
    for index, tensor in enumerate(form.tensors):
        huge = HUGE.get(tensor.dtype, "1e30")
        values = {
            "nan": "np.nan",
            "infinity": "np.inf",
            "minus_infinity": "-np.inf",
            "subnormal": SUBNORMAL.get(tensor.dtype, "1e-39"),
            "huge": huge,
            "minus_huge": f"-{huge}",
        }
        for name, value in values.items() if "float" in tensor.dtype else ():
            premise = [f"data{index}[...] = {value}", *compared]
            yield cases.case(asks, [name, f"x{index}"], form, premise)


def across(cases: Cases) -> Iterator[Case]:
    writer, subject = cases.writer, cases.subject
    target, to_host = writer.target, writer.dialect.to_host
    if target.place.kind == "cpu":
        return
    forms = {"forward": subject.form}
    if subject.backward and subject.backward.works:
        forms["backward"] = cases.gradients(subject.backward)
    for name, form in forms.items():
        here = f"found = {cases.run(form)}"
        if to_host:
            arrays = ", ".join(
                writer.ndarray(f"data{index}.copy()", each.dtype)
                for index, each in enumerate(form.tensors)
            )
            on_host = [to_host, f"wanted = read(call({arrays}))"]
        else:
            host = replace(cases, writer=replace(writer, target=target.on_host()))
            on_host = [f"wanted = {host.run(form)}"]
        case = cases.case(
            "Does this place give what the CPU gives?", [name], form, [here, *on_host]
        )
        rtol = max(subject.rtol, ACROSS_RTOL)
        verdict = agreement(rtol, subject.floor, subject.masks, dtypes=not to_host)
        yield replace(case, verdict=verdict, cards=target.cards())


RULES: dict[str, Callable[[Cases], Iterator[Case]]] = {
    "strided": strided,
    "out": out,
    "inplace": inplace,
    "degenerate": degenerate,
    "gradient": gradient,
    "position": position,
    "across": across,
}
# The others compare the values of two runs that draw their random numbers differently.
FOR_VARYING_CALLS = ("strided", "inplace", "degenerate")


def cases_of(rule: str, writer: Writer, subject: Subject) -> Iterator[Case]:
    """A call that does not run has one case, which says so."""
    if (rule == "strided" or subject.runs) and (rule in FOR_VARYING_CALLS or not subject.varies):
        reads_ndarrays = rule == "across" and writer.dialect.to_host
        writer = replace(writer, simple=subject.simple and not reads_ndarrays)
        yield from RULES[rule](Cases(rule, writer, subject))
