import cmath
import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorctl_engine as engine
from tensorctl.commands.shared.comparison_view import comparison_fields
from tensorctl_engine import Tolerance
from tensorctl_engine.analysis.diff.compare import compare_pairs
from tensorctl_engine.analysis.diff.mismatch_map import mismatch_map
from tensorctl_engine.analysis.diff.verdict import Criteria
from tensorctl_engine.analysis.fits import fits_of_each
from tensorctl_engine.analysis.statistics import statistics_of_each
from tensorctl_engine.backends.host.numerics import is_rounding
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.workspace import FRESH
from tensorctl_engine.io.file_storage import FileStorage
from tensorctl_engine.io.sources import SourceFile
from tests import oracles
from tests.oracles import DTYPES, WRITABLE, seeds, shapes

NAN, INF = math.nan, math.inf


def compared(actual, expected, dtypes, *tolerance, **options):
    names = (dtypes, dtypes) if isinstance(dtypes, str) else dtypes
    pair = [
        engine.new_tensor(data, dtype=name)
        for data, name in zip((actual, expected), names, strict=True)
    ]
    return engine.compare(*pair, Tolerance(*tolerance) if tolerance else None, **options)


def exactly_close(actual, expected, rtol, atol):
    gap = size = 0
    for a, e in ((actual.real, expected.real), (actual.imag, expected.imag)):
        if math.isfinite(a) and math.isfinite(e):
            gap, size = gap + (Fraction(a) - Fraction(e)) ** 2, size + Fraction(e) ** 2
        elif not (a == e or (math.isnan(a) and math.isnan(e))):
            return False
    return oracles.exact_sqrt(gap) <= Fraction(atol) + Fraction(rtol) * oracles.exact_sqrt(size)


@given(
    shapes,
    st.sampled_from(DTYPES),
    st.sampled_from([None, None, *DTYPES]),
    seeds,
    st.sampled_from([(0, 0), (0.37, 0), (0, 1.7), (1.9, 1e-3)]),
    st.data(),
)
def test_mismatches_agree_with_exact_arithmetic(shape, dtype, other_dtype, seed, tolerance, data):
    make = data.draw(st.sampled_from([oracles.any_bits, oracles.ordinary]))
    actual, expected = make(shape, dtype, seed), make(shape, other_dtype or dtype, seed + 1).copy()
    if other_dtype is None:
        expected.reshape(-1)[::2] = actual.reshape(-1)[::2]
    tensors = [
        engine.new_tensor(a, layout=data.draw(st.sampled_from(WRITABLE)))
        for a in (actual, expected)
    ]
    result = engine.compare(*tensors, Tolerance(*tolerance), cast=True)
    pairs = list(zip(*map(oracles.python_values, (actual, expected)), strict=True))
    wrong = [at for at, pair in enumerate(pairs) if not exactly_close(*pair, *tolerance)]
    assert (result.passed, result.tally.mismatches) == (not wrong, len(wrong))
    assert result.tally.first_at == (np.unravel_index(wrong[0], shape) if wrong else None)
    assert result.finite == all(cmath.isfinite(a) for a, _ in pairs)
    if "c" not in actual.dtype.kind + expected.dtype.kind:
        gaps = [
            abs(Fraction(a) - Fraction(e))
            for a, e in pairs
            if math.isfinite(a) and math.isfinite(e)
        ]
        largest = oracles.nearest(max(gaps, default=0), "float64")
        assert result.tally.max_abs == pytest.approx(largest, rel=1e-15, abs=0)


