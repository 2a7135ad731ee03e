"""The family that tells a wrong tail, tile or accumulator with no reference to compare with.

A sum, a softmax and a batch of rows do not care in what order an axis comes. A kernel that loses
its tail, or carries a wrong or narrow state from tile to tile, does care, once the axis is long.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorctl_engine.check.calls.cases import CaseMaker
from tensorctl_engine.check.calls.judges import REORDERED, TYPICAL_MISS
from tensorctl_engine.check.calls.scripts import Form, names
from tensorctl_engine.check.calls.survey import LONG_AXIS
from tensorctl_engine.check.calls.values import judged, with_worst_miss, worst_miss_step
from tensorctl_engine.check.calls.variations import (
    ODD_SIZES,
    POSITIVE,
    axes_by_size,
    can_resize,
    has_free_values,
    resized,
    with_values,
)
from tensorctl_engine.check.case import Case, Question

ORDER = Question(
    "Does this axis give the same in any order, as it does at the listed size? If not, suspect a "
    "tail, a tile or an accumulator. For a window, give a reference.",
    "reordered",
    "in order",
)
# A shorter axis may be a pair or a point, of which the call knows the length.
SHORTEST_TILED = 8
# It leaves any group of up to half the axis as it is, which a quantiser needs.
HALVES_SWAPPED = f"np.roll(np.arange({LONG_AXIS}), {LONG_AXIS // 2})"


def order(maker: CaseMaker) -> Iterator[Case]:
    subject, listed = maker.subject, maker.subject.form
    maker = maker.on_other_values()
    for size, axis in axes_by_size(listed.tensors).items():
        if size not in subject.unordered:
            continue
        if size >= SHORTEST_TILED:
            long, details = resized(listed, size, LONG_AXIS), [f"size{LONG_AXIS}", axis]
            yield _reordered(maker, details, long, size, HALVES_SWAPPED)
            spread = with_values(long, values="spread")
            yield _reordered(maker, ["spread", *details], spread, size, HALVES_SWAPPED)
            yield from _cancelling(maker, ["cancelling", *details], long, size)
        for length in ODD_SIZES if subject.unordered[size] else ():
            if length > 1 and can_resize(listed, size, length):
                odd, details = resized(listed, size, length), [f"size{length}", axis]
                yield _reordered(maker, details, odd, size, f"rng.permutation({length})")


def _premise(maker: CaseMaker, form: Form, size: int, order: str) -> list[str]:
    """They define `run`, which reorders the axes that were listed with `size`, and back again."""
    subject, inputs = maker.subject, names(range(len(form.tensors)), "data")
    input_axes, result_axes = subject.axes_of(size)
    return [
        REORDERED,
        f"order = {order}",
        f"def run({inputs}):",
        f"    [{inputs}] = reordered([{inputs}], {input_axes}, order)",
        f"    return reordered({maker.run(form)}, {result_axes}, np.argsort(order))",
        f"found = {maker.run(form)}",
    ]


def _reordered(maker: CaseMaker, details: Sequence[str], form: Form, size: int, order: str) -> Case:
    premise = _premise(maker, form, size, order)
    case = maker.case(ORDER, details, form, premise, [worst_miss_step(maker, form)])
    return with_worst_miss(maker, case)


def _cancelling(maker: CaseMaker, details: Sequence[str], form: Form, size: int) -> Iterator[Case]:
    """A sum that grows for half the axis and then shrinks keeps only its accumulator's errors.

    Those of a float32 accumulator would show in a float32 result, so this is for half precision.
    """
    subject = maker.subject
    input_axes, _ = subject.axes_of(size)
    free = [i for i, each in enumerate(form.tensors) if input_axes[i] and has_free_values(each)]
    if not (free and subject.dtypes & {"bfloat16", "float16"}):
        return
    first, form = free[0], with_values(form, bounds=POSITIVE)
    negated = f"data{first}.swapaxes(0, {input_axes[first][0]})[: {LONG_AXIS // 2}] *= -1"
    premise = [negated, *_premise(maker, form, size, HALVES_SWAPPED)]
    inputs = names(range(len(form.tensors)), "data")
    limits = f"rtol={subject.rtol:g}, floor={subject.size / 100:g}"
    step = f"got, expected = typical_miss(found, run({inputs}), {limits})"
    case = judged(maker.case(ORDER, details, form, premise, [step]), TYPICAL_MISS)
    yield replace(case, tried=form.describe({first: "first half negated"}))
