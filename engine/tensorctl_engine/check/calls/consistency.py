"""The families that need no oracle: each asks a call to agree with itself."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from textwrap import indent

from tensorctl_engine.check.calls.cases import CaseMaker
from tensorctl_engine.check.calls.judges import IMPLIED_SHAPES
from tensorctl_engine.check.calls.scripts import (
    TF32_TOLERANCE,
    Form,
    agreement,
    fill_new_memory,
)
from tensorctl_engine.check.calls.variations import (
    MOST_ELEMENTS,
    ODD_SIZES,
    axes_by_size,
    other_sizes,
    resized,
    stays_valid,
)
from tensorctl_engine.check.case import EQUAL, Case, Question

READ_LAYOUTS = (
    *("transposed", "stepped", "padded", "tail", "reversed"),
    *("channels_last", "broadcast", "conjugated"),
)
WRITE_LAYOUTS = ("transposed", "stepped", "tail", "channels_last")
BACKWARD_LAYOUTS = ("transposed", "stepped", "channels_last", "broadcast")
# Several vectors of any width, and a remainder.
LONG = 67
# Longer than any of ODD_SIZES, and with no remainder for any block.
WHOLE_BLOCKS = 8192
MANY_BLOCKS = 1025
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
SEED = "import random; random.seed(0); np.random.seed(0)"
VARIES = "its results vary from run to run, so they cannot be compared"
UNLISTED_OUT = "it takes an out that its docs do not list"

REPEATABLE = Question(
    "Does it run, and give the same twice, whatever new memory holds?", "first", "second"
)
ON_A_VIEW = Question("Does a view give what its dense copy gives?", "dense", "view")
AS_PLAIN = Question("Does it write what its plain form returns?", "returned", "written")
INTO_A_VIEW = Question("Does a write to a view fill its cells of the base, and no others?")
INPUTS_KEPT = Question("Are the inputs left as they were?", "before", "after")
UPSTREAM_KEPT = Question("Is the gradient from upstream left as it was?", "before", "after")
DEGENERATE = Question(
    "When empty or 0-d, is there no stray memory, and the usual dtype?", "first", "second"
)
EMPTY_SHAPE = Question("Has an empty input the shape of result that larger ones imply?", "implied")
GRADIENTS_ON_A_VIEW = Question("Are the gradients the same for a view?", "dense", "view")
WITH_OTHERS_FROZEN = Question(
    "Is a gradient the same when the other inputs are frozen?", "unfrozen", "frozen"
)
ALONE = Question("Does an element give in a long tensor what it gives alone?", "alone", "long")
IN_A_TAIL = Question(
    "Does an element give at an odd length what it gives in whole blocks?", "whole", "odd"
)
AS_ON_THE_CPU = Question("Does this place give what the CPU gives?", "cpu", "here")


def _twice(maker: CaseMaker, form: Form) -> list[str]:
    """The same call over two kinds of stray memory."""
    dialect = maker.writer.dialect

    def once(name: str) -> list[str]:
        seed = [dialect.seed, SEED] if maker.subject.varies else []
        drain = [f"before_{name} = {dialect.drain}"] if dialect.drain else []
        return [*seed, *drain, f"{name} = {maker.run(form)}"]

    return [*once("wanted"), fill_new_memory(0x38), *once("found")]


def _on_views(
    maker: CaseMaker, question: Question, form: Form, layouts: Sequence[str]
) -> Iterator[Case]:
    """Each tensor that is only read, as a view in each layout."""
    for index, tensor in enumerate(form.tensors):
        name = f"x{index}"
        label = name if index < len(maker.subject.form.tensors) else "upstream"
        for view in maker.writer.views(tensor, () if index in form.written else layouts):
            premise = [*maker.writer.view(view, index), f"wanted = {maker.run(form)}"]
            steps = [f"found = {maker.run(form, **{name: 'view'})}"]
            judge = maker.on_other_values() if view.layout == "broadcast" else maker
            case = judge.case(question, [view.layout, label], form, premise, steps)
            yield replace(case, tried=form.describe({index: view.layout}))


def _into_views(maker: CaseMaker, form: Form, plain: Form | None) -> Iterator[Case]:
    """Each tensor that is written: it gets the plain result, and as a view, only it does."""
    writer, subject = maker.writer, maker.subject
    if plain:
        premise = [f"wanted = {maker.run(plain, 'reference')}"]
        steps = [f"found = {maker.run(form)}[-{len(form.written)}:]"]
        case = maker.case(AS_PLAIN, ["dense"], form, premise, steps, reference=plain)
        # A comparison in place, for one, stores its truth values as floats.
        verdict = agreement(subject.rtol, subject.floor, subject.masks, dtypes=False)
        yield replace(case, verdict=verdict)
    for from_the_end, index in enumerate(form.written, -len(form.written)):
        for view in writer.views(form.tensors[index], WRITE_LAYOUTS, writable=True):
            premise = [
                *writer.view(view, index),
                "wanted = read(base)",
                f"{view.view('wanted[0]')}[...] = {maker.run(form)}[{from_the_end}]",
            ]
            steps = [f"call({writer.tensors(form, **{f'x{index}': 'view'})})", "found = read(base)"]
            case = maker.case(INTO_A_VIEW, [view.layout, f"x{index}"], form, premise, steps)
            yield replace(case, tried=form.describe({index: view.layout}))


def strided(maker: CaseMaker) -> Iterator[Case]:
    subject, form = maker.subject, maker.subject.form
    yield maker.case(REPEATABLE, ["dense"], form, _twice(maker, form))
    if not subject.runs:
        return
    for details, other, _ in other_sizes(form) if subject.own else ():
        yield maker.on_other_values().case(REPEATABLE, details, other, _twice(maker, other))
    if subject.varies:
        yield replace(maker.case(ON_A_VIEW, ["views"], form, ()), skip=VARIES)
    else:
        yield from _on_views(maker, ON_A_VIEW, form, READ_LAYOUTS)


def out(maker: CaseMaker) -> Iterator[Case]:
    subject, form = maker.subject, maker.subject.form
    if subject.call.outs:
        yield from _into_views(maker, form, subject.plain if subject.has_plain else None)
    elif subject.takes_out:
        excuse = UNLISTED_OUT if subject.hides_out else None
        for case in _into_views(maker, form.with_out(subject.results), form):
            yield replace(case, left_open=excuse, may_refuse=excuse)


def _inputs_kept(
    maker: CaseMaker, question: Question, name: str, form: Form, kept: list[int]
) -> Case:
    are_all = len(kept) == len(form.tensors)
    chosen = "read(inputs)" if are_all else f"read([inputs[i] for i in {kept}])"
    premise = [f"inputs = [{maker.writer.tensors(form)}]", f"wanted = {chosen}", "call(*inputs)"]
    case = maker.case(question, [name], form, premise, [f"found = {chosen}"])
    return replace(case, verdict=agreement(0))


def inplace(maker: CaseMaker) -> Iterator[Case]:
    subject, form = maker.subject, maker.subject.form
    if not maker.writer.dialect.has_views:
        return
    kept = [index for index in range(len(form.tensors)) if index not in form.written]
    if kept:
        yield _inputs_kept(maker, INPUTS_KEPT, "inputs_kept", form, kept)
    if form.written and not (subject.call.outs or subject.varies):
        comparable = subject.has_plain and len(form.written) == 1
        yield from _into_views(maker, form, subject.plain if comparable else None)


def degenerate(maker: CaseMaker) -> Iterator[Case]:
    writer, ordinary, backward = maker.writer, maker.subject.form, maker.subject.backward
    dtypes = "[getattr(x, 'dtype', None) for x in parts(call({}))]"
    same_dtypes: Sequence[str] = SAME_DTYPES
    if writer.simple:
        dtypes = "call({})[0].dtype" if ordinary.written else "call({}).dtype"
        same_dtypes = SAME_DTYPE
    axes = {size: axis for size, axis in axes_by_size(ordinary.tensors).items() if size}
    forms = {f"empty-{axis}": resized(ordinary, size, 0) for size, axis in axes.items()}
    forms["0d"] = ordinary.reshaped([()] * len(ordinary.tensors))
    for name, form in forms.items():
        premise = [
            f"usual = {dtypes.format(writer.tensors(ordinary))}",
            form.data,
            *_twice(maker, form),
            f"dtypes = {dtypes.format(writer.tensors(form))}",
        ]
        case = maker.case(DEGENERATE, [name], ordinary, premise)
        yield replace(case, verdict=(*case.verdict, *same_dtypes), tried=form.described)
        if backward and backward.works:
            back = maker.gradients(backward, form, upstream=False)
            yield maker.case(DEGENERATE, [name, "backward"], back, _twice(maker, back))
    for size, axis in axes.items():
        if stays_valid(ordinary.tensors, size, 1) and not maker.subject.varies:
            yield _empty_shape(maker, size, axis)


def _empty_shape(maker: CaseMaker, size: int, axis: str) -> Case:
    form = maker.subject.form
    body = [*form.data_lines({size: "n"}), f"return [a.shape for a in {maker.run(form)}]"]
    # A count of blocks looks constant until the size passes one block.
    is_long_too = maker.subject.own and resized(form, size, MANY_BLOCKS).elements <= MOST_ELEMENTS
    premise = [
        "def shapes(n):\n" + indent("\n".join(body), "    "),
        f"sizes = {sorted({1, 2, size, *[MANY_BLOCKS] * is_long_too})}",
        "got, expected = implied_shapes(shapes(0), [shapes(n) for n in sizes], sizes)",
    ]
    case = maker.case(EMPTY_SHAPE, ["shape", axis], form, premise)
    preamble = (*case.preamble, "", IMPLIED_SHAPES)
    return replace(case, preamble=preamble, verdict=EQUAL, tried=resized(form, size, 0).described)


def gradient(maker: CaseMaker) -> Iterator[Case]:
    backward = maker.subject.backward
    if not backward:
        return
    every = maker.gradients(backward)
    yield maker.case(REPEATABLE, ["dense"], every, _twice(maker, every))
    if not backward.works:
        return
    yield from _on_views(maker, GRADIENTS_ON_A_VIEW, every, BACKWARD_LAYOUTS)
    if maker.subject.own and maker.writer.dialect.has_views:
        # A residual connection hands the same gradient to both of its branches.
        upstream = len(every.tensors) - 1
        yield _inputs_kept(maker, UPSTREAM_KEPT, "upstream_kept", every, [upstream])
    for position, index in enumerate(backward.inputs if len(backward.inputs) > 1 else ()):
        alone = maker.gradients(backward._replace(inputs=[index]))
        among_all = replace(every, source=f"{every.source}[{position}]")
        premise = [f"wanted = {maker.run(among_all, 'reference')}"]
        steps = [f"found = {maker.run(alone)}"]
        details = ["alone", f"x{index}"]
        yield maker.case(WITH_OTHERS_FROZEN, details, alone, premise, steps, reference=among_all)


def position(maker: CaseMaker) -> Iterator[Case]:
    if not maker.subject.elementwise:
        return
    maker = maker.on_other_values()
    ordinary = maker.subject.form

    def of_length(length: int) -> Form:
        shape = (*[1] * (len(ordinary.tensors[0].shape) - 1), length)
        return ordinary.reshaped([shape] * len(ordinary.tensors))

    form = of_length(1)
    compared = [
        f"wanted = [alone.repeat({LONG}, -1) for alone in {maker.run(form)}]",
        f"found = {maker.run(form, data=f'data{{}}.repeat({LONG}, -1)')}",
    ]
    for index, tensor in enumerate(form.tensors):
        for name, value in _special_values(tensor.dtype).items():
            premise = [f"data{index}[...] = {value}", *compared]
            case = maker.case(ALONE, [name, f"x{index}"], form, premise)
            yield replace(case, tried=of_length(LONG).describe({index: f"all {value}"}))
    whole = of_length(WHOLE_BLOCKS)
    for length in ODD_SIZES if maker.subject.own else ():
        compared = [
            f"wanted = [whole[..., :{length}] for whole in {maker.run(whole)}]",
            f"found = {maker.run(whole, data=f'data{{}}[..., :{length}].copy()')}",
        ]
        case = maker.case(IN_A_TAIL, [f"size{length}"], whole, compared)
        yield replace(case, tried=of_length(length).described)


def _special_values(dtype: str) -> dict[str, str]:
    """Source for each, by its name in an id."""
    if "float" not in dtype:
        return {}
    huge = HUGE.get(dtype, "1e30")
    return {
        "nan": "np.nan",
        "infinity": "np.inf",
        "minus_infinity": "-np.inf",
        "subnormal": SUBNORMAL.get(dtype, "1e-39"),
        "huge": huge,
        "minus_huge": f"-{huge}",
    }


def across(maker: CaseMaker) -> Iterator[Case]:
    writer, subject = maker.writer, maker.subject
    target, to_host = writer.target, writer.dialect.to_host
    if target.place.kind == "cpu":
        return
    forms = {"forward": subject.form}
    if subject.backward and subject.backward.works:
        forms["backward"] = maker.gradients(subject.backward)
    for name, form in forms.items():
        if to_host:
            arrays = ", ".join(
                writer.ndarray(f"data{index}.copy()", each.dtype)
                for index, each in enumerate(form.tensors)
            )
            on_host = [to_host, f"wanted = read(call({arrays}))"]
        else:
            host = replace(maker, writer=replace(writer, target=target.on_host()))
            on_host = [f"wanted = {host.run(form)}"]
        case = maker.case(AS_ON_THE_CPU, [name], form, [f"found = {maker.run(form)}", *on_host])
        rtol = max(subject.rtol, TF32_TOLERANCE)
        verdict = agreement(rtol, subject.floor, subject.masks, dtypes=not to_host)
        yield replace(case, verdict=verdict, cards=target.cards())