@pytest.mark.parametrize(
    "layouts", [("dense", "dense"), ("transposed", "dense"), ("stepped", "reversed")]
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int16", "complex64"])
def test_large_tensors_agree_with_numpy_in_float64(dtype, layouts):
    shape = (2100, 2003) if dtype == "float32" else (700, 503)
    expected = oracles.ordinary(shape, dtype, 0)
    expected[expected == 0] = 1
    actual = (expected + oracles.ordinary(shape, dtype, 1) / 50).astype(expected.dtype)
    actual[:9] = expected[:9]
    tensors = [
        engine.new_tensor(a, layout=name)
        for a, name in zip((actual, expected), layouts, strict=True)
    ]
    result = engine.compare(*tensors, Tolerance(0.02, 0.003))
    gap = np.abs(actual.astype(complex) - expected.astype(complex))
    size = np.abs(expected.astype(complex))
    wrong, found = gap > 0.003 + 0.02 * size, result.tally
    assert found.mismatches == wrong.sum()
    assert found.first_at == np.unravel_index(wrong.argmax(), shape)
    assert found.max_abs_at == np.unravel_index(gap.argmax(), shape)
    assert (found.max_abs, found.max_rel) == pytest.approx(
        (gap.max(), (gap / size).max()), rel=1e-12
    )
    assert [gap[worst.at] for worst in found.worst] == np.sort(gap[wrong])[:-4:-1].tolist()
    grid = mismatch_map(*tensors, result.judge)
    assert (
        grid.shares[1][2]
        == wrong[grid.rows_per_cell :, 2 * grid.columns_per_cell :][
            : grid.rows_per_cell, : grid.columns_per_cell
        ].mean()
    )


def test_float32_arithmetic_never_decides_a_near_thing():
    expected = np.linspace(1, 2, 100_000, dtype=np.float32)
    actual = (expected * np.float64(1.3) + 0.7).astype(np.float32)
    wrong = actual.astype(float) - expected > 0.7 + 0.3 * expected.astype(float)
    assert 0 < wrong.sum() < wrong.size
    assert compared(actual, expected, "float32", 0.3, 0.7).tally.mismatches == wrong.sum()


def test_a_gap_too_large_for_its_dtype_is_still_measured():
    huge = np.full(10_000, 3e38, np.float32)
    assert compared(huge, -huge, "float32").tally.max_abs == 2 * float(huge[0])
    assert not compared([1.7e308], [-1.7e308], "float64", 1.9, 0).passed
    assert not compared([0], [1.7e308 + 1.7e308j], "complex128").passed


@pytest.mark.parametrize(
    ("actual", "expected", "dtype", "verdict", "max_abs"),
    [
        ([9007199254740993], [9007199254740992], "int64", "different", 1),
        ([0], [255], "uint8", "different", 255),
        ([-(2**63)], [2**63 - 1], "int64", "different", 2**64 - 1),
        ([NAN, 1, 5], [0, 1, 2], "float32", "different", 3),
        ([NAN, INF], [NAN, INF], "bfloat16", "identical", 0),
        ([-0.0], [0.0], "float32", "close", 0),
        ([0, 0], [2.0**-23, -(2.0**-23)], "float32", "different", 2.0**-23),
        ([2.0**-24], [0], "float16", "close", 2.0**-24),
        ([1 + 2.0**-20], [1], "float32", "close", 2.0**-20),
        ([1.125], [1], "float8_e4m3fn", "different", 0.125),
        ([complex(NAN, 1)], [complex(NAN, 2)], "complex64", "different", 1),
        ([complex(NAN, 1)], [complex(1, NAN)], "complex64", "different", 0),
    ],
)
def test_the_traps_of_comparing(actual, expected, dtype, verdict, max_abs):
    result = compared(actual, expected, dtype)
    assert (result.verdict, result.tally.max_abs) == (verdict, max_abs)


@pytest.mark.parametrize("actual", [1e38, -INF, NAN])
def test_an_infinity_matches_only_itself_at_any_tolerance(actual):
    assert not compared([actual], [INF], "float32", 1e300, 1e300).passed
    assert not compared([INF], [actual], "float32", 1e300, 1e300).passed


def test_nothing_is_broadcast_or_cast_unasked():
    assert compared([[1], [1], [1]], [1, 1, 1], "int8").verdict == "shape"
    assert compared([1], [1], ("float32", "float64")).verdict == "dtype"


def test_exact_passes_only_identical_bits_or_with_cast_equal_values():
    assert compared([-0.0], [0.0], "float32", exact=True).verdict == "different"
    assert compared([0.5], [0.5], ("float16", "float64"), exact=True, cast=True).passed
    assert not compared([0.1], [0.1], ("float16", "float64"), exact=True, cast=True).passed
    assert not compared([2**53 + 1], [2**53], ("int64", "float64"), exact=True, cast=True).passed


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    ("coarse", "fine", "dtypes", "passes"),
    [
        ([1.0078125, NAN, INF], [1.006, NAN, INF], ("bfloat16", "float32"), True),
        ([1.0], [1.006], ("bfloat16", "float32"), False),
        ([INF], [1e6], ("float16", "float32"), False),
        ([NAN], [INF], ("float8_e4m3fn", "float32"), False),
        ([1], [1.25], ("int32", "float32"), False),
        ([256], [257], ("bfloat16", "int32"), True),
        ([2**63], [-(2**63)], ("uint64", "int64"), False),
        ([0.0, 1], [1e-30, 1], ("float16", "bfloat16"), True),
        ([0.0], [1e-30], ("float16", "bfloat16"), False),
        ([6, 6], [6.9, 5.5], ("float4_e2m1fn", "float32"), True),
        ([6], [7], ("float4_e2m1fn", "float32"), False),
        ([4, 2.0**-100], [4.5, 1.1 * 2.0**-100], ("float8_e8m0fnu", "float32"), True),
        ([1.0], [1.001], ("bfloat16", "float16"), True),
        ([0.1], [0.1], ("float32", "complex128"), True),
        ([0.1], [0.1 + 1j], ("float32", "complex128"), False),
    ],
)
def test_cast_passes_only_a_rounding_to_nearest(coarse, fine, dtypes, passes, swap):
    sides = (fine, coarse, dtypes[::-1]) if swap else (coarse, fine, dtypes)
    assert compared(*sides, cast=True).verdict == ("rounded" if passes else "different")


