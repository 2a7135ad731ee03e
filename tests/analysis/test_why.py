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
