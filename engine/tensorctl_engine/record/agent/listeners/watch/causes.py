"""Why an operation gave a NaN or an infinity, from its name and the values of its inputs."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from .tensors import Tensors

NAN, INFINITY, MINUS_INFINITY = "NaN", "inf", "-inf"

# Kinds of cause. An infinity of the first three kinds is as programs mean it to be.
MASK = "mask"  # written on purpose
LOG_OF_ZERO = "log of zero"
ARRIVAL = "arrival"  # no operation that was seen made it
OVERFLOW = "overflow"
INVALID = "invalid"  # any other, such as a quotient by zero
INTENDED = (MASK, LOG_OF_ZERO, ARRIVAL)

LARGEST = {
    "float16": 65504.0,
    "bfloat16": 3.3895313892515355e38,
    "float32": 3.4028234663852886e38,
    "float64": 1.7976931348623157e308,
}
_LOGARITHMS = ("log", "log2", "log10", "log1p", "xlogy", "kl_div", "kldiv_loss")
_QUOTIENTS = re.compile(r"(?<!kl_)div|reciprocal|remainder|fmod")
_OPTIMIZERS = re.compile(r"adam|adagrad|adadelta|rmsprop|lamb")
_BOUNDED = ("acos", "asin", "acosh", "atanh", "arccos", "arcsin", "erfinv", "logit")
_TAKES_A_MASK = re.compile(r"^(add|r?sub|scale|to|cast|copy|.*fill|full|where|scalar_tensor)")
_SINGULAR_AT_ZERO = re.compile(r"sqrt|^r?pow|^log(2|10)?$|norm$|^std|dist$|div|reciprocal|atan2")


class Cause(NamedTuple):
    kind: str
    why: str


class Case(NamedTuple):
    """An operation, and one output of it that is not finite."""

    name: str
    inputs: Sequence[Any]  # its tensors of floats, less any that it has overwritten
    arguments: Sequence[Any]  # all of them
    output: Any
    value: str  # the worst in the output


def value_of(least: float, most: float) -> str | None:
    """The worst value of a tensor with these extremes, or None if it is finite."""
    if math.isnan(least) or math.isnan(most):
        return NAN
    return INFINITY if most == math.inf else MINUS_INFINITY if least == -math.inf else None


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).rpartition(".")[2]


def from_finite(case: Case, tensors: Tensors) -> Cause:
    """For an operation whose inputs were all finite."""
    numbers = [each for each in case.arguments if isinstance(each, float)]
    if "norm" not in case.name and not all(map(math.isfinite, numbers)):
        kind = INVALID if case.value == NAN else MASK
        return Cause(kind, f"the program gave it {case.value} as a number")
    ranges = [tensors.extremes(each) for each in case.inputs]
    if _is_a_mask(case, ranges, numbers):
        return Cause(MASK, f"a mask is below the least {dtype_of(case.output)}")
    return (
        _outside_its_domain(case, ranges, tensors)
        or _of_no_values(case)
        or _overflow(case, max((max(-least, most) for least, most in ranges), default=None))
    )


def _is_a_mask(case: Case, ranges: Sequence[tuple[float, float]], numbers: Sequence[float]) -> bool:
    """Whether a stand-in for -inf, such as -1e9 or a dtype's least value, has become -inf."""
    scales_flags = case.name.startswith("mul") and any(most == 1 for _, most in ranges)
    if case.value != MINUS_INFINITY or not (scales_flags or _TAKES_A_MASK.match(case.name)):
        return False
    sizes = [-each for each in (*numbers, *(least for least, _ in ranges)) if each <= -1e4]
    return any(
        math.isclose(size, usual, rel_tol=1e-6)
        for size in sizes
        for usual in (*LARGEST.values(), 10.0 ** round(math.log10(size)))
    )


def _outside_its_domain(
    case: Case, ranges: Sequence[tuple[float, float]], tensors: Tensors
) -> Cause | None:
    name, is_nan = case.name, case.value == NAN
    least = f", {ranges[0][0]:.3g}" if ranges and ranges[0][0] < 0 else ""
    if name in _LOGARITHMS and is_nan:
        return Cause(INVALID, f"the logarithm of a negative number{least}")
    if name in _LOGARITHMS:
        return Cause(LOG_OF_ZERO, "the logarithm of 0")
    if name in ("sqrt", "rsqrt", "pow") and is_nan:
        return Cause(INVALID, f"the root of a negative number{least}")
    if "ctc" in name and not is_nan:
        return Cause(INVALID, "a target is too long to be aligned with its input")
    if name == "rsqrt":
        return Cause(INVALID, "a division by the root of 0")
    if name == "pow" and _is_infinite_at_zero(case, tensors):
        return Cause(INVALID, "0 to a negative power, which is a division by zero")
    if name in _BOUNDED:
        return Cause(INVALID, f"its input is at or beyond the edge of the domain of {name}")
    if _QUOTIENTS.search(name) and _divides_by_zero(case, tensors):
        return Cause(INVALID, _quotient_by_zero(case))
    if _OPTIMIZERS.search(name) and is_nan:
        return Cause(INVALID, _quotient_by_zero(case))
    return None


