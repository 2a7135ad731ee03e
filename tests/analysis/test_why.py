import ml_dtypes
import numpy as np
import pytest

import tensorctl_engine as engine
from tests import oracles


def truncated(values):
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


def changed(values, where, value):
    result = values.copy()
    result[where] = value
    return result


def with_bad_tail(values):
    return changed(values.reshape(-1), slice(-(values.size // 2 - 1), None), 0).reshape(
        values.shape
    )


# Each makes ACTUAL from an EXPECTED of shape (n, n, m).
CAUSES = [
    ("nonfinite", "only NaN", lambda e: changed(e, (slice(None), slice(None, None, 2)), np.nan)),
    ("transposed", "[1, 0, 2]", lambda e: e.transpose(1, 0, 2)),
    ("transposed", "[2, 0, 1]", lambda e: e.transpose(2, 0, 1)),
    ("strides-ignored", "bytes of EXPECTED", lambda e: e.T.reshape(e.shape)),
    ("strides-ignored", "bytes of ACTUAL", lambda e: e.reshape(e.shape[::-1]).T),
    ("reshaped", "same in C order", lambda e: e.reshape(len(e), -1)),
    ("byte-swapped", "opposite order", lambda e: e.byteswap()),
    ("cast", "rounded through float16", lambda e: e.astype(np.float16).astype(np.float32)),
    ("cast", "rounded through bfloat16", lambda e: e.astype(ml_dtypes.bfloat16).astype(np.float32)),
    ("cast", "truncated through bfloat16", truncated),
    ("cast", "truncated through int64", np.trunc),
    ("scaled", "times 0.125", lambda e: e / 8),
    ("scaled", "times 3.141", lambda e: e * np.float32(np.pi)),
    ("scaled", "all zeros", np.zeros_like),
    ("shifted", "plus 0.1", lambda e: e + np.float32(0.1)),
    ("confined", "index 2 of axis 1", lambda e: changed(e, (slice(None), 2), 0)),
    ("confined", "tail", with_bad_tail),
]


def why(actual, expected, layouts=("dense", "dense"), **options):
    pair = [
        engine.new_tensor(a, layout=name)
        for a, name in zip((actual, expected), layouts, strict=True)
    ]
    result = engine.compare(*pair, **options)
    assert not result.passed
    return result.why


@pytest.mark.parametrize("layouts", [("dense", "dense"), ("transposed", "padded")])
@pytest.mark.parametrize("shape", [(6, 6, 5), (70, 70, 61)])
@pytest.mark.parametrize(("kind", "words", "spoil"), CAUSES, ids=[f"{c[0]} {c[1]}" for c in CAUSES])
def test_a_cause_is_named_and_one_spoiled_element_defeats_it(kind, words, spoil, shape, layouts):
    expected = oracles.ordinary(shape, "float32", 0)
    actual = spoil(expected).copy()
    found = why(actual, expected, layouts)
    assert found.kind == kind
    assert words in found.detail

    # A small change, far from the worst elements, so that only a check of every element sees it.
    position = actual.size // 2 - 4
    value = actual.reshape(-1)[position]
    actual.reshape(-1)[position] = (
        value * 1.0002 + 4e-5 * np.sign(value or 1) if np.isfinite(value) else 9
    )
    assert why(actual, expected, layouts) is None


def test_unrelated_tensors_have_no_explanation():
    assert why(*(oracles.ordinary((9, 9), "float32", seed) for seed in (1, 2))) is None
    noise = oracles.ordinary((9, 9), "float32", 1) * np.float32(1e-9)
    assert why(noise, oracles.ordinary((9, 9), "float32", 2)) is None


def test_gaps_read_as_elements_are_ignored_strides():
    view = engine.create((4, 6), "random", layout="stepped")
    copied, _ = engine.verified_copy(view, "cpu", mode="raw")
    assert engine.compare(copied, view).why.kind == "strides-ignored"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda e: e.astype(np.int32).astype(np.int64), "wrapped through int32"),
        (lambda e: e.astype(np.float64).astype(np.int64), "rounded through float64"),
        (lambda e: e - 1, "plus -1"),
        (lambda e: e.byteswap(), "opposite order"),
    ],
)
def test_large_integers_are_explained_exactly(spoil, words):
    expected = oracles.any_bits((5, 7), "int64", 0) >> 3
    assert words in why(spoil(expected), expected).detail


def test_a_cause_is_found_across_dtypes():
    expected = oracles.ordinary((8, 8), "float32", 0)
    export = truncated(expected).astype(ml_dtypes.bfloat16)
    assert "truncated through bfloat16" in why(export, expected, cast=True).detail
    assert why(expected.T.astype(ml_dtypes.bfloat16), expected, cast=True).kind == "transposed"


def test_integer_scalings_are_exact():
    assert why(np.full(3, 2**61), 2**60 + np.array([1, 50, 99])) is None
    assert why(2**61 + np.array([2, 100]), 2**60 + np.array([1, 50])).detail.endswith("times 2")
    assert why(np.arange(1, 20), np.arange(1, 20) * 49).detail == "EXPECTED is ACTUAL times 49"


