"""The family `cases`: the lines of a PaddleAPITest config, held to NumPy."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from tensorctl_engine.check.case import Case, case_id, close
from tensorctl_engine.check.cases import empty, moveaxis, reduce
from tensorctl_engine.check.cases.api_config import (
    ConfigLine,
    TensorSpec,
    UncheckableError,
    WrittenList,
)
from tensorctl_engine.check.cases.operand import Operand
from tensorctl_engine.check.cases.reductions import REDUCTION_ORACLES, RTOL, Axis, reduced_axes
from tensorctl_engine.check.framework import Target

FAMILY = "cases"
MOST_ELEMENTS = 2**26
MOST_AXES = 32  # NumPy 1's limit
# How many consecutive integers each narrow dtype holds. Past that, values tie or round.
EXACT_UP_TO = {"int8": 2**8, "bfloat16": 2**8, "float16": 2**11, "float32": 2**24}
# A config's sums have any length, and no order of adding is promised.
LONG_SUM_RTOL = 1e-2
FLOAT16_MAX = 65504


def cases(target: Target, lines: Sequence[ConfigLine]) -> Iterator[Case]:
    for line in lines:
        try:
            case = _case(_with_lists(target, line), line)
            name = case_id(FAMILY, line.api, line.arguments["x"].dtype, line.digest)
            yield replace(case, id=name, call=line.text)
        except UncheckableError as error:
            name = case_id(FAMILY, line.api, line.digest)
            yield Case(name, skip=f"line {line.number}: {error}")


def _with_lists(target: Target, line: ConfigLine) -> Target:
    """The target, with each list of axes spelled as one where it takes that. NumPy takes tuples."""
    framework, calls = target.framework, target.framework.calls
    for name in ("axis", "source", "destination") if framework.takes_axis_lists else ():
        if isinstance(axes := line.arguments.get(name), WrittenList) and "arg" not in line.api:
            text = str([axis for axis in axes if type(axis) is int])
            calls = {key: call.replace(f"{{{name}}}", text) for key, call in calls.items()}
    return replace(target, framework=replace(framework, calls=calls))


def _case(target: Target, line: ConfigLine) -> Case:
    if line.problem:
        raise UncheckableError(line.problem)
    x = line.arguments.get("x")
    if not isinstance(x, TensorSpec):
        raise UncheckableError('its input is not like Tensor([2, 3], "float32")')
    if not target.dtypes(x.dtype):
        raise UncheckableError(f"{target.framework.name} is not checked with {x.dtype[:40]!r}")
    if len(x.shape) > MOST_AXES or prod(size or 1 for size in x.shape) > MOST_ELEMENTS:
        raise UncheckableError(f"the limits are {MOST_ELEMENTS:,} elements and {MOST_AXES} axes")
    operand = Operand(dtype=x.dtype, given_shape=x.shape)
    if line.api != "moveaxis":
        return _reduced(target, line, operand)
    if not target.offers("moveaxis"):
        raise UncheckableError("moveaxis is not checked on this framework")
    source, destination = (
        _axis(line.arguments.get(name), x.shape) for name in ("source", "destination")
    )
    if None in (source, destination) or _count(source) != _count(destination):
        raise UncheckableError("source and destination do not name as many axes as each other")
    return moveaxis.moved(target, "", operand, source, destination)


def _count(axis: Axis) -> int:
    return len(reduced_axes(axis, 0))


def _axis(given: Any, shape: tuple[int, ...]) -> Axis:
    """Paddle reads an empty list as every axis."""
    if given is None or given == ():
        return None
    axes = tuple(given) if isinstance(given, tuple) else (given,)
    if not all(type(axis) is int for axis in axes):
        raise UncheckableError("its axes are not plain integers")
    rank = len(shape)
    if not all(-rank <= axis < rank for axis in axes) or len({a % rank for a in axes}) < len(axes):
        raise UncheckableError(f"NumPy has no answer for axes {list(axes)} of {rank}")
    return axes if isinstance(given, tuple) else axes[0]


def _reduced(target: Target, line: ConfigLine, operand: Operand) -> Case:
    arguments, shape, dtype = line.arguments, operand.shape, operand.dtype
    unbiased = line.api in ("var", "std") and arguments.get("unbiased", True)
    reduction = REDUCTION_ORACLES[f"{line.api}_unbiased" if unbiased else line.api]
    if not target.offers(f"reduce:{reduction.name}") or dtype not in reduction.dtypes:
        raise UncheckableError(f"{reduction.name} of {dtype} is not checked on this framework")
    if arguments.get("dtype") not in (None, "int64" if reduction.gives_index else dtype):
        raise UncheckableError("a conversion by the dtype argument is not checked")
    axis, keepdims = _axis(arguments.get("axis"), shape), arguments.get("keepdim", False)
    if keepdims not in (True, False, None) or (reduction.gives_index and _count(axis) > 1):
        raise UncheckableError(f"paddle.{line.api} does not take such an axis or keepdim")
    takes_one = reduction.gives_index or reduction.name in target.framework.takes_one_axis
    if takes_one and isinstance(axis, tuple) and len(axis) == 1:
        (axis,) = axis
    if 0 in shape:
        return empty.reduced(target, reduction, shape, axis, dtype, bool(keepdims))
    length = prod(shape[each] for each in reduced_axes(axis, len(shape)))
    adds = reduction.rounds or reduction.name in ("sum", "nansum")
    if adds and dtype == "float16" and length * 9 > FLOAT16_MAX:
        raise UncheckableError("a sum of so many values overflows float16")
    case = reduce.plain(target, reduction, operand, axis, bool(keepdims))
    if reduction.gives_index and prod(shape) > EXACT_UP_TO.get(dtype, MOST_ELEMENTS):
        return replace(case, left_open=f"so many {dtype} values tie, and either index is right")
    if (adds and dtype in ("float32", "complex64") and length > 2**10) or dtype == "bfloat16":
        return replace(case, verdict=close(max(LONG_SUM_RTOL, RTOL.get(dtype, 0))))
    return replace(case, verdict=close(RTOL[dtype])) if adds and dtype == "float16" else case
