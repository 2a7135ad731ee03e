"""The CUDA C of the card's kernels, as text, so that it can be compiled without CuPy or a card.

CuPy flushes float32 and bfloat16 subnormals to zero in every kernel, and refuses 8-bit floats.
Floats therefore enter and leave these kernels as bit patterns, and all arithmetic is in float64.
"""

from __future__ import annotations

from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from tensorctl_engine.backends.base import FoldKind
from tensorctl_engine.backends.host.numerics import float32_table, round_to
from tensorctl_engine.core.dtypes import FLOAT64, DType

COUNTERS = 1024

_INFINITY = "__longlong_as_double(0x7ff0000000000000LL)"
_NAN = "__longlong_as_double(0x7ff8000000000000LL)"
_LOWEST_AND_HIGHEST = {
    "float64": (f"(-{_INFINITY})", _INFINITY),
    "int64": ("(-0x7fffffffffffffffLL - 1)", "0x7fffffffffffffffLL"),
    "uint64": ("0ULL", "0xffffffffffffffffULL"),
}
_C_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}

_WIDEN_BY_FIELDS = """
__device__ inline double widen_element(unsigned int bits) {{
    const unsigned int magnitude = bits & {sign_bit}u - 1u;
    double value = __longlong_as_double((long long)magnitude << {spare_bits}) * {rebias!r};
    if (magnitude >= {infinite}u) value = magnitude > {infinite}u ? {nan} : {infinity};
    return bits & {sign_bit}u ? -value : value;
}}
"""

_WIDEN_BY_TABLE = """
__device__ const unsigned long long WIDENED[256] = {{{table}}};
__device__ inline double widen_element(unsigned int bits) {{
    return __longlong_as_double((long long)WIDENED[bits]);
}}
"""

_NARROW = """
__device__ inline unsigned int narrow_element(double value) {{
    if (value != value) return {nan}u;
    const bool negative = __double_as_longlong(value) < 0;
    const double magnitude = fmin(fabs(value), 1e40);
    const int exponent = max((int)(__double_as_longlong(magnitude) >> 52) - 1023, {min_exponent});
    const long long steps = (long long)rint(scalbn(magnitude, {fraction_bits} - exponent));
    const long long bits = max({one}LL + (exponent - 1) * (1LL << {fraction_bits}) + steps, 0LL);
    if (bits > {largest}LL) return negative ? {minus_infinity}u : {infinity}u;
    if (negative) return bits ? {sign}u | (unsigned int)bits : {minus_zero}u;
    return value == 0 ? {zero}u : (unsigned int)bits;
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


def _c_type(dtype: DType) -> str:
    """The C name of the carrier of a real dtype."""
    if dtype == FLOAT64:
        return "double"
    return f"{'signed' if dtype.kind == 'int' else 'unsigned'} {_C_INTEGERS[dtype.itemsize]}"


def _bits_of(value: float, dtype: DType) -> int:
    """What the host makes of a value, whether or not the dtype has it."""
    return int(round_to(np.array([value]), dtype).view(dtype.bits.numpy)[0])


@cache
def widen_function(dtype: DType) -> str:
    """`widen_element`, from the carrier of a real dtype to its wide type."""
    if dtype.kind != "float" or dtype == FLOAT64:
        wide = wide_type(dtype)[1]
        value = "value != 0" if dtype.kind == "bool" else "value"
        return f"__device__ inline {wide} widen_element({wide} value) {{ return {value}; }}\n"
    if dtype.itemsize == 1:
        # These differ in which of infinity, NaN, zero and a sign they have at all.
        with np.errstate(invalid="ignore"):
            table = float32_table(dtype).astype(np.float64).view(np.uint64)
        return _WIDEN_BY_TABLE.format(table=", ".join(f"{bits:#x}ULL" for bits in table.tolist()))
    info = dtype.float_limits
    return _WIDEN_BY_FIELDS.format(
        sign_bit=_bits_of(-0.0, dtype),
        spare_bits=52 - info.nmant,
        rebias=2.0 ** (1022 + info.minexp),
        infinite=_bits_of(np.inf, dtype),
        nan=_NAN,
        infinity=_INFINITY,
    )


@cache
def narrowing(dtype: DType) -> ElementwiseSource:
    """Rounds float64 once, to a narrower float."""
    info = dtype.float_limits
    special = {"zero": 0.0, "minus_zero": -0.0, "infinity": np.inf, "minus_infinity": -np.inf}
    special |= {"nan": np.nan, "one": 1.0, "largest": float(info.max)}
    preamble = _NARROW.format(
        fraction_bits=info.nmant,
        min_exponent=info.minexp,
        # Where there is no sign, a negative value is NaN, which has every bit set.
        sign=1 << dtype.stored_bits - 1 if info.min < 0 else 0xFF,
        **{name: _bits_of(value, dtype) for name, value in special.items()},
    )
    parameters = "float64 x", f"{carrier(dtype)} y"
    return ElementwiseSource(*parameters, "y = narrow_element(x)", f"narrow_{dtype}", preamble)


def counting_unequal(word: DType) -> ElementwiseSource:
    """Adds up in COUNTERS places. Only complex128 has a last word that is not its first."""
    inputs = ", ".join(f"{word} {name}" for name in ("a", "a_last", "b", "b_last"))
    operation = f"if (a != b || a_last != b_last) atomicAdd(&counts[i % {COUNTERS}], 1ULL)"
    return ElementwiseSource(inputs, "raw uint64 counts", operation, f"count_unequal_{word}", "")


def tile_side(itemsize: int) -> int:
    """The tile has to fit in 48 KiB of shared memory."""
    return 64 if itemsize <= 8 else 32


@cache
def transposing(itemsize: int) -> str:
    word = "ulonglong2" if itemsize == 16 else f"unsigned {_C_INTEGERS[itemsize]}"
    return _program("transpose.cu", "", Word=word, TILE=tile_side(itemsize))


@cache
def summarising(dtype: DType) -> str:
    wide_name, wide = wide_type(dtype)
    lowest, highest = _LOWEST_AND_HIGHEST[wide_name]
    return _program(
        "summarise.cu",
        widen_function(dtype.real),
        Part=_c_type(dtype.real),
        PARTS=dtype.itemsize // dtype.real.itemsize,
        Wide=wide,
        LOWEST=lowest,
        HIGHEST=highest,
        INEXACT=int(dtype.inexact),
    )


def _program(file: str, preamble: str, **macros: object) -> str:
    texts = (files(__package__).joinpath(name).read_text("utf-8") for name in ("axes.cuh", file))
    return "\n".join(
        [*(f"#define {name} {text}" for name, text in macros.items()), preamble, *texts]
    )


@cache
def folding(dtype: DType, kind: FoldKind, *, centered: bool, shifted: bool) -> ReductionSource:
    """Its inputs are `x` and `scale`; then `imag` for counts, or `center` and `origin` for sums."""
    # Every fold takes `scale`: CuPy sends one with a single input through another template, CUB's.
    inputs = [f"{carrier(dtype)} x", "float64 scale"]
    result, combine, identity = ("int64", "long long"), "a + b", "0"
    if kind in ("min", "max"):
        result, term = wide_type(dtype), "widen_element(x)"
        combine = f"(a != a || a {'<' if kind == 'min' else '>'} b) ? a : b"
        identity = _LOWEST_AND_HIGHEST[result[0]][kind == "min"]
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
        widen_function(dtype),
    )
