"""Reductions over every layout, dtype and axis, and on the values that trip them up."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import prod

from tensorctl_engine.check.case import EQUAL, Case, case_id, close, raises
from tensorctl_engine.check.cases.operand import Operand, numpy_dtype, operands
from tensorctl_engine.check.cases.reductions import (
    FLOAT32_RTOL,
    RTOL,
    Axis,
    Reduction,
    axis_name,
    offered,
    reduced_axes,
)
from tensorctl_engine.check.framework import Target

EXTREMES = ("min", "max", "amin", "amax", "argmin", "argmax")
POSITIONS = {"first": "0", "middle": "data.size // 2", "last": "-1"}
BAD_AXES: dict[str, Axis] = {"repeated": (0, 0), "aliased": (1, -1), "too_high": 2, "too_low": -3}
# Shape, value and axis of long sums, on which an accumulator of the input's own width stalls.
LONG_SUMS: list[tuple[str, tuple[int, ...], float, Axis]] = [
    ("float32", (2**25, 2), 0.1, 0),
    ("float32", (2**25,), 0.1, None),
    ("float16", (2**13, 2), 1.0, 0),
    ("bfloat16", (2**13, 2), 1.0, 0),
]
# Adding in a tree or in blocks does far better; a few running totals do far worse.
LONG_FLOAT32_RTOL = 1e-3
NAN_INDEX = "the docs do not say which index a NaN gives"


def cases(target: Target) -> Iterator[Case]:
    for group in (layouts, dtypes, large, axes, bad_axes):
        yield from group(target)
    for group in (nans, infinities, integers, integer_means, long_sums):
        yield from group(target)


def plain(
    target: Target, reduction: Reduction, operand: Operand, axis: Axis, keepdims: bool = False
) -> Case:
    keep = "keepdims" if keepdims else None
    steps = [
        *operand.steps(target, reduction.values),
        *reduction.compare(target, operand.view("data"), operand.dtype, axis, keepdims),
    ]
    name = case_id("reduce", reduction.name, operand, axis_name(axis), keep)
    length = prod(operand.shape[each] for each in reduced_axes(axis, len(operand.shape)))
    verdict = reduction.verdict(operand.dtype)
    return Case(name, steps, verdict, left_open=reduction.left_open(length))


def layouts(target: Target) -> Iterator[Case]:
    for reduction, operand, axis in product(offered(target), operands(target), (None, 0)):
        if operand.dtype in reduction.dtypes:
            yield plain(target, reduction, operand, axis)


def dtypes(target: Target) -> Iterator[Case]:
    for reduction in offered(target):
        for dtype in target.dtypes(*reduction.dtypes):
            if dtype != "float32":
                yield plain(target, reduction, Operand(dtype=dtype), 0)


def large(target: Target) -> Iterator[Case]:
    reductions = offered(target, "mean", "sum", "prod", "std", "max", "argmin", "any")
    views = operands(target, ("dense", "transposed"), "large")
    for reduction, operand, axis in product(reductions, views, (None, 0, 1)):
        case = plain(target, reduction, operand, axis)
        # Half a million squares are not exact in float32, and no order of adding them is promised.
        yield replace(case, verdict=close(1e-2)) if reduction.name == "std" else case


def axes(target: Target) -> Iterator[Case]:
    cube = Operand(size="3d", given_shape=(2, 3, 4))
    for reduction in offered(target):
        yield plain(target, reduction, cube, -2, keepdims=True)
        yield plain(target, reduction, Operand(size="0d"), None)
        if not reduction.gives_index:
            yield plain(target, reduction, cube, (-1, 0))


def bad_axes(target: Target) -> Iterator[Case]:
    for reduction, (name, axis) in product(offered(target), BAD_AXES.items()):
        several = isinstance(axis, tuple)
        if not (several and reduction.gives_index):
            steps = [*Operand().steps(target), reduction.call(target, (0, 1) if several else 0)]
            verdict = raises(reduction.call(target, axis))
            yield Case(case_id("reduce", reduction.name, "axis", name), steps, verdict)


def nans(target: Target) -> Iterator[Case]:
    """Vector kernels treat a NaN differently in the first lane, in the body and in the tail."""
    tiny = offered(target, *EXTREMES, "mean", "sum", "nansum", "nanmean", "nonfinite")
    jobs = [
        *product(tiny, ["tiny"], (None, 0)),
        *product(offered(target, "min", "max"), ["large"], (None, 0, 1)),
    ]
    for (reduction, size, axis), (position, index) in product(jobs, POSITIONS.items()):
        steps = [
            f"data = {Operand(size=size).data()}",
            f"data.flat[{index}] = np.nan",
            *reduction.compare_data(target, "float32", axis),
        ]
        name = case_id("reduce", reduction.name, "nan", position, size, axis_name(axis))
        left_open = NAN_INDEX if reduction.gives_index else None
        yield Case(name, steps, reduction.verdict("float32"), left_open=left_open)


def infinities(target: Target) -> Iterator[Case]:
    """An accumulator that starts from the largest finite number shows itself here."""
    rows = {
        "inf": "[np.inf] * 3",
        "minus_inf": "[-np.inf] * 3",
        "both_inf": "[1, np.inf, -np.inf]",
    }
    reductions = offered(target, *EXTREMES, "mean", "sum", "nansum", "nonfinite")
    for reduction, (name, row) in product(reductions, rows.items()):
        if reduction.gives_index and name != "both_inf":
            continue  # a tie
        steps = [
            f'data = np.array({row}, "float32")',
            *reduction.compare_data(target, "float32", None),
        ]
        yield Case(case_id("reduce", reduction.name, name), steps, reduction.verdict("float32"))


def integers(target: Target) -> Iterator[Case]:
    """Neighbours at the ends of the range, which a detour through floats cannot tell apart."""
    for dtype in target.dtypes("int32", "int64"):
        top = f"2**{int(dtype.removeprefix('int')) - 1}"
        rows = {"highest": f"[{top} - 2, {top} - 1, {top} - 3]", "lowest": f"[1 - {top}, -{top}]"}
        jobs = [
            *product(offered(target, *EXTREMES), rows.items()),
            *product(offered(target, "sum"), [("highest", f"[{top} - 4, 1, 2]")]),
        ]
        for reduction, (name, row) in jobs:
            steps = [
                f'data = np.array({row}, "{dtype}")',
                *reduction.compare_data(target, dtype, None),
                "got, expected = got.tolist(), expected.tolist()",
            ]
            yield Case(case_id("reduce", reduction.name, dtype, name), steps, EQUAL)


def integer_means(target: Target) -> Iterator[Case]:
    """A mean lies in the range of its values, although their sum does not."""
    for reduction, dtype in product(
        offered(target, "mean"), target.dtypes("int8", "int32", "int64")
    ):
        top = f"2**{int(dtype.removeprefix('int')) - 1}"
        for name, value in {"highest": f"{top} - 1", "lowest": f"-{top}"}.items():
            data = f'np.full(3, {value}, "{dtype}")'
            steps = [
                f"x = {target.tensor(data)}",
                f"expected = float({value})",
                f"got = {target.read(reduction.call(target, None))}",
            ]
            yield Case(case_id("reduce", "mean", dtype, name), steps, close(FLOAT32_RTOL))


def long_sums(target: Target) -> Iterator[Case]:
    for reduction, (dtype, shape, value, axis) in product(offered(target, "mean"), LONG_SUMS):
        if target.dtypes(dtype):
            data = f'np.full({shape}, {value}, "{numpy_dtype(dtype)}")'
            steps = [
                f"x = {target.tensor(data, dtype)}",
                f"expected = np.full({shape[1:]}, {value})",
                f"got = {target.read(reduction.call(target, axis), dtype)}",
            ]
            name = case_id("reduce", reduction.name, "long", dtype, axis_name(axis))
            yield Case(name, steps, close(RTOL.get(dtype, LONG_FLOAT32_RTOL)))
