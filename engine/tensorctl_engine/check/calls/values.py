"""The families that ask whether a call's values are right, and not only always the same."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import log2, prod, sqrt

from tensorctl_engine.check.calls.cases import CaseMaker
from tensorctl_engine.check.calls.judges import FLAT, UNSTEADY, WORST_MISS, WORST_SLOPE
from tensorctl_engine.check.calls.scripts import TF32_TOLERANCE, Form, epsilon, names
from tensorctl_engine.check.calls.variations import Variation, variations
from tensorctl_engine.check.case import EQUAL, Case, Question
from tensorctl_engine.core.tolerance import MASKED_BELOW

DERIVATIVE = Question("Does the gradient agree with finite differences?", "slope", "gradient")
PRECISION = Question("Does it give what a wider dtype gives, rounded?", "wider", "narrow")
REFERENCE = Question("Does it give what its reference gives?", "reference", "got")
REFUSED = "the call is refused at this size, or on these values"
# For inputs of about 2, the finest first. Powers of two are added exactly.
STEPS = tuple(2.0**-power for power in (18, 15, 12, 9, 7, 5, 3, 2))
SLOPE_TOLERANCES = {"bfloat16": 0.2, "float16": 0.1}
SLOPE_TOLERANCE = 0.01
# How many elements of an input are moved. Each costs two runs of the call.
ELEMENTS_OF_OWN, ELEMENTS_OF_SHIPPED, ELEMENTS_OF_LARGE = 64, 12, 4
LARGE = 2**12
TOO_LARGE_FOR_SLOPES = 2**18


def _variations(maker: CaseMaker) -> Iterator[tuple[CaseMaker, Variation]]:
    form = maker.subject.form
    yield maker, Variation(("listed",), form)
    for variation in variations(form) if maker.subject.own else ():
        yield maker.on_other_values() if variation.may_cancel else maker, variation


def _prepared(maker: CaseMaker, form: Form) -> list[str]:
    """Lines that fit an upstream gradient to its result, and round the data as a tensor does."""
    lines = ["altered = np.array"]
    if (backward := maker.subject.backward) and form.forward:
        upstream = replace(form.tensors[-1], shape=()).data().replace("()", "shape")
        lines.append(f"shape = {maker.run(form.forward, 'forward')}[{backward.output}].shape")
        lines.append(f"data{len(form.forward.tensors)} = {upstream}")
    for index, tensor in enumerate(form.tensors):
        if tensor.dtype == "bfloat16":
            lines.append(
                f"(data{index},) = read({maker.writer.tensor(f'data{index}', 'bfloat16')})"
            )
    return lines


def _widened(maker: CaseMaker, form: Form, wider: Mapping[str, str]) -> CaseMaker:
    """Its scripts make each inexact tensor through `altered`, in a wider dtype if there is one."""
    dtypes = {
        each.dtype: wider.get(each.dtype, each.dtype) for each in form.tensors if each.inexact
    }
    return replace(maker, writer=replace(maker.writer, altered=dtypes))


def judged(case: Case, judge: str) -> Case:
    return replace(case, preamble=(*case.preamble, "", judge), verdict=EQUAL, may_refuse=REFUSED)


def worst_miss_step(maker: CaseMaker, form: Form) -> str:
    """It holds `found` against what the script's `run` gives."""
    subject, inputs = maker.subject, names(range(len(form.tensors)), "data")
    rtol = max(subject.rtol, TF32_TOLERANCE * maker.writer.target.on_card)
    limits = f"rtol={rtol:g}, eps={epsilon(subject.dtypes):.3g}, floor={subject.floor:g}"
    return f"got, expected = worst_miss(found, run, [{inputs}], {limits})"


def with_worst_miss(maker: CaseMaker, case: Case) -> Case:
    unmasked = f" & (b.real > {MASKED_BELOW})" * maker.subject.masks
    return judged(case, WORST_MISS.format(unmasked=unmasked))


def _against(
    maker: CaseMaker,
    question: Question,
    details: Sequence[str],
    form: Form,
    standard: Form,
    wider: Mapping[str, str],
) -> Case:
    """`form` as it is listed, against the form `standard` in the `wider` dtypes."""
    inputs = names(range(len(form.tensors)), "data")
    forms = {"forward": form.forward} if form.forward else {}
    if standard is not form:
        forms["reference"] = standard
    run = _widened(maker, form, wider).run(form, "call" if standard is form else "reference")
    premise = [*_prepared(maker, form), f"def run({inputs}):\n    return {run}", f"run({inputs})"]
    # What a call writes comes last among its results, and is what a reference gives.
    written = f"[-{len(form.written)}:]" if form.written and standard is not form else ""
    steps = [f"found = {maker.run(form)}{written}", worst_miss_step(maker, form)]
    return with_worst_miss(maker, maker.case(question, details, form, premise, steps, **forms))


