"""Test data, and the right answers in exact arithmetic. Nothing here uses the engine's code."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

FLOATS = ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"]
RARE_FLOATS = [
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
]
COMPLEX = ["complex64", "complex128"]
INTEGERS = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
DTYPES = FLOATS + COMPLEX + INTEGERS
WRITABLE = ["dense", "transposed", "stepped", "padded", "reversed", "offset", "channels-last"]

shapes = st.lists(st.sampled_from([0, 1, 1, 2, 2, 3, 3, 4, 5, 7]), max_size=4).map(tuple)
seeds = st.integers(0, 2**32)


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def any_bits(shape, name, seed):
    """Every bit pattern is as likely as another: NaN payloads, subnormals and extremes."""
    dtype = numpy_dtype(name)
    raw = np.random.default_rng(seed).bytes(math.prod(shape) * dtype.itemsize)
    bits = np.frombuffer(raw, np.uint8) & (1 if name == "bool" else 255)
    return bits.view(dtype).reshape(shape)


def every_value(name):
    """Of a float of 8 bits or fewer."""
    return np.arange(2 ** int(name[5])).astype(np.uint8).view(numpy_dtype(name))


def ordinary(shape, name, seed):
    rng = np.random.default_rng(seed)
    if name in INTEGERS:
        return np.asarray(rng.integers(0, 2 if name == "bool" else 100, shape)).astype(name)
    values = rng.standard_normal(shape) + (
        1j * rng.standard_normal(shape) if name in COMPLEX else 0
    )
    return np.asarray(values).astype(numpy_dtype(name))


def python_values(array):
    """The flat elements as Python numbers, exactly."""
    with np.errstate(invalid="ignore"):
        wide = array if array.dtype.kind in "biuc" else array.astype(np.float64)
    return wide.reshape(-1).tolist()


def exact_sqrt(value):
    value = Fraction(value)
    return Fraction(math.isqrt(value.numerator * 4**1200 // value.denominator), 2**1200)


def exact_mean_and_variance(numbers):
    fractions = [Fraction(number) for number in numbers]
    mean = sum(fractions) / len(fractions)
    return mean, sum((each - mean) ** 2 for each in fractions) / len(fractions)


def nearest(value, name):
    """An exact number rounded to a float dtype, ties to even, as a Python float."""
    if not value:
        return 0.0
    info, size = ml_dtypes.finfo(numpy_dtype(name)), abs(Fraction(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > size
    step = Fraction(2) ** (max(exponent, int(info.minexp)) - int(info.nmant))
    rounded = round(size / step) * step
    result = math.inf if rounded > Fraction(float(info.max)) else float(rounded)
    return result if value > 0 else -result