def test_cast_counts_what_was_rounded_to_zero():
    result = compared([0, 0, 1], [0, 1e-9, 1], ("float16", "float32"), cast=True)
    assert (result.verdict, result.tally.rounded_to_zero) == ("rounded", 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e5m2", *oracles.RARE_FLOATS])
@given(seeds)
def test_ulps_count_the_values_in_between(dtype, seed):
    patterns = np.arange(1 << 16).astype(np.uint16).view(oracles.numpy_dtype(dtype))
    if dtype in oracles.RARE_FLOATS:
        patterns = oracles.every_value(dtype)
    line = np.unique(oracles.python_values(patterns))
    line = line[np.isfinite(line)]
    first, second = np.random.default_rng(seed).integers(0, line.size, (2, 3))
    length = 3 + seed % 2 * dtype.startswith(("float8", "float16", "bfloat16"))
    result = compared([*line[first], NAN][:length], [*line[second], 1][:length], dtype)
    assert result.tally.max_ulp == np.abs(first - second).max()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_no_value_lies_between_the_two_zeros(dtype):
    assert compared([0.0, -0.0, 1], [-0.0, 0.0, 1], dtype).tally.max_ulp == 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("largest", ["subnormal", "ordinary", "near overflow"])
def test_a_later_block_can_add_one_ulp_to_the_most(dtype, largest):
    width = oracles.numpy_dtype(dtype).itemsize
    infinity = int(np.array(INF, oracles.numpy_dtype(dtype)).view(f"u{width}"))
    most = {"subnormal": 20, "ordinary": infinity // 2 + 5, "near overflow": infinity - 2}[largest]
    actual, expected = np.zeros((2, 600_000), f"u{width}")
    actual[[7, -7]] = most
    expected[[7, -7]] = [2 ** (8 * width - 1) + most + more for more in (0, 1)]
    pair = (side.view(oracles.numpy_dtype(dtype)) for side in (actual, expected))
    assert engine.compare(*pair).tally.max_ulp == 2 * most + 1


@pytest.mark.parametrize(("dtype", "step"), [("complex64", 2.0**-149), ("complex128", 5e-324)])
@pytest.mark.parametrize(("rtol", "steps"), [(0, 1), (0.1, 0), (0.37, 2), (3.1, 0)])
def test_complex_subnormals_are_judged_by_their_true_moduli(dtype, step, rtol, steps):
    parts = np.random.default_rng(0).integers(-9, 9, (2, 8192, 2))
    actual, expected = (parts * step).view(np.complex128)[..., 0].astype(dtype)
    apart, size = np.hypot(*(parts[0] - parts[1]).T), np.hypot(*parts[1].T)
    result = engine.compare(actual, expected, Tolerance(rtol, steps * step))
    assert result.tally.mismatches == np.count_nonzero(apart > steps + rtol * size)


@pytest.mark.parametrize(
    "options", [{}, {"exact": True}, {"tolerance": Tolerance(1e-3, 0)}], ids=str
)
@pytest.mark.parametrize(
    "dtypes",
    [
        *[(name, name) for name in ("float32", "float64", "bfloat16", "float8_e5m2", "int8")],
        *[("bfloat16", "float32"), ("float64", "float16"), ("float16", "bfloat16")],
    ],
)
def test_small_pairs_get_the_same_report_together_as_alone(dtypes, options):
    rng = np.random.default_rng(0)
    sides = [], []
    for scale, noise, special in itertools.product(
        (1, 1e-3, 1e-9), (0, 3e-7, 1e-5, 1), (1, 0, NAN, INF)
    ):
        values = rng.standard_normal((3, 50)) * scale
        values[1, 2] *= special
        changed = values + noise * scale * rng.standard_normal(values.shape)
        for side, array, name in zip(sides, (changed, values), dtypes, strict=True):
            with np.errstate(invalid="ignore"):
                side.append(engine.new_tensor(array.astype(oracles.numpy_dtype(name))))
    options = {"tolerance": None, "exact": False, "cast": dtypes[0] != dtypes[1]} | options
    stacked = compare_pairs([(*pair, Criteria(**options)) for pair in zip(*sides, strict=True)])
    for together, *pair in zip(stacked, *sides, strict=True):
        alone = engine.compare(*pair, **options)
        assert together.finite == alone.finite
        found, expected = (comparison_fields(each, pair[0]) for each in (together, alone))
        assert found.pop("atol") == pytest.approx(expected.pop("atol"), rel=1e-12, abs=0)
        np.testing.assert_equal(found, expected)


def test_a_relative_tolerance_on_large_integers_is_exact():
    assert not compared([69], [-(2**62)], "int64", 1, 0).passed
    assert compared([0], [-(2**62)], "int64", 1, 0).passed


def exact_errors(actual, expected):
    """rel_l2, cosine and mean_abs over the finite pairs."""
    pairs = zip(*map(oracles.python_values, (actual, expected)), strict=True)
    pairs = [(Fraction(a), Fraction(e)) for a, e in pairs if math.isfinite(a) and math.isfinite(e)]
    ours, theirs = (sum(pair[side] ** 2 for pair in pairs) for side in (0, 1))
    return (
        oracles.exact_sqrt(sum((a - e) ** 2 for a, e in pairs) / theirs),
        sum(a * e for a, e in pairs) / oracles.exact_sqrt(ours) / oracles.exact_sqrt(theirs),
        sum(abs(a - e) for a, e in pairs) / len(pairs),
    )


@pytest.mark.parametrize("repeats", [1, 9000])
@pytest.mark.parametrize("change", [1e-3, 3, -2])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        *[("float32", scale) for scale in (1, 1e-30, 1e30)],
        *[("float64", scale) for scale in (1e-300, 1e300)],
        *[("bfloat16", 1), ("int16", 1000), ("int64", 1e17)],
    ],
)
def test_whole_tensor_errors_agree_with_exact_arithmetic(dtype, scale, change, repeats):
    rng = np.random.default_rng(0)
    expected = rng.standard_normal(100)
    actual = expected * (1 + change * rng.random(100))
    actual[:50] = expected[:50]
    actual, expected = (
        (each * scale).astype(oracles.numpy_dtype(dtype)) for each in (actual, expected)
    )
    if "float" in dtype:
        actual[3] = expected[3] = expected[60] = NAN
    found = compared(actual.repeat(repeats), expected.repeat(repeats), dtype).tally
    truth = [float(each) for each in exact_errors(actual, expected)]
    precision = 1e-12 if repeats == 1 else 1e-6
    assert [found.rel_l2, found.cosine, found.mean_abs] == pytest.approx(truth, precision, 0)


