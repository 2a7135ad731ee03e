import math
import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorctl_engine as engine
from tensorctl_engine.core.errors import UsageError
from tests import oracles
from tests.oracles import COMPLEX, DTYPES, INTEGERS, WRITABLE, seeds, shapes

OPS = ["mean", "sum", "min", "max", "std", "nonfinite"]


def lanes(values, axes):
    """The elements of each output, as Python numbers."""
    moved = np.moveaxis(values, axes, range(-len(axes), 0))
    return [
        oracles.python_values(moved[(*index, ...)])
        for index in np.ndindex(moved.shape[: moved.ndim - len(axes)])
    ]


def assert_rounded(found, exact, dtype, slack):
    low, high = (oracles.nearest(exact + sign * slack, dtype) for sign in (-1, 1))
    assert low <= found <= high


def check_real(op, found, numbers, dtype):
    special = [number for number in numbers if not math.isfinite(number)]
    if not numbers or special:
        expected = sum(special) if op == "sum" or (op == "mean" and special) else math.nan
        np.testing.assert_equal(found, expected)
        return
    mean, variance = oracles.exact_mean_and_variance(numbers)
    size = sum(abs(Fraction(number)) for number in numbers)
    exact, scale = {
        "sum": (mean * len(numbers), size),
        "mean": (mean, size / len(numbers)),
        "std": (oracles.exact_sqrt(variance),) * 2,
    }[op]
    assert_rounded(found, exact, dtype, scale / 10**14 + Fraction(1, 2**1074))


def check_output(op, found, numbers, dtype, result_dtype):
    part_dtype = {"complex64": "float32", "complex128": "float64"}.get(result_dtype, result_dtype)
    parts = [[complex(n).real for n in numbers], [complex(n).imag for n in numbers]]
    if op == "nonfinite":
        assert found == sum(not np.isfinite(complex(number)) for number in numbers)
    elif op in ("min", "max"):
        has_nan = any(number != number for number in numbers)
        np.testing.assert_equal(
            found, math.nan if has_nan else {"min": min, "max": max}[op](numbers)
        )
    elif op == "sum" and dtype in INTEGERS:
        assert found == sum(numbers)
    elif dtype not in COMPLEX:
        check_real(op, found, numbers, part_dtype)
    elif op != "std":
        check_real(op, found.real, parts[0], part_dtype)
        check_real(op, found.imag, parts[1], part_dtype)
    elif numbers and np.isfinite(parts).all():
        exact = oracles.exact_sqrt(sum(oracles.exact_mean_and_variance(part)[1] for part in parts))
        assert_rounded(found, exact, part_dtype, exact / 10**14 + Fraction(1, 2**1073))
    else:
        assert math.isnan(found)


def expected_dtype(op, dtype):
    if op == "nonfinite":
        return "int64"
    if op in ("min", "max"):
        return dtype
    if dtype in INTEGERS:
        return "float64" if op != "sum" else "uint64" if dtype.startswith("u") else "int64"
    real = {"complex64": "float32", "complex128": "float64"} if op == "std" else {}
    return "float32" if dtype.startswith("float8") else real.get(dtype, dtype)


@pytest.mark.parametrize("op", OPS)
@given(shapes, st.sampled_from(DTYPES), st.sampled_from(WRITABLE), seeds, st.booleans(), st.data())
def test_every_reduction_agrees_with_exact_arithmetic(
    place, op, shape, dtype, layout, seed, wild, data
):
    values = (oracles.any_bits if wild else oracles.ordinary)(shape, dtype, seed)
    axes = data.draw(st.permutations(range(len(shape))))[: data.draw(st.integers(0, len(shape)))]
    tensor = engine.new_tensor(values, place=place, layout=layout)
    groups, result_dtype = lanes(values, axes), expected_dtype(op, dtype)
    no_answer = op in ("min", "max") and (dtype in COMPLEX or any(shape[a] == 0 for a in axes))
    if op == "sum" and dtype in INTEGERS:
        limits = np.iinfo(result_dtype)
        no_answer = any(not limits.min <= sum(group) <= limits.max for group in groups)
    if no_answer:
        with pytest.raises(UsageError):
            engine.reduce(tensor, op, axes)
        return
    result = engine.reduce(tensor, op, [axis - len(shape) for axis in axes], keepdims=wild)
    assert result.shape == np.zeros(shape).sum(tuple(axes), keepdims=wild).shape
    assert (result.dtype.name, result.place) == (result_dtype, place)
    for found, numbers in zip(oracles.python_values(result.numpy()), groups, strict=True):
        check_output(op, found, numbers, dtype, result_dtype)


LARGE = [
    ((4_300_007,), None, "offset"),
    ((1_100_003, 4), 0, "dense"),
    ((1_100_003, 4), 1, "padded"),
    ((3, 1_200_001), 0, "reversed"),
    ((3, 500_001), 1, "stepped"),
    ((1031, 1009), 0, "transposed"),
    ((9, 17, 67, 71), (0, 2, 3), "dense"),
    ((9, 17, 67, 71), (0, 2), "channels-last"),
    ((40_001, 5, 3), 1, "dense"),
    ((2,) * 20, tuple(range(0, 20, 2)), "transposed"),
]


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize(("shape", "axis", "layout"), LARGE)
def test_tensors_of_many_blocks_agree_with_numpy_in_float64(place, shape, axis, layout, dtype):
    values = oracles.ordinary(shape, dtype, 1)
    tensor = engine.new_tensor(values, place=place, layout=layout)
    for op in ("mean", "max", "std"):
        expected = getattr(values.astype(np.float64), op)(axis)
        found = engine.reduce(tensor, op, axis).numpy()
        np.testing.assert_allclose(
            found, expected, rtol=1.2e-7 if dtype == "float32" else 1e-11, atol=1e-15
        )


