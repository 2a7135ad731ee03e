"""A cause is named only where chance could not have produced its evidence."""

import ml_dtypes
import numpy as np
import pytest

import tensorctl_engine as engine
from tensorctl_engine import Tolerance
from tensorctl_engine.analysis.diff.explain import evidence
from tests import oracles
from tests.analysis.test_why import why

FACTS = (None, "confined")  # where the mismatches lie is no claim about their cause


def kind(actual, expected, **options):
    result = engine.compare(engine.new_tensor(actual), engine.new_tensor(expected), **options)
    return result.why and result.why.kind


@pytest.mark.parametrize("step", [1e-5, 3e-4, 2e-3, 0.02, 0.1])
@pytest.mark.parametrize(
    "start",
    [
        np.ones((32, 16)),
        np.zeros((32, 16)),
        np.full((32, 16), 0.5),
        np.arange(1, 513).reshape(32, 16) % 4,
        (1 + oracles.ordinary((32, 16), "float32", 3) / 9).astype(ml_dtypes.bfloat16),
        oracles.ordinary((32, 16), "float16", 3),
    ],
    ids=["ones", "zeros", "halves", "small integers", "a bfloat16 norm", "float16 weights"],
)
def test_training_is_no_cast(start, step):
    before = start.astype(np.float32)
    after = before + oracles.ordinary(before.shape, "float32", 4) * np.float32(step)
    for pair in ((after, before), (before, after)):
        assert kind(*pair) in FACTS or not pair[0].any()


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("shape", [(1,), (2,), (5,), (3, 3), (40, 40)])
def test_noise_under_a_loose_tolerance_has_no_cause(shape, seed):
    rng = np.random.default_rng(seed)
    expected = rng.standard_normal(shape).astype(np.float32)
    actual = expected + rng.uniform(-0.02, 0.02, shape).astype(np.float32)
    expected.flat[0], actual.flat[0] = 100.5, 104
    assert kind(actual, expected, tolerance=Tolerance(0.03, 0.2)) in FACTS


def test_a_lone_element_that_moved_is_no_transposition():
    expected, actual = np.zeros((2, 2, 2, 2, 2, 2), np.float32)
    expected[1, 0, 0, 1, 0] = actual[0, 1, 1, 0, 0] = 1
    assert kind(actual, expected) in FACTS


@pytest.mark.parametrize("where", [(3,) * 6, (1, 2, 3, 0, 1, 2)])
def test_a_nearly_constant_tensor_is_not_read_again_for_each_order(monkeypatch, where):
    passes, tally = [], evidence.tally
    monkeypatch.setattr(evidence, "tally", lambda *a, **k: passes.append(1) or tally(*a, **k))
    expected, actual = np.ones((2, *(4,) * 6), np.float32)
    actual[where] = actual[(0,) * 6] = actual[(2,) * 6] = 1 + 1.5e-5
    assert kind(actual, expected) in FACTS
    assert len(passes) < 10


@pytest.mark.parametrize(
    ("dtype", "change", "words"),
    [
        ("float64", lambda e: e * 1.0000003, "times 1.0000003"),
        ("float64", lambda e: e + 1234.56789, "plus 1234.56789"),
        ("float32", lambda e: e * -2, "times -2"),
        ("bfloat16", lambda e: e * 1.01, "times 1.01"),
        ("float16", lambda e: e * 1.004, "times 1.004"),
        ("complex64", lambda e: e * 1j, "times 1j"),
    ],
)
def test_a_constant_has_the_digits_that_it_needs_and_no_more(dtype, change, words):
    expected = oracles.ordinary((50, 40), dtype, 0)
    actual = change(expected.astype(np.result_type(complex if dtype[0] == "c" else float)))
    assert why(actual.astype(expected.dtype), expected, cast=True).detail.endswith(words)


@pytest.mark.parametrize("shape", [(16, 32), (512,), (5, 16), (64, 16)])
def test_a_loose_tolerance_does_not_relate_two_shapes(shape):
    actual, expected = (
        1 + oracles.ordinary(each, "float32", seed) / 100
        for seed, each in enumerate([shape, (32, 16)])
    )
    assert kind(actual, expected, tolerance=Tolerance(0.2, 0)) is None


def test_a_shape_that_leaves_one_way_to_pair_is_explained_within_the_tolerance():
    assert kind(np.float32([1.0000001]), np.ones((), "f4")) == "reshaped"


def test_zeros_have_no_order():
    assert kind(np.zeros((2, 3)), np.zeros((3, 2))) == "reshaped"


def test_masks_agree_by_chance():
    assert kind(np.eye(10)[3], np.eye(10)[5]) in FACTS
    assert kind(np.array([1, 1, 0]), np.array([0, 1, 1, 1, 0, 0])) is None


def test_a_first_step_of_adam_is_no_cast():
    before = np.linspace(1.1, 1.9, 500).astype(ml_dtypes.bfloat16).astype("f4")
    step = np.sign(oracles.ordinary(before.shape, "float32", 0)) * np.float32(2e-3)
    assert kind(before + step, before) is None


def test_a_constant_that_rounding_would_undo_is_still_named():
    weights = oracles.ordinary((40, 40), "bfloat16", 0).astype("f4")
    assert why(weights * np.float32(1.003), weights).detail.endswith("times 1.003")
    assert why(np.arange(50) + 0.5, np.arange(50.0)).detail.endswith("plus 0.5")


def test_values_that_are_all_alike_get_the_constant_that_tells():
    alike = 100 + oracles.ordinary((40, 40), "float32", 0) / 1e4
    assert why(alike + 1, alike).detail.endswith("plus 1")
    assert why(np.full(9, 3.0), np.full(9, 2.0)).detail.endswith("times 1.5")
    assert why(np.full(9, 0.7312), np.full(9, 0.2)) is None


@pytest.mark.parametrize("through", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("size", [4, 8, 30])
def test_a_cast_of_a_few_values_is_nearly_always_named(through, size):
    samples = np.random.default_rng(size).standard_normal((40, size)).astype("f4")
    kinds = [kind(values.astype(through).astype("f4"), values) for values in samples]
    assert kinds.count("cast") >= 36
