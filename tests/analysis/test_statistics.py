import cmath
import math
import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorctl_engine as engine
from tensorctl_engine.analysis.histogram import histogram
from tensorctl_engine.analysis.statistics import statistics_of_each
from tensorctl_engine.runtime import trace
from tests import oracles
from tests.oracles import DTYPES, WRITABLE, seeds, shapes


def assert_statistics(found, values):
    numbers = oracles.python_values(values)
    bad = [at for at, number in enumerate(numbers) if not cmath.isfinite(number)]
    nan = sum(map(cmath.isnan, numbers))
    assert (found.nan, found.inf, found.finite) == (nan, len(bad) - nan, not bad)
    assert found.zeros == numbers.count(0)
    assert found.first_nonfinite == (np.unravel_index(bad[0], values.shape) if bad else None)
    finite = [number for number in numbers if cmath.isfinite(number)]
    if not finite:
        assert (found.min, found.max, found.mean, found.std) == (None,) * 4
        return
    error = 0
    if values.dtype.kind == "c":
        finite = [min(math.hypot(z.real, z.imag), sys.float_info.max) for z in finite]
        error = Fraction(max(finite)) / 10**15
    mean, variance = oracles.exact_mean_and_variance(finite)
    std, tiny = oracles.exact_sqrt(variance), Fraction(1, 2**1073)
    assert abs(Fraction(found.min) - Fraction(min(finite))) <= error
    assert abs(Fraction(found.max) - Fraction(max(finite))) <= error
    assert abs(Fraction(found.mean) - mean) <= Fraction(max(map(abs, finite))) / 10**14 + tiny
    assert abs(Fraction(found.std) - std) <= std / 10**11 + error + tiny


@given(shapes, st.sampled_from(DTYPES), st.sampled_from(WRITABLE), seeds, st.booleans())
def test_statistics_agree_with_exact_arithmetic(place, shape, dtype, layout, seed, wild):
    values = (oracles.any_bits if wild else oracles.ordinary)(shape, dtype, seed)
    assert_statistics(
        engine.statistics(engine.new_tensor(values, place=place, layout=layout)), values
    )


def test_small_tensors_that_are_read_together_keep_their_own_statistics():
    arrays = [
        make(shape, dtype, seed)
        for seed in range(2)
        for shape in ((3, 100), (100, 3), (), (0,))
        for dtype in DTYPES
        for make in (oracles.any_bits, oracles.ordinary)
    ]
    tensors = [engine.new_tensor(values, layout="transposed") for values in arrays]
    for found, values in zip(statistics_of_each(tensors), arrays, strict=True):
        assert_statistics(found, values)


@pytest.mark.parametrize(
    ("dtype", "pattern"),
    [
        ("float64", [1e9, 1e9 + 1, 1e9 + 2]),
        ("float64", [1.7e308, 1.7e308, -1.7e308]),
        ("float64", [0, 1e-310, 3e-310]),
        ("float64", [0.1, 0.1, 0.1]),
        ("int64", [2**62, 2**62 + 1, 2**62 + 5]),
        ("uint64", [2**64 - 1, 0, 7]),
        ("bfloat16", [1, 1, 1]),
    ],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_hard_values_survive_the_merging_of_blocks(place, dtype, pattern, axis):
    column = np.array(pattern, oracles.numpy_dtype(dtype))
    values = np.moveaxis(np.repeat(column[:, None], 200_001, axis=1), 0, axis)
    found = engine.statistics(engine.new_tensor(values, place=place))
    mean, variance = oracles.exact_mean_and_variance(pattern)
    assert (found.min, found.max) == (min(pattern), max(pattern))
    assert found.mean == pytest.approx(float(mean), rel=1e-12, abs=0)
    assert found.std == pytest.approx(float(oracles.exact_sqrt(variance)), rel=1e-11, abs=0)


@pytest.mark.parametrize("layout", ["dense", "transposed", "reversed"])
def test_the_first_nan_is_first_in_c_order_whatever_the_layout(place, layout):
    values = oracles.ordinary((2100, 2100), "bfloat16", 0)
    values[2000, 3], values[7, 2099], values[7, 2098] = np.nan, np.nan, -np.inf
    found = engine.statistics(engine.new_tensor(values, place=place, layout=layout))
    assert (found.first_nonfinite, found.nan, found.inf) == ((7, 2098), 2, 1)
    finite = values[np.isfinite(values)].astype(np.float64)
    assert (found.mean, found.std) == pytest.approx((finite.mean(), finite.std()), rel=1e-9)


def test_the_statistics_of_a_card_tensor_download_nothing():
    tensor = engine.create((700, 700), place="sim:0")
    with trace.recording() as events:
        assert engine.statistics(tensor).max == 489_999
    assert events == []


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "complex64"])
def test_the_histogram_is_numpys(dtype):
    values = oracles.ordinary((300_000,), dtype, 0)
    if dtype != "int8":
        values[17] = np.nan
    tensor = engine.new_tensor(values)
    finite = values[np.isfinite(values)].astype(np.complex128)
    expected = np.histogram(np.abs(finite) if dtype == "complex64" else finite.real, 16)[0]
    assert histogram(tensor, engine.statistics(tensor)) == expected.tolist()


@pytest.mark.parametrize("repeats", [1, 300_000])
@pytest.mark.parametrize(
    ("dtype", "pattern"),
    [
        ("float64", [1, 1 + 2.0**-52]),
        ("float64", [1e300, 1e300 * (1 + 2.0**-52), 1e300]),
        ("float64", [1e-300, 1e-300 * (1 + 2.0**-51)]),
        ("float64", [1e-170, -3e-170]),
        ("int64", [2**62, 1, -(2**62)]),
        ("int64", [2**63 - 1, -(2**63), 3]),
        ("uint64", [2**64 - 1, 2**64 - 2]),
        ("int32", [2**31 - 1, 2**31 - 2]),
    ],
)
def test_statistics_and_reduce_give_the_exact_answer_alike(place, dtype, pattern, repeats):
    tensor = engine.new_tensor(np.tile(np.array(pattern, dtype), repeats), place=place)
    mean, variance = oracles.exact_mean_and_variance(pattern)
    truth = pytest.approx((float(mean), float(oracles.exact_sqrt(variance))), rel=1e-11, abs=0)
    found = engine.statistics(tensor)
    assert (found.mean, found.std) == truth
    assert tuple(engine.reduce(tensor, op).tolist() for op in ("mean", "std")) == truth


@pytest.mark.parametrize("dtype", oracles.RARE_FLOATS)
def test_every_value_of_the_rare_floats(dtype):
    values = oracles.every_value(dtype)
    assert_statistics(engine.statistics(engine.new_tensor(values)), values)
    finite = values[np.isfinite(values.astype(float))]
    for op in ("min", "max"):
        found = engine.reduce(engine.new_tensor(finite), op).tolist()
        assert found == getattr(finite.astype(float), op)()


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(7, "fp4"), (np.nan, "fp4"), (np.inf, "float6_e2m3fn"), (-1, "e8m0"), (0, "e8m0")],
)
def test_a_rare_float_refuses_what_it_cannot_hold(value, dtype):
    with pytest.raises(engine.TensorctlError, match="cannot hold"):
        engine.new_tensor([value], dtype=dtype)