def test_whole_tensor_errors_at_the_edges():
    found = compared([1.7e308], [-1.7e308], "float64").tally
    assert (found.max_rel, found.rel_l2, found.cosine) == (2, 2, -1)
    found = compared([1, 0], [0, 0], "float32").tally
    assert (found.rel_l2, found.cosine, found.mean_abs) == (INF, None, 0.5)
    found = compared([NAN], [1], "float32").tally
    assert (found.rel_l2, found.cosine, found.mean_abs) == (None, None, None)
    found = compared([3 + 4j], [3], ("complex64", "float32"), cast=True).tally
    assert (found.rel_l2, found.cosine) == pytest.approx((4 / 3, 3 / 5))


@pytest.mark.parametrize(
    ("actual", "expected", "dtype", "limit", "verdict"),
    [
        ([3, 4.5], [3, 4], "float32", 0.1001, "close"),
        ([3, 4.5], [3, 4], "float32", 0.0999, "different"),
        ([3, 4, NAN], [3, 4, 0], "float32", 9, "different"),
        ([3, 4.1, INF], [3, 4, INF], "float32", 0.1, "close"),
        ([1 + 2.0**-23], [1], "float32", 1e-9, "different"),
        ([1e-30, 0], [0, 1e-30], "float32", 0.1, "different"),
        ([1000, 1001], [1000, 1000], "int32", 0.1, "different"),
        ([complex(NAN, 1)], [complex(NAN, 5)], "complex64", 0.79, "different"),
        ([complex(INF, 1)], [complex(INF, 5)], "complex64", 0.81, "close"),
        ([1.7e308 + 1e308j], [1.7e308 + 1.7e308j], "complex128", 0.1, "different"),
        ([1.5e-323] + [1e-323] * 7, [1e-323] * 8, "float64", 0.01, "different"),
    ],
)
def test_a_limit_on_rel_l2(actual, expected, dtype, limit, verdict):
    for repeats in (1, 5000):
        result = compared(actual * repeats, expected * repeats, dtype, max_rel_l2=limit)
        assert (result.verdict, result.tally.mismatches > 0) == (verdict, verdict == "different")


