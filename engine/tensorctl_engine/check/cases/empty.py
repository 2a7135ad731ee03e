"""Reductions of tensors that have no elements."""

from collections.abc import Iterator
from math import prod

from tensorctl_engine.check.case import Case, case_id, raises
from tensorctl_engine.check.cases.operand import Shape, numpy_dtype
from tensorctl_engine.check.cases.reductions import (
    Axis,
    Reduction,
    axis_name,
    offered,
    reduced_axes,
)
from tensorctl_engine.check.framework import Target

SHAPES_AND_AXES: list[tuple[Shape, Axis]] = [
    ((2, 0, 4), 1),
    ((2, 0, 4), 0),
    ((2, 0, 4), -1),
    ((2, 0, 4), None),
    ((2, 0, 4), (0, 1)),
    ((0,), 0),
]
NO_ANSWER = "no element can be picked from an empty axis, and the docs do not say what comes back"
NO_NAN = "an integer mean cannot be NaN, and the docs do not say what comes back"


def cases(target: Target) -> Iterator[Case]:
    for reduction in offered(target):
        for shape, axis in SHAPES_AND_AXES:
            if not (reduction.gives_index and isinstance(axis, tuple)):
                yield reduced(target, reduction, shape, axis)
    for reduction in offered(target, "mean", "sum"):
        yield reduced(target, reduction, (2, 0, 4), 1, keepdims=True)
        for dtype in target.dtypes("float64", "complex64"):
            yield reduced(target, reduction, (2, 0, 4), 1, dtype)


def reduced(
    target: Target,
    reduction: Reduction,
    shape: Shape,
    axis: Axis,
    dtype: str = "float32",
    keepdims: bool = False,
) -> Case:
    name = case_id(
        "empty",
        reduction.name,
        "x".join(map(str, shape)),
        axis_name(axis),
        None if dtype == "float32" else dtype,
        "keepdims" if keepdims else None,
    )
    steps = [
        f'data = np.zeros({shape}, "{numpy_dtype(dtype)}")',
        f"x = {target.tensor('data', dtype)}",
    ]
    axes = [each % len(shape) for each in reduced_axes(axis, len(shape))]
    if reduction.selects and any(shape[each] == 0 for each in axes):
        size = prod(length for each, length in enumerate(shape) if each not in axes)
        valid = reduction.call(target, axis, x=target.tensor(f'np.ones({(2,) * len(shape)}, "f4")'))
        call = reduction.call(target, axis, keepdims)
        steps = [valid, *steps, *no_stray_memory(target, call, dtype, size)]
        return Case(name, steps, raises(call), ["import contextlib"], left_open=NO_ANSWER)
    steps += reduction.compare(target, "data", dtype, axis, keepdims)
    left_open = NO_NAN if reduction.cuts_to(target, dtype) else None
    return Case(name, steps, reduction.verdict(dtype), left_open=left_open)


def no_stray_memory(target: Target, call: str, dtype: str, size: int) -> list[str]:
    """A fixed answer, such as -inf, may be meant. One that follows what was in memory is not."""
    freed = target.tensor('np.full(size, 1000 + turn, "f4")')
    return [
        'expected = "an error"',
        "results, seen = [], []",
        "with contextlib.suppress(Exception):",
        f"    for turn in range({8 if size < 2**20 else 2}):",
        f"        [{freed} for size in {size, 2 * size, 64} * 2]  # freed at once",
        f"        results.append({call})",
        f"    seen = np.unique([{target.read('y', dtype)} for y in results]).tolist()",
        "if len(seen) > 1:",
        '    raise AssertionError(f"the result is uninitialised memory: {seen[-3:]}")',
    ]