def _is_infinite_at_zero(case: Case, tensors: Tensors) -> bool:
    if not case.inputs or case.inputs[0].shape != case.output.shape:
        return False
    at_zero = tensors.widened(case.inputs[0]) == 0
    return bool((at_zero & tensors.widened(case.output).isinf()).any())


def _divides_by_zero(case: Case, tensors: Tensors) -> bool:
    operands = [each for each in case.arguments if _is_operand(each)]
    first_divides = case.name in ("reciprocal", "rdivide")
    divisor = operands[0 if first_divides else 2 if case.name == "addcdiv" else 1]
    if isinstance(divisor, (int, float)):
        return divisor == 0
    if tensors.memory(divisor) == tensors.memory(case.output):  # overwritten
        return True
    return bool((tensors.widened(divisor) == 0).any())


def _is_operand(argument: Any) -> bool:
    return isinstance(argument, (int, float)) or hasattr(argument, "shape")


def _quotient_by_zero(case: Case) -> str:
    why = "a division of 0 by 0" if case.value == NAN else "a division by 0"
    if case.name == "addcdiv" or _OPTIMIZERS.search(case.name):
        return f"{why}: the optimizer's eps is 0, or too small for {dtype_of(case.output)}"
    if case.value == NAN and math.prod(case.output.shape) == 1:
        return f"{why}, as in a mean over no labels"
    return why


def _of_no_values(case: Case) -> Cause | None:
    if case.value != NAN:
        return None
    if re.search(r"nll_loss|cross_entropy", case.name):
        return Cause(INVALID, "a loss over no labels: each is ignored, or has no weight")
    if any(0 in getattr(each, "shape", ()) for each in case.arguments):
        return Cause(INVALID, "a mean over no values: its input is empty")
    if re.match(r"std|var", case.name):
        return Cause(INVALID, "the spread of a single value, which divides by 0")
    return None


def _overflow(case: Case, largest: float | None) -> Cause:
    dtype = dtype_of(case.output)
    if case.value == NAN and (largest or 0) < math.sqrt(LARGEST.get(dtype, 0)):
        return Cause(INVALID, "its inputs are finite, so it may divide 0 by 0 inside")
    limit = f", which ends at {LARGEST[dtype]:.5g}" if dtype in LARGEST else ""
    inputs = "" if largest is None else f"; its inputs reach {largest:.3g}"
    return Cause(OVERFLOW, f"an overflow of {dtype}{limit}{inputs}")


def from_infinity(case: Case, infinite: Any, tensors: Tensors) -> Cause:
    """For an operation that made a NaN of the infinities in its input `infinite`."""
    if re.search(r"softmax|attention|cross_entropy|^sub", case.name):
        row = _masked_row(tensors.widened(infinite), case)
        if row is not None:
            return Cause(INVALID, f"{row} of its input is all -inf")
    if re.match(r"mul|scale|b?mm|matmul|xlogy", case.name):
        return Cause(INVALID, "0 times an infinity")
    if re.match(r"r?sub|add$|sum|mean", case.name):
        return Cause(INVALID, "an infinity less an infinity")
    return Cause(INVALID, "its input holds an infinity")


def _masked_row(scores: Any, case: Case) -> str | None:
    if not scores.shape:
        return None
    axes = [each for each in case.arguments if type(each) is int] if "softmax" in case.name else []
    axis = axes[0] if axes and case.name.endswith("softmax") else -1
    masked = (scores == -math.inf).all(axis)
    if not masked.any():
        return None
    if not masked.shape:
        return "the one row"
    index = masked.nonzero()[0].tolist()
    return f"row {index[0]}" if len(index) == 1 else f"row [{','.join(map(str, index))}]"


def of_gradient(name: str, output: Any, inner: Cause | None) -> Cause:
    """For the gradient of the operation `name`. `inner` is the cause at the kernel, if known."""
    if inner is not None and inner.kind == OVERFLOW:
        return Cause(OVERFLOW, f"in its gradient, {inner.why}")
    if name in _BOUNDED:
        return Cause(INVALID, f"the derivative of {name} is infinite at the edge of its domain")
    if _SINGULAR_AT_ZERO.search(name):
        return Cause(INVALID, f"the derivative of {name} is not finite at 0")
    if inner is not None:
        return Cause(INVALID, f"in its gradient, {inner.why}")
    return Cause(
        OVERFLOW, f"its gradient is not finite, as after an overflow of {dtype_of(output)}"
    )