@pytest.mark.parametrize("tolerance", [(NAN, 0), (0, NAN)])
def test_a_tolerance_of_nan_is_refused(tolerance):
    with pytest.raises(UsageError, match="cannot be NaN"):
        compared([0], [1], "float32", *tolerance)


def test_under_cast_a_pair_of_one_dtype_must_be_equal():
    assert not compared([1.0078125], [1], "bfloat16", cast=True).passed
    assert compared([1.0078125], [1], "bfloat16", 0.01, 0, cast=True).passed
    assert compared([-0.0], [0], "bfloat16", cast=True).passed


@pytest.mark.parametrize("repeats", [1, 100_000])
@pytest.mark.parametrize(("small", "fits"), [(0.9e-4, True), (1.1e-4, False)])
def test_a_rounding_may_flush_a_tenth_of_the_norm(small, fits, repeats):
    fine = np.tile(np.float32([2.0**-9, *[small] * 4, -small / 2]) * [1, *[0.95] * 5], repeats)
    fine = engine.new_tensor(fine, dtype="float32")
    coarse = engine.new_tensor(fine, dtype="e4m3")
    assert (np.linalg.norm(fine.numpy()[1:6]) < 0.1 * np.linalg.norm(fine.numpy()[:6])) == fits
    for pair in ((coarse, fine), (fine, coarse)):
        result = engine.compare(*pair, cast=True)
        assert (result.passed, result.tally.mismatches) == (fits, 0 if fits else 5 * repeats)
        assert fits or result.why.kind == "underflow"
    assert fits_of_each([fine], coarse.dtype) == [(0, 5 * repeats, fits)]