def precision(maker: CaseMaker) -> Iterator[Case]:
    wider, backward = maker.subject.wider, maker.subject.backward
    for varied, (details, form, may_cancel) in _variations(maker) if wider else ():
        yield _against(varied, PRECISION, details, form, form, wider)
        if backward and backward.works and not may_cancel:
            back = varied.gradients(backward, form)
            varied = varied.on_other_values()
            yield _against(varied, PRECISION, (*details, "backward"), back, back, wider)


def reference(maker: CaseMaker) -> Iterator[Case]:
    subject, source = maker.subject, maker.subject.call.reference
    if not source:
        return
    wider, backward = subject.wider_reference, subject.backward
    for varied, (details, form, may_cancel) in _variations(maker):
        plain = Form(source, form.tensors)
        yield _against(varied, REFERENCE, details, form, plain, wider)
        if backward and backward.works and not may_cancel:
            back, plain_back = (varied.gradients(backward, each) for each in (form, plain))
            varied = varied.on_other_values()
            yield _against(varied, REFERENCE, (*details, "backward"), back, plain_back, wider)


def derivative(maker: CaseMaker) -> Iterator[Case]:
    subject, backward = maker.subject, maker.subject.backward
    if not (backward and backward.works):
        return
    for index, tensor in enumerate(subject.form.tensors if subject.own else ()):
        if tensor.inexact and index not in backward.inputs:
            yield maker.not_applied(f"x{index} gets no gradient", f"x{index}")
    for varied, (details, form, may_cancel) in _variations(maker):
        sizes = [prod(each.shape) for each in form.tensors]
        # Each element costs two runs, so a large call is tried on its listed values alone.
        if details != ("listed",) and max(sizes) > (LARGE if may_cancel else TOO_LARGE_FOR_SLOPES):
            continue
        usual = ELEMENTS_OF_OWN if subject.own else ELEMENTS_OF_SHIPPED
        count = usual if max(sizes) <= LARGE else ELEMENTS_OF_LARGE
        for index in backward.inputs:
            if sizes[index]:
                yield _slopes(varied, details, form, index, count)
    for further in subject.backwards[1:]:
        from_there = replace(maker, subject=replace(subject, backwards=[further]))
        details = ("listed", f"result{further.output}")
        for index in further.inputs:
            if prod(subject.form.tensors[index].shape):
                yield _slopes(from_there, details, subject.form, index, ELEMENTS_OF_SHIPPED)


def _slopes(maker: CaseMaker, details: Sequence[str], form: Form, index: int, count: int) -> Case:
    """The gradient of the tensor `index`, against differences at `count` of its elements."""
    subject, backward = maker.subject, maker.subject.backward
    assert backward
    back, data = maker.gradients(backward, form), f"data{index}"
    wide = _widened(maker, form, subject.wider)
    dtypes = set(wide.writer.altered.values())
    tensor = form.tensors[index]
    unit = 2 ** round(log2(max(map(abs, tensor.range)) / 2))
    eps = epsilon(dtypes)
    steps = [step * unit for step in STEPS if step >= sqrt(eps)]
    rtol = max(SLOPE_TOLERANCES.get(dtype, SLOPE_TOLERANCE) for dtype in dtypes)
    result = f"{wide.run(form, 'forward')}[{backward.output}]"
    premise = [
        *_prepared(maker, back),
        f'{data} = {data}.astype("{"complex128" if "complex" in tensor.dtype else "float64"}")',
        f"def run({data}):\n    return {result} + np.float64(0)",
        f"gradient = {wide.run(back)}[{backward.inputs.index(index)}]",
    ]
    limits = f"{steps}, rtol={rtol:g}, eps={eps:.3g}, floor={subject.size / 10:g}, count={count}"
    compared = (
        f"got, expected = worst_slope(gradient, run, {data}, data{len(form.tensors)}, {limits})"
    )
    case = maker.case(DERIVATIVE, (*details, f"x{index}"), back, premise, [compared], forward=form)
    judge = WORST_SLOPE.format(
        flat=FLAT,
        unsteady=UNSTEADY,
        # Such a call reads one triangle, and its gradient is for changes that keep the symmetry.
        direction="change + change.conj().swapaxes(-1, -2)"
        if tensor.values == "definite"
        else "change",
        conjugate="np.conj" if maker.writer.dialect.conjugates_gradients else "np.asarray",
    )
    return judged(case, judge)
