"""Whatever a proof passes, the tally passes too, with the same verdict and counts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorctl_engine as engine
from tensorctl_engine import Tolerance
from tensorctl_engine.analysis.diff.gate import proved
from tensorctl_engine.analysis.diff.verdict import Criteria
from tensorctl_engine.backends.host.proofs import largest_magnitude
from tests import oracles

WIDE_FLOATS = ["float16", "bfloat16", "float32", "float64"]
CRITERIA = [
    Criteria(),
    Criteria(exact=True),
    Criteria(cast=True),
    Criteria(max_rel_l2=1e-3),
    Criteria(Tolerance(1e-2, 0)),
    Criteria(Tolerance(0, 1e-3)),
    Criteria(Tolerance(2e-2, 1e-7)),
    Criteria(Tolerance(1e9, 1e9)),
]


def held_to_the_tally(actual, expected, criteria):
    """Whether it was proved."""
    pair = engine.new_tensor(actual), engine.new_tensor(expected)
    if (proof := proved(*pair, criteria)) is None:
        return False
    full = engine.compare(*pair, **criteria._asdict())
    assert (proof.verdict, proof.finite) == (full.verdict, full.finite)
    assert (proof.tally.rounded_to_zero, 0) == (
        full.tally.rounded_to_zero,
        full.tally.matched_nonfinite,
    )
    return True


def stepped(values, steps):
    bits = values.view(f"u{values.itemsize}")
    return (bits + np.asarray(steps).astype(bits.dtype)).view(values.dtype)


@pytest.mark.parametrize("name", WIDE_FLOATS)
@pytest.mark.parametrize("criteria", CRITERIA)
def test_steps_at_every_edge_of_a_dtype_are_judged_as_the_tally_judges_them(name, criteria):
    dtype = oracles.numpy_dtype(name)
    with np.errstate(all="ignore"):
        edges = np.array([0, -0.0, 1, -2, np.inf, -np.inf], dtype)
    for base in [*edges, *stepped(edges, -1)]:
        for steps in (-11, -3, -2, -1, 0, 1, 2, 3, 10, 11):
            expected = np.array([base], dtype)
            held_to_the_tally(stepped(expected, steps), expected, criteria)


@given(st.sampled_from(oracles.DTYPES), st.sampled_from(CRITERIA), oracles.seeds, st.integers(0, 3))
def test_any_bits_are_judged_as_the_tally_judges_them(name, criteria, seed, steps):
    expected = oracles.any_bits((3,), name, seed)
    moves = name in WIDE_FLOATS
    held_to_the_tally(stepped(expected, [steps, 0, 0]) if moves else expected, expected, criteria)


@given(
    st.sampled_from([*oracles.FLOATS, *oracles.RARE_FLOATS]),
    st.sampled_from(WIDE_FLOATS),
    st.integers(-45, 39),
    oracles.seeds,
    st.sampled_from([0, 0, 1]),
    st.booleans(),
)
def test_roundings_are_judged_as_the_tally_judges_them(coarse, fine, power, seed, off, reverse):
    random = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        values = random.standard_normal(8) * 10.0 ** (power // 4 - random.integers(0, 4, 8))
        original = values.astype(oracles.numpy_dtype(fine))
        rounded = stepped(original.astype(np.float32).astype(oracles.numpy_dtype(coarse)), off)
    held_to_the_tally(*((original, rounded) if reverse else (rounded, original)), CRITERIA[2])


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
def test_ordinary_weights_are_proved_and_one_wrong_element_is_not(name):
    weights = oracles.ordinary((600, 1000), "float32", 0) / 50
    weights[5, 5] = 1e-9
    stored = weights.astype(oracles.numpy_dtype(name))
    wrong = stored.copy()
    wrong[-1, -1] *= 1.5
    assert held_to_the_tally(stored, stored, Criteria())
    assert held_to_the_tally(stepped(stored, 1), stored, Criteria())
    assert held_to_the_tally(stored, weights, Criteria(cast=True))
    assert not held_to_the_tally(wrong, stored, Criteria())
    assert not held_to_the_tally(wrong, weights, Criteria(cast=True))


@given(st.sampled_from(WIDE_FLOATS), oracles.seeds)
def test_the_largest_magnitude_is_numpys(name, seed):
    values = oracles.any_bits((12,), name, seed)
    with np.errstate(all="ignore"):
        largest = np.abs(values.astype(np.float64)).max()
    assert largest_magnitude(engine.new_tensor(values)) == (largest if largest < np.inf else None)


@pytest.mark.parametrize(
    ("original", "exported", "verdict"),
    [
        (-2.4e-8, -1e-7, "rounded"),
        (1e-12, 6e-8, "rounded"),
        (-2.4e-8, 1e-7, "different"),
        (0, 1e-7, "different"),
        (2.4e-8, 1.8e-7, "different"),
        (1.2e-7, 6e-8, "different"),
    ],
)
def test_float16_may_keep_a_tiny_value_from_becoming_zero(original, exported, verdict):
    pair = np.array([1, exported], np.float16), np.array([1, original], np.float32)
    assert engine.compare(*pair, cast=True).verdict == verdict


def test_float16_may_not_keep_a_whole_tensor_of_tiny_values():
    pair = np.full(9, 1e-7, np.float16), np.full(9, 1e-10, np.float32)
    for actual, expected in (pair, pair[::-1]):
        assert engine.compare(actual, expected, cast=True).why.kind == "underflow"
