"""Whatever `diff` says would pass is added to its command line, and must then pass."""

import re
import shlex

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests import oracles

W = oracles.ordinary((8, 8), "float32", 0)
NOISY = W * np.float32(1.001)
STEPS = np.array([100, 200])


def offers(cli, actual, expected, options=""):
    """The additions that are offered, once each is known to pass."""
    for file, tensors in (("a.npz", actual), ("e.npz", expected)):
        if any(array.dtype == ml_dtypes.bfloat16 for array in tensors.values()):
            save_file(tensors, file)
        else:
            np.savez(file, **tensors)
    line = ["diff", "a.npz", "e.npz", *shlex.split(options)]
    outcome = cli(*line)
    hints = re.findall(r"would pass with (.*)", outcome.out)
    assert outcome.code != 2, outcome.err
    assert len(hints) <= outcome.code
    additions = [addition for hint in hints for addition in hint.split(" or ")]
    for addition in additions:
        assert cli(*line, *shlex.split(addition)).code == 0, addition
    return additions


@pytest.mark.parametrize(
    ("actual", "expected", "options"),
    [
        ({"a": NOISY, "b": W + 0.01}, {"a": W, "b": W}, ""),
        # The second passes by default, and has the larger error.
        ({"a": W * 1.001e-3, "b": W * 1e6 + 0.125}, {"a": W * 1e-3, "b": W * 1e6}, ""),
        ({"a": NOISY, "b": NOISY}, {"a": W, "b": W}, "--tol a=0,1e-9"),
        ({"a": NOISY}, {"a": W}, "--rtol 1e-9"),
        ({"a": NOISY}, {"a": W}, "--max-rel-l2 1e-9"),
        ({"a": NOISY, "b": W.astype(ml_dtypes.bfloat16)}, {"a": W, "b": W}, "--cast"),
        ({"a": NOISY, "n": STEPS + 1}, {"a": W, "n": STEPS}, ""),
        ({"n[0]": STEPS + 1, "n0": STEPS + 9}, {"n[0]": STEPS, "n0": STEPS}, "--tol n0=0,9"),
        ({"*": STEPS + 1, "b": STEPS + 9}, {"*": STEPS, "b": STEPS}, "--tol b=0,9"),
        ({" it's\t or $x": STEPS + 1}, {" it's\t or $x": STEPS}, ""),
        ({"n": np.array([2**62 + 2**54 + 1])}, {"n": np.array([2**62])}, ""),
        ({str(n): STEPS + n for n in range(9)}, {str(n): STEPS for n in range(9)}, ""),
        ({"a": np.full(3, 1e-9)}, {"a": np.zeros(3)}, ""),
        ({"a": NOISY + 1j * W}, {"a": W + 1j * NOISY}, ""),
        ({"a": NOISY}, {"a": W, "gone": W}, "--allow-missing"),
    ],
)
def test_what_is_offered_passes(cli, actual, expected, options):
    assert offers(cli, actual, expected, options)


@pytest.mark.parametrize(
    ("actual", "options"),
    [
        ({"a": NOISY, "b": W}, "--exact"),
        ({"a": NOISY, "b": W}, "--expect verdict=identical"),
        ({"a": NOISY}, ""),
        ({"a": NOISY, "b": W[1:]}, ""),
        ({"a": NOISY, "b": W.astype("f8")}, ""),
        ({"a": NOISY, "b": np.where(W > 1, np.nan, W)}, ""),
        ({"a": NOISY, "b": W.T}, ""),
    ],
)
def test_nothing_is_offered_where_no_tolerance_would_do_or_should(cli, actual, options):
    assert offers(cli, actual, {"a": W, "b": W}, options) == []


@pytest.mark.parametrize("seed", range(12))
def test_what_is_offered_for_mixed_models_passes(cli, seed):
    random = np.random.default_rng(seed)
    actual, expected = {}, {}
    for name in "abc":
        dtype = random.choice(["f2", "f4", "f8", "c8", "i4"])
        values = random.standard_normal(20) * 10.0 ** random.integers(-3, 4)
        expected[name] = values.astype(dtype)
        noise = random.standard_normal(20) * 10.0 ** random.integers(-8, -1)
        actual[name] = (values * (1 + noise)).astype(dtype)
    # So that every run fails by noise, which some addition must then excuse.
    actual["noisy"], expected["noisy"] = NOISY, W
    for options in ("", "--cast", "--atol 1e-9", "--tol b=1e-4,0", "--max-rel-l2 1e-5"):
        assert offers(cli, actual, expected, options), options