def test_fits_counts_what_overflows():
    tensor = engine.new_tensor([1, 65519, 65520, -1e9, INF, NAN])
    assert fits_of_each([tensor], engine.DType.parse("fp16")) == [(2, 0, False)]
    assert fits_of_each([tensor], engine.DType.parse("bf16")) == [(0, 0, True)]


@pytest.mark.parametrize("head", [1e-3, 1, 1e3])
@pytest.mark.parametrize("error", [0.9, 1.1])
def test_the_default_atol_follows_all_of_expected_however_it_starts(head, error):
    expected = np.full(600_000, 1e-2, np.float32)
    expected[:20_000] *= head
    expected[-1] = 0
    atol = 1e-5 * np.abs(expected, dtype=float).mean()
    actual = expected.copy()
    actual[-1] = error * atol
    result = compared(actual, expected, "float32")
    assert (result.passed, result.judge.tolerance.atol) == (error < 1, pytest.approx(atol))


def test_a_result_prints_what_it_found():
    assert repr(compared([1, 2.5], [1, 2], "float32")).startswith(
        "Comparison(verdict='different', mismatches=1, first_at=(1,), max_abs=0.5"
    )


@pytest.mark.parametrize("dtype", [*oracles.FLOATS[:2], *oracles.FLOATS[4:], *oracles.RARE_FLOATS])
def test_the_quick_proof_of_a_rounding_accepts_only_the_nearest_value(dtype):
    kind = engine.DType.parse(dtype)
    line = oracles.every_value(dtype) if kind.itemsize == 1 else oracles.any_bits((400,), dtype, 0)
    with np.errstate(all="ignore"):
        bits = line.view(kind.bits.numpy)
        pairs = np.stack([bits, bits ^ 1]).view(line.dtype).astype(np.float32).T
        proved = 0
        for near, far in pairs[np.isfinite(pairs).all(axis=1)]:
            tie = np.float32((float(near) + float(far)) / 2)
            for fine in (tie, np.nextafter(tie, near), np.nextafter(tie, far)):
                if is_rounding(np.array([[near]]), np.array([[fine]]), kind, FRESH):
                    assert oracles.nearest(float(fine), dtype) == near
                    proved += 1
    assert proved > len(line) / 2 or dtype == "float8_e8m0fnu"


def test_small_tensors_are_stacked_alike_whether_or_not_their_storage_decodes(tmp_path):
    values = oracles.ordinary((40,), "bfloat16", 0)
    values.view("u2").byteswap().tofile(tmp_path / "swapped")
    storage = FileStorage(SourceFile(str(tmp_path / "swapped")), 0, 80, swapped=True)
    plain, other = engine.new_tensor(values), engine.new_tensor(-values)
    decoding = engine.Tensor(storage, plain.layout, plain.dtype)
    pairs = [(decoding, plain), (plain, decoding), (other, decoding)]
    verdicts = [each.verdict for each in compare_pairs([(*pair, Criteria()) for pair in pairs])]
    assert verdicts == ["identical", "identical", "different"]
    assert statistics_of_each([plain, decoding]) == [engine.statistics(plain)] * 2