def test_nan_payloads_that_differ_under_exact_are_nonfinite():
    actual, expected = (np.array([0x7FC00000 + n, 0], np.uint32).view(np.float32) for n in (1, 0))
    assert why(actual, expected, exact=True).kind == "nonfinite"


@pytest.mark.parametrize("layouts", [("dense", "dense"), ("padded", "transposed")])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("shape", "axis", "words"),
    [((64, 24), 0, "rows"), ((24, 64), 1, "columns"), ((5, 16, 7), 1, "axis 1"), ((64,), 0, "")],
)
def test_rows_in_another_order(shape, axis, words, dtype, layouts):
    expected = oracles.ordinary(shape, "float32", 0)
    np.moveaxis(expected, axis, 0)[:3] = 0
    order = np.random.default_rng(0).permutation(shape[axis])
    actual = expected.take(order, axis).astype(oracles.numpy_dtype(dtype))
    found = why(actual, expected, layouts, cast=True)
    assert (found.kind, words in found.detail) == ("permuted", True)
    actual.flat[np.abs(actual.astype("f4") - 0.5).argmin()] = 0.52
    assert why(actual, expected, layouts, cast=True) is None


def test_a_row_that_stands_twice_is_no_permutation():
    expected = oracles.ordinary((8, 30), "float32", 0)
    expected[:, 1:] = np.abs(expected[0, 1:]) * np.sign(expected[:, 1:])
    assert why(expected[[1, 0, 3, 2, 5, 4, 7, 7]], expected) is None


def test_two_rows_swapped_among_many():
    expected = oracles.ordinary((20_000, 16), "float32", 0)
    actual = changed(expected, [5, 17_000], expected[[17_000, 5]])
    assert "2 of 20000 moved, and the first is 17000" in why(actual, expected).detail


@pytest.mark.parametrize("axis", [0, 1])
def test_two_lines_swapped_in_a_large_tensor_are_named_through_its_noise(axis):
    expected = oracles.ordinary((1500, 1500), "float32", 0)
    order = changed(np.arange(1500), [5, 900], [900, 5])
    actual = expected.take(order, axis) * np.float32(1.00005)
    found = why(actual, expected, tolerance=engine.Tolerance(1e-3, 0))
    assert "2 of 1500 moved, and the first is 900" in found.detail


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda e: e[:5], "[0:5, :]"),
        (lambda e: e[:, 7:11], "[:, 7:11]"),
        (lambda e: e[:3, :4], "[0:3, 0:4]"),
        (lambda e: e[4], "[4:5, :]"),
        (lambda e: np.tile(e, (3, 1)), "repeated 3 times along axis 0"),
        (lambda e: np.repeat(e, 2, 1), "repeated 2 times along axis 1, 1 at a time"),
        (lambda e: np.repeat(e.reshape(3, 4, 20), 2, 0).reshape(24, 20), "4 at a time"),
    ],
)
def test_a_slice_or_a_repeat(make, words, swap):
    whole = oracles.ordinary((12, 20), "float32", 0)
    other = make(whole).copy()
    found = why(*(other, whole)[:: 1 - 2 * swap])
    assert (found.kind, found.detail.endswith(words)) == ("part", True)
    other.flat[-1] += 1
    assert why(*(other, whole)[:: 1 - 2 * swap]) != found


def test_zeros_are_no_part_of_more_zeros():
    assert why(np.zeros(8), np.zeros(24)) is None


def test_a_transposition_is_seen_through_axes_of_size_1():
    linear = oracles.ordinary((6, 6), "float32", 0)
    assert why(linear.T[..., None, None], linear).kind == "transposed"
    assert why(linear[..., None, None], linear).kind == "reshaped"


def test_a_tail_of_zeros_of_any_length():
    expected = oracles.ordinary((10, 10), "float32", 0)
    actual = changed(expected.reshape(-1), slice(7, None), 0).reshape(10, 10)
    assert "tail of 93 of 100 elements that are all zero" in why(actual, expected).detail
    assert why(changed(actual, (5, 5), 1e-3), expected) is None


def test_a_few_scattered_mismatches_are_no_tail():
    expected = oracles.ordinary((576,), "float32", 0)
    assert why(changed(expected, [356, 400, 571], 7), expected) is None
    for places in ([573, 574, 575], list(range(356, 576, 20))):
        assert "in a tail of" in why(changed(expected, places, 7), expected).detail


@pytest.mark.parametrize("seed", range(5))
def test_rows_out_of_order_are_named_between_float16_and_bfloat16(seed):
    weights = (oracles.ordinary((192, 64), "float32", seed) / 50).astype(ml_dtypes.bfloat16)
    exported = np.roll(weights, 96, 0).astype(np.float16)
    assert why(exported, weights, cast=True).kind == "permuted"