@pytest.mark.parametrize(("shape", "axis", "layout"), LARGE[1:7])
def test_a_file_is_reduced_in_place(tmp_path, shape, axis, layout):
    values = oracles.ordinary(shape, "float16", 2)
    values.reshape(-1)[[5, -1]] = np.nan, -np.inf
    np.save(tmp_path / "x.npy", np.asfortranarray(values) if layout == "transposed" else values)
    tensor = engine.load(tmp_path / "x.npy")
    expected = values.astype(np.float64).sum(axis).astype(np.float16)
    np.testing.assert_array_equal(engine.reduce(tensor, "sum", axis).numpy(), expected)
    counts = engine.reduce(tensor, "nonfinite", axis).numpy()
    np.testing.assert_array_equal(counts, (~np.isfinite(values)).sum(axis))


@pytest.mark.parametrize("dtype", ["int8", "uint32", "float16", "float64"])
@pytest.mark.parametrize("shape", [(1, 4099, 2), (3, 2731, 3), (2, 201, 49), (1, 35, 256)])
def test_every_one_of_many_short_rows_counts(shape, dtype):
    values = np.random.default_rng(0).integers(1, 4, shape).astype(dtype)
    values[:, -1, 0], values[:, 0, -1] = 9, 0
    tensor = engine.new_tensor(values)
    for op in ("sum", "min", "max"):
        found = engine.reduce(tensor, op, 1).numpy()
        expected = getattr(values.astype(np.int64), op)(1).astype(found.dtype)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("shape", "axis"), [((2**25,), 0), ((2**25, 2), 0), ((2, 2**25), 1)])
def test_the_mean_of_many_tenths_is_a_tenth(place, shape, axis):
    mean = engine.reduce(engine.create(shape, 0.1, place=place), "mean", axis).numpy()
    assert (mean == np.float32(0.1)).all()


BIGGEST = sys.float_info.max


@pytest.mark.parametrize(
    ("op", "dtype", "data", "expected"),
    [
        ("mean", "float32", [3e38] * 4, float(np.float32(3e38))),
        ("mean", "float64", [BIGGEST] * 3, BIGGEST),
        ("mean", "float64", [1e308, 1e308, -math.inf], -math.inf),
        ("sum", "float64", [1e308, 1e308, -1e308], 1e308),
        ("std", "float64", [BIGGEST, -BIGGEST], BIGGEST),
        ("std", "float64", [0, 2.0**-1000], 2.0**-1001),
        ("std", "float64", [0.1] * 7, 0),
        ("std", "int64", [2**60, 2**60 + 2], 1),
        ("std", "int64", [-(2**63), 2**63 - 1], 2.0**63),
        ("mean", "int64", [2**63 - 1, 2**63 - 1, -(2**63), -(2**63)], -0.5),
        ("sum", "int64", [2**63 - 1, 5, -6], 2**63 - 2),
        ("mean", "bfloat16", [1] * 4096, 1),
        ("mean", "float32", [2.0**-149] * 2, 2.0**-149),
        ("max", "bfloat16", [0, 2.0**-133], 2.0**-133),
    ],
)
def test_extreme_values(place, op, dtype, data, expected):
    assert engine.reduce(engine.new_tensor(data, dtype=dtype, place=place), op).tolist() == expected


@pytest.mark.parametrize("axis", [2, -3, (0, 0), (1, -1)])
def test_a_bad_axis_is_an_error(axis):
    with pytest.raises(UsageError, match=r"out of range|twice"):
        engine.reduce(engine.create((2, 3)), "sum", axis)


@pytest.mark.parametrize(("op", "value"), [("min", math.inf), ("max", -math.inf)])
def test_infinities_survive_the_merging_of_partial_results(place, op, value):
    tensor = engine.create((4, 100_000), value, dtype="float64", place=place)
    assert engine.reduce(tensor, op, 1).tolist() == [value] * 4


@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_a_float64_deviation_keeps_its_last_bits_beside_a_large_mean(place, dtype):
    pairs = np.random.default_rng(0).integers(1_900_000_000, 2_140_000_000, (200, 2))
    found = engine.reduce(engine.new_tensor(pairs, dtype=dtype, place=place), "std", 1)
    assert found.tolist() == pytest.approx((np.ptp(pairs, axis=1) / 2).tolist(), rel=1e-15)


@pytest.mark.parametrize("op", ["sum", "mean"])
def test_bfloat16_results_are_rounded_once_with_ties_to_even(place, op):
    first = oracles.any_bits((500,), "bfloat16", 0)
    first = first[np.isfinite(first.astype(np.float32))]
    # Half a step, and a little that float32 would lose.
    half = np.ldexp(1.0, np.frexp(first.astype(np.float64))[1] - 9)
    rows = [
        np.stack([first.astype(np.float64), half, half * little, half * 0], 1).astype(first.dtype)
        for little in (0, 2.0**-20, -(2.0**-20))
    ]
    rows = np.concatenate(rows)
    totals = [sum(map(Fraction, row)) for row in rows.astype(np.float64).tolist()]
    expected = [oracles.nearest(total / (4 if op == "mean" else 1), "bfloat16") for total in totals]
    assert engine.reduce(engine.new_tensor(rows, place=place), op, 1).tolist() == expected
