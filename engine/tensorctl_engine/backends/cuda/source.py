"""The CUDA C of the card's kernels, as text, so that it can be compiled without CuPy or a card.

CuPy flushes float32 and bfloat16 subnormals to zero in every kernel, and refuses 8-bit floats.
Floats therefore enter and leave these kernels as bit patterns, and all arithmetic is in float64.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorctl_engine.backends.base import FoldKind
from tensorctl_engine.core.dtypes import FLOAT64, DType

_INFINITY = "__longlong_as_double(0x7ff0000000000000LL)"
_NAN = "__longlong_as_double(0x7ff8000000000000LL)"

_NARROW_FLOAT = """
__device__ inline double widen_element(unsigned int bits) {{
    const unsigned int magnitude = bits & {sign_bit}u - 1u;
    double value = __longlong_as_double((long long)magnitude << {spare_bits}) * {rebias!r};
    if (magnitude >= {overflow}u) value = magnitude >= {first_nan}u ? {nan} : {infinity};
    return bits & {sign_bit}u ? -value : value;
}}

__device__ inline unsigned int narrow_element(double value) {{
    if (value != value) return {quiet_nan}u;
    const unsigned int sign = __double_as_longlong(value) < 0 ? {sign_bit}u : 0u;
    const double magnitude = fabs(value);
    if (magnitude >= 1e40) return sign | {overflow}u;
    int exponent = (int)(__double_as_longlong(magnitude) >> 52) - 1023;
    if (exponent < {min_exponent}) exponent = {min_exponent};
    const long long steps = (long long)rint(scalbn(magnitude, {fraction_bits} - exponent));
    const long long bits = ((long long)(exponent - ({min_exponent})) << {fraction_bits}) + steps;
    return sign | (bits < {overflow}LL ? (unsigned int)bits : {overflow}u);
}}
"""


class ElementwiseSource(NamedTuple):
    """The arguments of `cupy.ElementwiseKernel`."""

    in_params: str
    out_params: str
    operation: str
    name: str
    preamble: str


class ReductionSource(NamedTuple):
    """The arguments of `cupy.ReductionKernel`."""

    in_params: str
    out_params: str
    map_expr: str
    reduce_expr: str
    post_map_expr: str
    identity: str
    name: str
    reduce_type: str
    preamble: str


def carrier(dtype: DType) -> DType:
    """The dtype in which a kernel receives the elements of a real dtype."""
    return dtype if dtype.kind in ("int", "uint") or dtype == FLOAT64 else dtype.bits


def wide_type(dtype: DType) -> tuple[str, str]:
    """The NumPy and C names of the 64-bit type that holds every value of a real dtype."""
    if dtype.inexact:
        return "float64", "double"
    return ("uint64", "unsigned long long") if dtype.kind == "uint" else ("int64", "long long")


def preamble(dtype: DType) -> str:
    """`widen_element`, and for floats below 64 bits `narrow_element`, which rounds once."""
    if dtype.kind != "float" or dtype == FLOAT64:
        wide = wide_type(dtype)[1]
        value = "value != 0" if dtype.kind == "bool" else "value"
        return f"__device__ inline {wide} widen_element({wide} value) {{ return {value}; }}\n"
    fraction_bits = dtype.precision - 1
    sign_bit = 1 << (8 * dtype.itemsize - 1)
    bias = (sign_bit >> fraction_bits) // 2 - 1
    # The "fn" types have no infinity, and give their top exponent to finite values but for one NaN.
    has_infinity = not dtype.name.endswith("fn")
    overflow = sign_bit - (1 << fraction_bits if has_infinity else 1)
    return _NARROW_FLOAT.format(
        sign_bit=sign_bit,
        fraction_bits=fraction_bits,
        spare_bits=52 - fraction_bits,
        rebias=2.0 ** (1023 - bias),
        min_exponent=1 - bias,
        overflow=overflow,
        first_nan=overflow + has_infinity,
        quiet_nan=overflow | 1 << (fraction_bits - 1),
        nan=_NAN,
        infinity=_INFINITY,
    )


def widening(dtype: DType) -> ElementwiseSource:
    parameters = f"{carrier(dtype)} x", f"{wide_type(dtype)[0]} y"
    return ElementwiseSource(*parameters, "y = widen_element(x)", f"widen_{dtype}", preamble(dtype))


def narrowing(dtype: DType) -> ElementwiseSource:
    parameters = "float64 x", f"{carrier(dtype)} y"
    operation = "y = narrow_element(x)"
    return ElementwiseSource(*parameters, operation, f"narrow_{dtype}", preamble(dtype))


def folding(dtype: DType, kind: FoldKind, *, centered: bool, shifted: bool) -> ReductionSource:
    """Its inputs are `x` and `scale`; then `imag` for counts, or `center` and `origin` for sums."""
    # Every fold takes `scale`: CuPy sends one with a single input through another template, CUB's.
    inputs = [f"{carrier(dtype)} x", "float64 scale"]
    result, combine, identity = ("int64", "long long"), "a + b", "0"
    if kind in ("min", "max"):
        result, term = wide_type(dtype), "widen_element(x)"
        combine = f"(a != a || a {'<' if kind == 'min' else '>'} b) ? a : b"
        identity = {
            "float64": (_INFINITY, f"-{_INFINITY}"),
            "int64": ("0x7fffffffffffffffLL", "(-0x7fffffffffffffffLL - 1)"),
            "uint64": ("0xffffffffffffffffULL", "0"),
        }[result[0]][kind == "max"]
    elif kind == "wrapping_sum":
        # Signed overflow is undefined in C.
        result, term = ("int64", "unsigned long long"), "(unsigned long long)widen_element(x)"
    elif kind in ("nonfinite", "nan"):
        inputs.append(f"{carrier(dtype)} imag")
        test = "isnan" if kind == "nan" else "!isfinite"
        term = f"({test}(widen_element(x)) || {test}(widen_element(imag)))"
    else:
        result, term = ("float64", "double"), "widen_element(x)"
        inputs += ["float64 center"] * centered + [f"{dtype} origin"] * shifted
        if shifted:
            term = "((unsigned long long)x - (unsigned long long)origin)"
        term = f"((double){term} * scale{' - center * scale' * centered})"
        if kind == "squares":
            term = f"{term} * {term}"
    name = f"fold_{kind}_{dtype}{'_centered' * centered}{'_shifted' * shifted}"
    return ReductionSource(
        ", ".join(inputs),
        f"{result[0]} y",
        f"({term})",
        combine,
        "y = a",
        identity,
        name,
        result[1],
        preamble(dtype),
    )
